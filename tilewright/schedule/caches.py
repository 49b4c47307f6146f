"""The primitives that add a stage: copies for reading and writing, and partial reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import ScheduleError
from tilewright.schedule.relations import invert
from tilewright.schedule.stage import Stage, check_scope, names
from tilewright.te import nodes
from tilewright.te.expr import Axis, is_unbounded
from tilewright.te.index import Index, Var, as_index
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


def cache_read(schedule: Schedule, tensor: Tensor, scope: str, readers: Sequence[Any]) -> Tensor:
    stages = [schedule[reader] for reader in readers]
    _check_reads(schedule, tensor, stages)
    axes = [Axis(f"ax{position}", dim) for position, dim in enumerate(tensor.dims)]
    copy = ComputeOp(f"{tensor.name}.{check_scope(scope)}", axes, [nodes.load(tensor, _values(axes))])
    schedule.add_stage(copy, scope, min(map(schedule.stages.index, stages)))

    def redirect(node: Node) -> Node:
        return nodes.load(copy.outputs[0], node.indices) if isinstance(node, Load) and node.source is tensor else node

    for stage in stages:
        stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, redirect))
    return copy.outputs[0]


def pack(schedule: Schedule, tensor: Tensor, stage: Stage, scope: str, which: int | None) -> Tensor:
    _check_reads(schedule, tensor, [stage])
    check_scope(scope)
    places = [read for read in stage.op.reads if read.source is tensor]
    if which not in range(len(places)) and (which is not None or len(places) > 1):
        choices = ", ".join(f"read={n} for {read}" for n, read in enumerate(places))
        raise ScheduleError(
            f"{stage} reads {tensor.name} at {len(places)} places, so no one order fits; use s.cache_read, "
            f"or pick one: {choices}"
        )
    read = places[int(which or 0)]
    plain = [index for index in read.indices if not index.opaque]
    picks = [position for position, index in enumerate(read.indices) if index.opaque]
    is_endless = any(var.extent and is_unbounded(var.extent) for var in read.free)
    if is_endless or (picks and not plain):
        raise ScheduleError(
            f"{stage} reads {tensor.name} at indices that depend on data, so no one order fits; use s.cache_read"
        )
    at = [node.as_index() for node in stage.moved_to_loops([nodes.index_value(index) for index in read.indices])]
    loops = [axis for axis in stage.leaves if any(axis.var in index.free for index in at if not index.opaque)]
    axes, renamed = _copies(loops, "p")
    # A dimension that is picked by data stays whole. It goes inside the loops that are outside all that pick.
    picked = {p: Axis(f"pick{p}", tensor.dims[p]) for p in picks}
    picking = [n for n, axis in enumerate(stage.leaves) if any(axis.var in at[p].free for p in picks)]
    outside = sum(stage.leaves.index(axis) < max(picking, default=0) and not axis.is_reduction for axis in loops)
    outside = min(outside, next((n for n, axis in enumerate(loops) if axis.is_reduction), len(loops)))
    axes[outside:outside] = picked.values()
    element = nodes.load(tensor, [picked[p].value if p in picked else i.substitute(renamed) for p, i in enumerate(at)])
    packed = ComputeOp(f"{tensor.name}.packed", axes, [_or_zero(element)])
    schedule.add_stage(packed, scope, schedule.stages.index(stage))
    # The new read is in terms of the roots, not the loops, so it stays right however the loops change later.
    position = invert(stage.relations, stage.roots)
    indices = [position[axis] for axis in loops]
    indices[outside:outside] = [read.indices[p] for p in picks]
    new_read = nodes.load(packed.outputs[0], indices)
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda node: new_read if node is read else node))
    return packed.outputs[0]


def cache_write(schedule: Schedule, stage: Stage, scope: str, packed: bool) -> tuple[Tensor, ...]:
    stage.check_computed()
    check_scope(scope)
    op = stage.op
    if stage.tensorized or stage.prefetches or any(axis not in stage.leaves for axis in op.reduce_axis):
        raise ScheduleError(f"the computation in {stage} has been scheduled already; call cache_write first")
    for axis in op.reduce_axis:
        stage.check_loose(axis)
    dimensions, body, at = list(op.axis), op.body, _values(op.axis)
    if packed:
        if stage.in_loops()[1]:
            raise ScheduleError(f"a loop of {stage} has been split with a tail, so its loops are no layout")
        dimensions, position = [x for x in stage.leaves if not x.is_reduction], invert(stage.relations, stage.roots)
        body, at = stage.moved_to_loops(body), [position[axis] for axis in dimensions]
    axes, renamed = _copies(dimensions, "c")
    cache = ComputeOp(f"{stage.name}.{scope}", axes, nodes.substitute(body, renamed))
    schedule.add_part(cache, scope, stage).block_terms = stage.block_terms
    stage.op = op.with_body([nodes.load(tensor, at) for tensor in cache.outputs])
    replace_reduction_axes(stage, [])
    return cache.outputs


def rfactor(schedule: Schedule, stage: Stage, axis: Axis, factor_axis: int, packed: bool) -> tuple[Tensor, ...]:
    stage.check_computed()
    stage.check_loose(axis)
    op, loops = stage.op, [each for each in stage.leaves if each.is_reduction]
    if not axis.is_reduction:
        raise ScheduleError(f"{axis} is not a reduction axis.\n  Reduction loops of {stage}: {names(loops)}.")
    spatial = [x for x in stage.leaves if not x.is_reduction] if packed else list(op.axis)
    rank = len(spatial)
    if not isinstance(factor_axis, int) or not -rank - 1 <= factor_axis <= rank:
        raise ScheduleError(f"factor_axis is between {-rank - 1} and {rank}, not {factor_axis}")
    if stage.prefetches:
        raise ScheduleError(f"{stage} has a prefetch; call rfactor first")
    for each in loops:
        stage.check_loose(each)
    stage.check_regrouping(axis)
    if is_unbounded(axis.extent):
        raise ScheduleError(
            f"the range of {axis} comes from data, so it can be no dimension; factor an inner part of it"
        )

    # The partial results: reduce over the other loops, with the identity where a split runs past the end.
    reduction: Reduce = op.reduction
    values, guards = stage.in_loops()
    inside = nodes.all_of(
        nodes.holds(guard.index) for guard in guards if guard.is_reduction and not is_unbounded(guard.index)
    )
    if packed:
        sources = _padded(stage.moved_to_loops(reduction.sources), any(not guard.is_reduction for guard in guards))
    else:
        sources = nodes.substitute(reduction.sources, {var: values[var] for var in reduction.axes})
    sources = [nodes.call("select", inside, *pair) for pair in zip(sources, reduction.combiner.identity)]
    spatial.insert(factor_axis % (rank + 1), axis)
    axes, renamed = _copies(spatial, "rf")
    sources = nodes.substitute(sources, renamed)
    if rest := [each.var for each in loops if each is not axis]:
        sources = [nodes.reduction(reduction.combiner, sources, rest, position) for position in range(len(sources))]
    partial = ComputeOp(f"{stage.name}.rf", axes, sources)
    schedule.add_part(partial, "global", stage).block_terms = stage.block_terms

    remaining = Axis(f"{axis}.v", axis.extent, is_reduction=True)
    position = invert(stage.relations, stage.roots)
    at = [remaining.value if each is axis else position[each] for each in spatial]
    reads = [nodes.load(tensor, at) for tensor in partial.outputs]

    def finish(node: Node) -> Node:
        return (
            nodes.reduction(node.combiner, reads, [remaining.var], node.position) if isinstance(node, Reduce) else node
        )

    stage.op = op.with_body(nodes.rewrite(op.body, finish))
    replace_reduction_axes(stage, [remaining])
    return partial.outputs


def _padded(roots: Sequence[Node], has_tail: bool) -> list[Node]:
    """Where a loop runs past the end of an axis, what does not exist reads as zero."""

    def guarded(node: Node) -> Node:
        if isinstance(node, Load | Call) and (node.children if isinstance(node, Load) else node.op == "require"):
            raise ScheduleError("a loop has been split with a tail, and no index may then depend on data")
        return _or_zero(node) if isinstance(node, Load) else node

    return nodes.rewrite(roots, guarded) if has_tail else list(roots)


def _or_zero(read: Load) -> Node:
    return nodes.call("select", nodes.in_bounds(read), read, nodes.const(0, read.dtype))


def _check_reads(schedule: Schedule, tensor: Tensor, stages: Sequence[Stage]) -> None:
    if not isinstance(tensor, Tensor):
        raise ScheduleError(f"the first argument is a tensor, not {tensor!r}")
    readers = [stage for stage in schedule.readers(schedule[tensor]) if tensor in stage.op.inputs]
    if not stages or any(stage not in readers for stage in stages):
        strays = [stage for stage in stages if stage not in readers]
        problem = f"{strays[0]} does not read {tensor.name}" if strays else "name at least one reader"
        raise ScheduleError(f"{problem}.\n  Stages that read {tensor.name}: {names(readers)}.")
    for stage in stages:
        stage.check_computed()
        if any(tensor is hint.tensor for hint in stage.prefetches):
            raise ScheduleError(f"{stage} prefetches {tensor.name}; make the copy first, and call prefetch after")


def replace_reduction_axes(stage: Stage, axes: list[Axis]) -> None:
    stage.roots = [axis for axis in stage.roots if not axis.is_reduction] + axes
    stage.leaves = [axis for axis in stage.leaves if not axis.is_reduction] + axes
    stage.relations = [relation for relation in stage.relations if not relation.inner.is_reduction]
    stage.axes += axes


def _copies(axes: Sequence[Axis], suffix: str) -> tuple[list[Axis], dict[Var, Index]]:
    """Spatial axes with the same extents, and the substitution that moves an expression onto them."""
    copies = [Axis(f"{axis.name}.{suffix}", axis.extent) for axis in axes]
    return copies, {axis.var: as_index(copy.var) for axis, copy in zip(axes, copies)}


def _values(axes: Sequence[Axis]) -> list[Index]:
    return [as_index(axis.var) for axis in axes]
