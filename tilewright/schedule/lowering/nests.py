"""Bounds inference: which part of each tensor is computed where, and by which loops.

Stages are visited from the outputs backwards. Once a stage's loops are known, its reads are indices in those
loops, and the span of these indices below an attach point is the region that the producer must compute there.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tilewright.errors import ScheduleError
from tilewright.schedule.relations import Guard, derive_extents, derive_values
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage, names
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.index import ZERO, Index, Var, as_index, is_nonnegative, maximum, span
from tilewright.te.loops import BLOCKS, THREADS, LoopKind
from tilewright.te.nodes import Load, Node
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor


@dataclass(frozen=True, eq=False)
class Loop:
    axis: Axis
    var: Var
    extent: Index
    kind: LoopKind

    @property
    def reduces(self) -> bool:
        return self.axis.is_reduction and self.extent != 1 and self.kind not in THREADS

    @property
    def is_private(self) -> bool:
        """Whether its iterations belong to different threads of one block, real or virtual."""
        return self.kind in (*THREADS, "vthread")


@dataclass(frozen=True, eq=False)
class Range:
    start: Index
    extent: Index


@dataclass(frozen=True, eq=False)
class Nest:
    """One stage with its region known. `element` and `body` are in terms of its loops and the `outer` ones."""

    stage: Stage
    outer: tuple[Loop, ...]
    region: tuple[Range, ...]
    loops: tuple[Loop, ...] = ()
    guards: tuple[Guard, ...] = ()
    element: tuple[Index, ...] = ()
    body: tuple[Node, ...] = ()

    def down_to(self, axis: Axis) -> tuple[Loop, ...]:
        """The loops that enclose the body of the loop `axis`."""
        return self.outer + self.loops[: [loop.axis for loop in self.loops].index(axis) + 1]


def infer_nests(schedule: Schedule, given: Collection[Tensor] = ()) -> list[Nest]:
    """A nest for each stage that is computed, producers first. The stages of `given` tensors are not."""
    bodies = _inline(schedule)
    nests: dict[Stage, Nest] = {}
    reads: dict[Stage, list[tuple[Nest, Load]]] = {stage: [] for stage in schedule.output_stages}
    for stage in reversed(schedule.stages):
        if stage not in reads or isinstance(stage.op, PlaceholderOp) or stage.op.outputs[0] in given:
            continue
        dims = stage.op.outputs[0].dims
        outer = _attach_point(stage, nests, reads[stage]) if stage.attachment else ()
        # A tile in shared memory serves all the threads of a block.
        fixed = [loop for loop in outer if not (stage.scope == "shared" and loop.is_private)]
        region = read_region(dims, [read for _, read in reads[stage]], fixed) if outer else _whole(dims)
        if isinstance(stage.op, ComputeOp):
            nests[stage] = nest = _make_nest(stage, outer, region, bodies[stage])
            for read in nodes.loads(nest.body):
                assert isinstance(read.source, Tensor)
                reads.setdefault(schedule[read.source], []).append((nest, read))
        else:
            nests[stage] = nest = Nest(stage, (), region)
            for tensor in stage.op.inputs:
                reads.setdefault(schedule[tensor], []).append((nest, nodes.load(tensor, [ZERO] * tensor.ndim)))
    return list(reversed(nests.values()))


def read_region(dims: Sequence[Index], reads: Sequence[Load], outer: Sequence[Loop]) -> tuple[Range, ...]:
    """A box around all that `reads` touch while the `outer` loops stand still."""
    fixed = {loop.var for loop in outer}
    region = []
    for position, whole in enumerate(_whole(dims)):
        indices = dict.fromkeys(read.indices[position] for read in reads)
        spans = [span(i, frozenset(v for v in i.free if not v.is_size and v not in fixed)) for i in indices]
        known = [found for found, index in zip(spans, indices) if found and not index.opaque]
        merged = _union(known) if len(known) == len(spans) else None
        if merged is None or is_nonnegative(merged.extent - whole.extent):
            region.append(whole)
        else:
            # Under an empty loop the extent can be negative, and two such would fuse into a loop that runs.
            region.append(Range(merged.start, maximum(merged.extent, ZERO)))
    return tuple(region)


def _whole(dims: Sequence[Index]) -> tuple[Range, ...]:
    return tuple(Range(ZERO, dim) for dim in dims)


def _union(spans: Sequence[tuple[Index, Index]]) -> Range | None:
    """One range around all of them, if they keep their distances as the outer loops advance."""
    start, end = spans[0][0], spans[0][0] + spans[0][1]
    for first, width in spans[1:]:
        before, beyond = (start - first).value, (first + width - end).value
        if before is None or beyond is None:
            return None
        start, end = start - max(before, 0), end + max(beyond, 0)
    return Range(start, end - start + 1) if (end - start).hi >= 0 else None


def _inline(schedule: Schedule) -> dict[Stage, list[Node]]:
    """The body of each computed stage, with inlined stages substituted into it."""
    bodies: dict[Stage, list[Node]] = {}

    def expand(node: Node) -> Node:
        if isinstance(node, Load) and isinstance(node.source, Tensor) and (stage := schedule[node.source]).inlined:
            values = {axis.var: index for axis, index in zip(stage.op.axis, node.indices)}
            return bodies[stage][node.source.position].substitute(values)
        return node

    for stage in schedule.stages:
        if isinstance(stage.op, ComputeOp):
            needed = any(schedule[tensor].inlined for tensor in stage.op.inputs)
            bodies[stage] = nodes.rewrite(stage.op.body, expand) if needed else list(stage.op.body)
    return bodies


def _attach_point(stage: Stage, nests: dict[Stage, Nest], reads: Sequence[tuple[Nest, Load]]) -> tuple[Loop, ...]:
    assert stage.attachment is not None
    host, axis = stage.attachment
    if host not in nests:
        raise ScheduleError(f"{stage} is computed at {axis} of {host}, which is never computed; use compute_root")
    outer = nests[host].down_to(axis)
    for reader in dict.fromkeys(nest for nest, _ in reads):
        if reader.stage is not host and reader.outer[: len(outer)] != outer:
            shared = [loop.axis for loop, other in zip(outer, reader.outer) if loop is other]
            raise ScheduleError(
                f"{stage} is computed at {axis} of {host}, but {reader.stage} reads it outside that loop.\n"
                f"  Loops around both: {names(shared)}. Compute {reader.stage} at {axis} too, or {stage} at the root."
            )
    return outer


def _check_bound_again(stage: Stage, outer: Sequence[Loop], own: Sequence[Loop], region: Sequence[Range]) -> None:
    """Threads may share out a second loop among themselves, but only if its work is the same for all of them."""
    moving = frozenset().union(*(part.start.free for part in region))
    around = {loop.kind: loop for loop in outer if loop.kind in BLOCKS or (loop.kind in THREADS and loop.var in moving)}
    for loop in own:
        if loop.kind in around and loop.extent != 1:
            raise ScheduleError(
                f"{loop.axis} of {stage} is bound to {loop.kind} inside {around[loop.kind].axis}, which is too, and "
                f'each of those has a part of {stage} to itself.\n  Threads share out only a tile that is "shared", or '
                "a reduction that all of them need."
            )


def _make_nest(stage: Stage, outer: tuple[Loop, ...], region: tuple[Range, ...], body: Sequence[Node]) -> Nest:
    spatial: tuple[Axis, ...] = stage.op.axis
    roots = {axis: axis.extent for axis in stage.roots} | {axis: part.extent for axis, part in zip(spatial, region)}
    extents = derive_extents(stage.relations, roots)
    # Loops of one stage commute, and a vector loop that is innermost has only plain statements to vectorise.
    order = sorted(stage.leaves, key=lambda axis: stage.kinds.get(axis) == "vectorized")
    if across := [axis for axis in order if axis.is_reduction and stage.kinds.get(axis) in THREADS]:
        # Each thread reduces its own share before they combine theirs.
        first = next(n for n, axis in enumerate(order) if axis.is_reduction)
        order = [*order[:first], *across, *(axis for axis in order[first:] if axis not in across)]
    # A reduction of nothing still has a result, which no thread would be there to store.
    kinds = {axis: kind for axis, kind in stage.kinds.items() if axis not in across or extents[axis] != 0}
    loops = tuple(Loop(a, Var(a.name, extents[a]), extents[a], kinds.get(a, "serial")) for a in order)
    _check_bound_again(stage, outer, loops, region)
    values, guards = derive_values(stage.relations, extents, {loop.axis: as_index(loop.var) for loop in loops})
    for axis, part in zip(spatial, region):
        # A region at the edge of the tensor may hang over it.
        values[axis] += part.start
        if not is_nonnegative(part.start):
            guards.append(Guard(values[axis], "peel"))
        if not is_nonnegative(axis.extent - part.start - part.extent):
            guards.append(Guard(axis.extent - 1 - values[axis], "peel"))
    try:
        stage.check_unroll({loop.axis: loop.extent for loop in loops if loop.kind == "unrolled"})
        if loops and loops[-1].kind == "vectorized" and loops[-1].reduces:
            stage.check_lanes(loops[-1].axis, loops[-1].extent)
    except ScheduleError as error:
        raise ScheduleError(f"{stage}: {error}") from None
    in_loops = nodes.substitute(body, {axis.var: values[axis] for axis in stage.roots})
    return Nest(stage, outer, region, loops, tuple(guards), tuple(values[axis] for axis in spatial), tuple(in_loops))
