"""Lowering a scan: its loops run down to the innermost one over time, and that holds a step of the cell.

    for each tile of lanes:
        for t:
            if t < the steps of the init:  state[t, tile] = init[t, tile]
            else:                          the stages of the cell, which end in state[t, tile] = update

A state keeps only as many steps as the cell looks back, or as its readers need at once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.lowering.regions import Range, read_region, whole
from tilewright.schedule.lowering.sliding import folded
from tilewright.schedule.relations import Guard
from tilewright.schedule.scan_stage import ScanStage
from tilewright.schedule.stage import Stage, names
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, is_nonnegative, maximum
from tilewright.te.loops import LoopKind
from tilewright.te.nodes import Load
from tilewright.te.tensor import ComputeOp, Tensor


def step_loops(scan: Nest) -> tuple[Loop, ...]:
    """Those around one step."""
    assert isinstance(scan.stage, ScanStage)
    return scan.down_to(scan.stage.times[-1])


def _tile_loops(scan: Nest) -> dict[int, Loop]:
    """The loops inside a step, by the dimension that each runs along. The cell's own loops take their place."""
    inside = [loop for loop in scan.loops[len(step_loops(scan)) - len(scan.outer) :] if loop.extent.hi > 1]
    lanes = list(zip(scan.stage.op.lanes, scan.element[1:]))
    return {p: loop for loop in inside for p, lane in lanes if loop.var in lane.free}


def with_tile(scan: Nest) -> Nest:
    """Refuses loops whose steps do not work on a box of lanes."""
    inside = [loop for loop in scan.loops[len(step_loops(scan)) - len(scan.outer) :] if loop.extent.hi > 1]
    tile, lanes = _tile_loops(scan), dict(zip(scan.stage.op.lanes, scan.element[1:]))
    if len(set(tile.values())) < len(inside) or any(lanes[p].stride(loop.var) != 1 for p, loop in tile.items()):
        raise ScheduleError(
            f"the loops inside a step of {scan.stage} ({names(loop.axis for loop in inside)}) must each be a "
            "lane, or the innermost part of one.\n  Split or fuse the loops of its cell instead."
        )
    if bound := [loop for loop in inside if loop.kind not in ("serial", "unrolled", "vectorized", "parallel")]:
        raise ScheduleError(
            f"{bound[0].axis} is bound to {bound[0].kind} inside a step of {scan.stage}; move it outside"
        )
    return scan


def steps(scan: Nest) -> list[Load]:
    """What the scan asks of its starts and updates at one step."""
    op = scan.stage.op
    return [nodes.load(tensor, _at_step(scan, tensor)) for tensor in (*op.starts, *op.updates)]


def _at_step(scan: Nest, tensor: Tensor) -> list[Index]:
    known = dict(zip((0, *scan.stage.op.lanes), scan.element))
    return [known[p] if p in known else as_index(Var("any", dim)) for p, dim in enumerate(tensor.dims)]


def marks(scan: Nest, stage: Stage) -> dict[Axis, LoopKind]:
    """A lane that is vectorised, parallel or unrolled inside a step is so in each stage that is not scheduled."""
    if stage.op.outputs[0] not in scan.stage.op.cell or stage.kinds or stage.relations or stage.tensorized:
        return {}
    if any(stage.attached_at(axis) for axis in stage.leaves) or stage.prefetches:
        return {}
    return {stage.op.axis[p]: loop.kind for p, loop in _tile_loops(scan).items() if loop.kind != "serial"}


def within_tile(nest: Nest, scan: Nest) -> Nest:
    """A stage of the cell must leave the lanes of other tiles alone, which may be at another step."""
    guards = [replace(guard, tail="peel") if guard.tail == "pad" else guard for guard in nest.guards]
    if nest.stage.op.outputs[0] in scan.stage.op.cell:
        lanes = dict(zip(scan.stage.op.lanes, scan.element[1:]))
        for p, loop in _tile_loops(scan).items():
            position = nest.element[p] - (lanes[p] - loop.var)
            ends = [loop.extent - 1 - loop.var, *(guard.index for guard in scan.guards if loop.var in guard.index.free)]
            ends = [end - (end.stride(loop.var) or ZERO) * (as_index(loop.var) - position) for end in ends]
            known = [guard.index for guard in guards]
            guards += [
                Guard(end, "peel") for end in dict.fromkeys(ends) if end not in known and not is_nonnegative(end)
            ]
    return replace(nest, guards=tuple(guards))


def with_storage(
    scan: Nest, reads: Mapping[Stage, Sequence[tuple[Nest, Load]]], window: Range, owed: Collection[Tensor]
) -> Nest:
    """`window` has the steps that the scan's readers need at once."""
    stage, op, storage = scan.stage, scan.stage.op, {}
    fixed = {loop.var for loop in scan.around_storage}
    for output, state, update in zip(op.outputs, op.states, op.updates):
        outside = [(nest, read) for nest, read in reads[stage] if read.source is output]
        back, now = (reads.get(stage.schedule[tensor], []) for tensor in (state, update))
        if (output in owed and not scan.outer) or not all(isinstance(nest.stage.op, ComputeOp) for nest, _ in outside):
            storage[output] = whole(output.dims)
            continue
        # A tile that hangs over the end of the region may read there.
        touched = [read.indices[1:] for _, read in (*outside, *back, *now)]
        wanted = read_region(output.dims[:1], [read.indices[:1] for _, read in outside], {x.var for x in scan.outer})
        kept = window.last - wanted[0].start + 1 if outside else ONE
        looks_back = 0 if _is_in_place(stage.schedule[update], back, step_loops(scan)) else op.lookback
        in_time = folded(Range(ZERO, output.dims[0]), maximum(kept, as_index(looks_back + 1)))
        storage[output] = (in_time, *read_region(output.dims[1:], touched, fixed))
    return replace(scan, storage=storage)


def _is_in_place(update: Stage, back: Sequence[tuple[Nest, Load]], step: Sequence[Loop]) -> bool:
    """Whether each element of a state is read for the last time before its next value is stored."""
    order, reduction = update.schedule.stages, update.op.reduction

    def is_in_time(nest: Nest, read: Load) -> bool:
        if nest.stage is update:
            is_last = read.source not in reduction.reads if reduction else not update.tensorized
            return is_last and read.indices == (nest.element[0] - 1, *nest.element[1:])
        is_before = order.index(nest.stage) < order.index(update) and nest.outer == tuple(step)
        return is_before and read.indices[0] == nest.element[0] - 1

    return all(is_in_time(nest, read) for nest, read in back)
