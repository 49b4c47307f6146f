"""Bounds inference: which part of each tensor is computed where, and by which loops.

Stages are visited from the outputs backwards. Once a stage's loops are known, its reads are indices in those
loops, and the span of these indices below an attach point is the region that the producer must compute there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tilewright.errors import ScheduleError
from tilewright.schedule.lowering import ragged, scans
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.lowering.regions import Range, Region, read_region, whole
from tilewright.schedule.lowering.sliding import Slide, find_slide, folded
from tilewright.schedule.relations import Guard, derive_extents, derive_steps, derive_values
from tilewright.schedule.scan_stage import ScanStage
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage, names
from tilewright.te import nodes
from tilewright.te.builder import ExternOp
from tilewright.te.expr import Axis, is_unbounded
from tilewright.te.index import ZERO, Index, Var, as_index, is_nonnegative
from tilewright.te.loops import BLOCKS, GPU_THREADS, THREADS, LoopKind
from tilewright.te.nodes import Load, Node
from tilewright.te.tensor import ComputeOp, Tensor


def infer_nests(schedule: Schedule, given: Collection[Tensor] = (), owed: Collection[Tensor] = ()) -> list[Nest]:
    """A nest for each stage that is computed, producers first. The stages of `given` tensors are not.

    `owed` are those of which the caller wants every element, if they are stored whole.
    """
    inference = _Inference(schedule, owed)
    for stage in reversed(schedule.stages):
        if stage in inference.reads and stage.op.outputs[0] not in given:
            inference.visit(stage)
    nests = inference.nests
    for stage in (stage for stage in nests if isinstance(stage, ScanStage)):
        nests[stage] = scans.with_storage(nests[stage], inference.reads, inference.windows[stage], owed)
    return list(reversed(nests.values()))


def outline_nests(schedule: Schedule) -> Iterator[Nest]:
    """Readers first, and with only the reads for a body. Rules and cost models need no more, and need it quickly."""
    inference = _Inference(schedule, ())
    inference.bodies = {stage: list(nodes.loads(body)) for stage, body in inference.bodies.items()}
    for stage in reversed(schedule.stages):
        if stage in inference.reads:
            inference.visit(stage)
            yield from [inference.nests[stage]] if stage in inference.nests else ()


class _Inference:
    def __init__(self, schedule: Schedule, owed: Collection[Tensor]) -> None:
        self.schedule, self.owed = schedule, owed
        self.nests: dict[Stage, Nest] = {}
        self.reads: dict[Stage, list[tuple[Nest, Load]]] = {stage: [] for stage in schedule.output_stages}
        self.windows: dict[Stage, Range] = {}  # The steps of each scan that its readers need.
        self.bodies, self.conditions = _inline(schedule), dict[Stage, list[Index]]()
        for stage, body in self.bodies.items():
            self.bodies[stage], self.conditions[stage] = ragged.strip_conditions(stage.op, body)
        self.needed = ragged.needed_parts(self.bodies, self.conditions, owed)

    def visit(self, stage: Stage) -> None:
        if isinstance(stage.op, ComputeOp):
            nest = self._computed(stage)
            loads = nodes.loads([*nest.body, *(nodes.holds(x) for x in _data_bounds(nest))])
        elif isinstance(stage, ScanStage):
            nest = self._scanned(stage)
            loads = scans.steps(nest)
        elif isinstance(stage.op, ExternOp):
            nest = Nest(stage, (), (), storage={tensor: whole(tensor.dims) for tensor in stage.op.outputs})
            loads = [nodes.load(tensor, [ZERO] * tensor.ndim) for tensor in stage.op.inputs]
        else:
            return
        self.nests[stage] = nest
        for read in loads:
            assert isinstance(read.source, Tensor)
            self.reads.setdefault(self.schedule[read.source], []).append((nest, read))

    def _computed(self, stage: Stage) -> Nest:
        op, outer, reads = stage.op, self._attach_point(stage), [read.indices for _, read in self.reads[stage]]
        dims = op.outputs[0].dims
        scan = self.nests[stage.scan] if stage.scan else None
        if scan and op.outputs[0] in scan.stage.op.inputs:
            reads = reads[:1]  # The scan's own read. Whatever else reads a step, reads that same tile.
        region = self._region(stage, dims, reads, outer) if outer or scan else whole(dims)
        nest, values = _loops(stage, outer, region, scans.marks(scan, stage) if scan else {})
        at = {axis.var: values[axis] for axis in stage.roots}
        nest = replace(nest, body=tuple(_in_loops(self.bodies[stage], nest, at)))
        if scan:
            nest = scans.within_tile(nest, scan)

        conditions = [condition.substitute(at) for condition in reversed(self.conditions[stage])]
        limits = [Guard(x, "peel", is_reduction=True) for x in conditions]
        if any(x.opaque for x in conditions):  # A row that does not exist has no range to read.
            nest = replace(nest, guards=tuple(replace(g, tail="peel") if g.tail == "pad" else g for g in nest.guards))
        if stage.storage:
            nest, slide = self._hoisted(nest, region)
            # All that is computed needs room, and that can be more than is read.
            computed = [part.start + as_index(Var("within", part.extent)) for part in region]
            held = list(self._region(stage, dims, [computed], nest.around_storage, read=False))
            if slide:
                n, window = slide.dimension, region[slide.dimension]
                held[n] = folded(held[n], window.extent)
                if slide.step < window.extent.const:
                    limits.append(Guard(nest.element[n] - slide.first_new(window, window.start), "mask"))
            nest = replace(nest, storage=dict.fromkeys(op.outputs, tuple(held)))
        return _bounded(nest, limits, [Guard(x.substitute(at), "mask") for x in self.needed.get(stage, ())])

    def _scanned(self, stage: ScanStage) -> Nest:
        op, outer = stage.op, self._attach_point(stage)
        dims = [axis.extent for axis in op.axis]
        reads = [[read.indices[p] for p in (0, *op.lanes)] for _, read in self.reads[stage]]
        readers = [nest.stage.op for nest, _ in self.reads[stage]]
        is_whole = stage.is_output or not all(isinstance(each, ComputeOp) for each in readers)
        is_whole = is_whole or (not outer and any(tensor in self.owed for tensor in op.outputs))
        region = whole(dims) if is_whole else self._region(stage, dims, reads, outer)
        # Whichever steps are wanted, all those before them must be taken.
        nest, _ = _loops(stage, outer, (Range(ZERO, dims[0]), *(region[1:] if outer else whole(dims[1:]))), {})
        window = self.windows[stage] = region[0]
        limits = [Guard(window.last - nest.element[0], "mask")]
        if stage.storage:
            nest, slide = self._hoisted(nest, region)
            if slide and slide.dimension == 0 and all(x.extent == 1 for x in outer[outer.index(slide.loops[-1]) + 1 :]):
                limits.append(Guard(nest.element[0] - slide.first_new(window, ZERO), "mask"))
            elif any(loop.extent != 1 for loop in outer[len(nest.around_storage) :]) and window.extent != dims[0]:
                raise ScheduleError(
                    f"{stage} is stored outside {outer[-1].axis}, but that loop does not take its steps one after "
                    "another on the same lanes.\n  Compute it at its reader's innermost loop over time."
                )
        return _bounded(scans.with_tile(nest), [limit for limit in limits if not is_nonnegative(limit.index)], [])

    def _region(
        self,
        stage: Stage,
        dims: Sequence[Index],
        reads: Sequence[Sequence[Index]],
        outer: Sequence[Loop],
        *,
        read: bool = True,
    ) -> Region:
        """Around these indices. If the stage's readers `read` them, they count only where their guards hold."""
        # A tile in shared memory serves all the threads of a block.
        fixed = {loop.var for loop in outer if not (stage.scope == "shared" and loop.is_private)}
        if any(loop.is_private for loop in outer):
            return read_region(dims, reads, fixed)
        around = [g for g in self._guards_of(outer) if all(v in fixed or v.is_size for v in g.index.free)]
        readers = dict.fromkeys(nest for nest, _ in self.reads[stage] if read)
        own = [[g for g in x.guards if not g.is_reduction and isinstance(x.stage.op, ComputeOp)] for x in readers]
        facts = [[g.index for g in (*around, *each) if g.tail != "pad"] for each in own or [[]]]
        return read_region(dims, reads, fixed, facts, in_scan=stage.scan is not None)

    def _guards_of(self, loops: Sequence[Loop]) -> list[Guard]:
        return [guard for nest in self.nests.values() if not set(loops).isdisjoint(nest.loops) for guard in nest.guards]

    def _attach_point(self, stage: Stage) -> tuple[Loop, ...]:
        if stage.attachment is None:
            return ()
        (host, axis), nests = stage.attachment, self.nests
        if host not in nests:
            raise ScheduleError(f"{stage} is computed at {axis} of {host}, which is never computed; use compute_root")
        outer = nests[host].down_to(axis)
        if isinstance(host, ScanStage) and len(outer) > len(scans.step_loops(nests[host])):
            raise ScheduleError(
                f"{stage} is computed at {axis}, which is inside a step of {host}; use a loop of its cell"
            )
        if stage.scan and outer[: len(step := scans.step_loops(nests[stage.scan]))] != step:
            raise ScheduleError(
                f"{stage} depends on the state of {stage.scan}, so it must be computed inside its steps"
            )
        for reader in dict.fromkeys(nest for nest, _ in self.reads[stage]):
            if reader.stage is not host and reader.outer[: len(outer)] != outer:
                shared = [loop.axis for loop, other in zip(outer, reader.outer) if loop is other]
                raise ScheduleError(
                    f"{stage} is computed at {axis} of {host}, but {reader.stage} reads it outside that loop.\n"
                    f"  Loops around both: {names(shared)}. "
                    f"Compute {reader.stage} at {axis} too, or {stage} at the root."
                )
        return outer

    def _hoisted(self, nest: Nest, region: Region) -> tuple[Nest, Slide | None]:
        """With its memory where `store_at` puts it, and how the region that is read slides inside that."""
        stage, outer = nest.stage, nest.outer
        assert stage.storage is not None
        host, axis = stage.storage
        around = () if axis is None else self.nests[host].down_to(axis) if host in self.nests else None
        if around is None or outer[: len(around)] != around:
            raise ScheduleError(
                f"{stage} is stored at {axis} of {host}, but is computed outside that loop.\n"
                f"  Loops around its computation: {names(loop.axis for loop in outer)}."
            )
        between = outer[len(around) :]
        if shared := [loop for loop in between if loop.kind not in ("serial", "unrolled") and loop.extent != 1]:
            raise ScheduleError(
                f"{stage} is stored outside {shared[0].axis} and computed inside it, but that loop is "
                f"{shared[0].kind}, so threads would race on {stage}.\n  Store it at {shared[-1].axis}, or further in."
            )
        # A cell does not run at the first steps, and what a padded tile computes for later ones is not yet right.
        in_cell = stage.scan or any(x.scan and set(nest.loops) & set(between) for x, nest in self.nests.items())
        slide = None if in_cell else find_slide(region, between, self._guards_of(between))
        return replace(nest, hoisted=len(between)), slide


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


def _check_bound_again(stage: Stage, outer: Sequence[Loop], own: Sequence[Loop], region: Region) -> None:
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


def _loops(
    stage: Stage, outer: tuple[Loop, ...], region: Region, marks: Mapping[Axis, LoopKind]
) -> tuple[Nest, dict[Axis, Index]]:
    """A nest without its body, and the value of each axis in its loops. `marks` add to the stage's kinds of loop."""
    spatial: tuple[Axis, ...] = stage.op.axis
    extents, kinds = derive_extents(stage.relations, _root_extents(stage, region)), {**marks, **stage.kinds}
    # Loops of one stage commute, and a vector loop that is innermost has only plain statements to vectorise.
    order = sorted(stage.leaves, key=lambda axis: kinds.get(axis) == "vectorized")
    if across := [axis for axis in order if axis.is_reduction and kinds.get(axis) in THREADS]:
        # Each thread reduces its own share before they combine theirs.
        first = next(n for n, axis in enumerate(order) if axis.is_reduction)
        order = [*order[:first], *across, *(axis for axis in order[first:] if axis not in across)]
    # A reduction of nothing still has a result, which no thread would be there to store.
    kinds = {axis: kind for axis, kind in kinds.items() if axis not in across or extents[axis] != 0}
    loops = tuple(Loop(a, Var(a.name, extents[a]), extents[a], kinds.get(a, "serial")) for a in order)
    _check_bound_again(stage, outer, loops, region)
    if stage.scan and (bound := [loop for loop in loops if loop.kind in (*BLOCKS, *THREADS)]):
        raise ScheduleError(
            f"{bound[0].axis} of {stage} is bound to {bound[0].kind} inside a step of {stage.scan}, and nothing would "
            f"wait for that step to end.\n  Bind lanes of {stage.scan} instead, outside its loop over time."
        )
    values, guards = derive_values(stage.relations, extents, {loop.axis: as_index(loop.var) for loop in loops})
    guards = [guard for guard in guards if not is_unbounded(guard.index)]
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
    return Nest(stage, outer, region, loops, tuple(guards), tuple(values[axis] for axis in spatial)), values


def _in_loops(body: Sequence[Node], nest: Nest, at: Mapping[Var, Index]) -> list[Node]:
    stage = nest.stage
    extents = derive_extents(stage.relations, _root_extents(stage, nest.region))
    values, steps = derive_steps(stage.relations, extents, {loop.axis: as_index(loop.var) for loop in nest.loops})
    starts = {axis: part.start for axis, part in zip(stage.op.axis, nest.region)}
    first = {axis.var: values[axis] + starts.get(axis, ZERO) for axis in stage.roots} if steps else at
    return reduce(nodes.substitute, steps, nodes.substitute(body, first))


def _root_extents(stage: Stage, region: Region) -> dict[Axis, Index]:
    return {axis: axis.extent for axis in stage.roots} | {x: part.extent for x, part in zip(stage.op.axis, region)}


def _bounded(nest: Nest, limits: Sequence[Guard], optional: Sequence[Guard]) -> Nest:
    """With its loops cut to where the `limits` hold, and as far as that is free, to where the `optional` ones do."""
    stage, loops = nest.stage, list(nest.loops)
    if limits or optional:
        every = (*nest.outer, *loops)
        is_plain = (
            isinstance(stage.op, ComputeOp) and not stage.op.reduction and not any(x.kind in GPU_THREADS for x in every)
        )
        replaced = [x.axis for x in loops].index(stage.tensorized[0]) if stage.tensorized else len(loops)
        movable = [
            x
            for x in loops[:replaced]
            if x.extent != 1 and (x.kind == "serial" or (x.kind == "vectorized" and is_plain))
        ]
        # Threads that share a tile must all go through the same iterations, and a bound is read before its loop starts.
        within = [other for axis in stage.leaves for other in stage.attached_at(axis)]
        varying = [x.var for x in every if x.is_private and within]
        for limit in limits:
            late = [
                other.attachment[1]
                for other in within
                if other.attachment and nodes.holds(limit.index).reads & set(other.op.outputs)
            ]
            if late and max(map(stage.leaves.index, late)) >= min(
                stage.leaves.index(x.axis) for x in loops if x.reduces
            ):
                raise ScheduleError(f"the range of {stage}'s reduction is computed inside it, at {late[0]}")
        loops, left = ragged.bound(loops, [*limits, *optional], movable, varying)
        nest = replace(nest, loops=tuple(loops), guards=(*(g for g in left if g not in optional), *nest.guards))
    if endless := [loop for loop in loops if any(map(is_unbounded, loop.bounds))]:
        raise ScheduleError(
            f"the range of {endless[0].axis} in {stage} comes from data, and this schedule cannot stop at its end.\n"
            "  Keep it serial, inside the loops that the range depends on. Split it by a factor, and do not fuse it."
        )
    return nest


def _data_bounds(nest: Nest) -> list[Index]:
    return [
        x for x in (*(g.index for g in nest.guards), *(end for loop in nest.loops for end in loop.bounds)) if x.opaque
    ]
