"""Which of the stages before a stage can be computed inside its loops, without computing anything twice."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from tilewright.relay_like.patterns import reuses_elements, slides
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.lowering.nests import outline_nests
from tilewright.schedule.lowering.ragged import data_ranges
from tilewright.targets.context import Access, StageContext, estimate, volume
from tilewright.targets.scans import scan_read_by
from tilewright.te.expr import Axis
from tilewright.te.index import Var, as_index
from tilewright.te.nodes import Call, Reduce, loads, walk
from tilewright.te.tensor import ComputeOp

# For each stage of a chain, which of its axes always equal which axis of the chain's last stage.
_Chain: TypeAlias = dict[Stage, Mapping[Var, Axis]]


def is_unplaced(stage: Stage) -> bool:
    """Whether a rule is still free to say where this stage is computed."""
    placed = stage.is_output or stage.attachment or stage.inlined or stage.kinds
    needs_own_loops = scan_read_by(stage) or data_ranges(stage.op)
    return isinstance(stage.op, ComputeOp) and not (placed or needs_own_loops) and not is_constant(stage)


def feeds_only(c: StageContext, producer: Stage, reader: Stage) -> bool:
    return is_unplaced(producer) and c.schedule.readers(producer) == [reader]


def attach(c: StageContext, stages: Sequence[Stage], task: Axis, most_work: float) -> bool:
    """Compute the stages in the loop `task`, unless that would multiply a reduction's work by more than `most_work`."""
    for stage in stages:
        stage.compute_at(c.stage, task)
    sums = [stage for stage in stages if stage.op.reduction is not None]
    for nest in outline_nests(c.schedule) if sums else ():
        box = [
            min(estimate(part.extent), estimate(dim)) for part, dim in zip(nest.region, nest.stage.op.outputs[0].dims)
        ]
        elements = math.prod([*(estimate(loop.extent) for loop in nest.outer), *box])
        if nest.stage in sums and elements > most_work * volume(nest.stage.op.axis):
            for stage in stages:
                stage.compute_root()
            return False
    return True


def only_pads(stage: Stage) -> bool:
    work = [node for node in walk(stage.op.body) if isinstance(node, Call | Reduce)]
    return all(isinstance(node, Call) and node.op in ("select", "and", "or", "not") for node in work)


def rowwise(c: StageContext) -> tuple[list[Axis], list[Stage]]:
    """The axes that number the stage's rows, and the light stages that can be computed for one row at a time."""
    shared = {axis for axis in c.op.axis if axis in c.spatial}
    chain: _Chain = {c.stage: {axis.var: axis for axis in shared}}
    for stage, own in _candidates(c, chain):
        narrowed = shared & set(own.values())
        # A reduction decides what a row is. Any other stage follows only if it is as large as the rows are many.
        decides = stage.op.reduction or any(getattr(c.schedule[t].op, "reduction", None) for t in stage.op.inputs)
        if narrowed and not reuses_elements(stage.op) and (narrowed == shared or decides):
            chain[stage], shared = own, narrowed
    return [axis for axis in c.spatial if axis in shared], list(chain)[1:]


def feeding(c: StageContext, rows: Access) -> list[Stage]:
    """The stages that make an operand of a contraction row by row, last first, back to the contraction before."""
    last = c.schedule[rows.tensor]
    beside = normalisers(c, last)
    if not is_unplaced(last) or set(c.schedule.readers(last)) != {c.stage, *beside}:
        return []
    if any(slides(c.op, rows.original)):
        return [] if reuses_elements(last.op) or beside else [last]
    reducing = {axis.var for axis in c.op.reduce_axis}
    axes = [a for a, index in zip(last.op.axis, rows.original.indices) if index.free and not index.free & reducing]
    chain: _Chain = {last: {axis.var: axis for axis in axes}}
    for stage, own in _candidates(c, chain):
        if set(own.values()) == set(axes) and not any(reuses_elements(each.op) for each in c.schedule.readers(stage)):
            chain[stage] = own
    return list(chain)


def normalisers(c: StageContext, operand: Stage) -> list[Stage]:
    """The sums along the rows of an operand that only the stage reads, as a softmax divides by after its product."""
    readers = [stage for stage in c.schedule.readers(operand) if feeds_only(c, stage, c.stage)]
    after = c.op.reduction and {read.source for read in loads(c.op.body)} - c.op.reduction.reads
    return [
        x for x in readers if x.op.reduction and not reuses_elements(x.op) and set(x.op.outputs) <= (after or set())
    ]


def _candidates(c: StageContext, chain: _Chain) -> Iterator[tuple[Stage, dict[Var, Axis]]]:
    """Each stage that only the chain reads, and its axes that equal the chain's. The chain may grow meanwhile."""
    for stage in reversed(c.schedule.stages):
        readers: Collection[Stage] = c.schedule.readers(stage) if stage not in chain and is_unplaced(stage) else []
        if not readers or any(reader not in chain for reader in readers):
            continue
        reads = [(chain[each], read) for each in readers for read in each.op.reads if read.source in stage.op.outputs]
        own = {}
        for position, axis in enumerate(stage.op.axis):
            ours = {
                next((a for v, a in known.items() if read.indices[position] == as_index(v)), None)
                for known, read in reads
            }
            if len(ours) == 1 and (match := ours.pop()) is not None:
                own[axis.var] = match
        yield stage, own
