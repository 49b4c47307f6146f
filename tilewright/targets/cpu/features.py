"""What the cost model sees of a CPU schedule.

The features are ratios to the machine's own sizes wherever possible, so that what is learnt on one chip and one
shape carries over to others. Most describe the stage with the most work (`stage_features.py`); the rest sum up the
other stages, and estimate the whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Schedule, Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.lowering.nests import outline_nests
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.cpu.stage_features import StageFeatures, log2, trips
from tilewright.te.tensor import ComputeOp

COUNT = 80
_LIGHT_CYCLES = 2  # For each vector of a stage that uses its operands once.


def describe(schedule: Schedule, cpu: Cpu, threads: int) -> tuple[float, ...]:
    stages = [s for s in schedule.stages if isinstance(s.op, ComputeOp) and not s.inlined and not is_constant(s)]
    stages = [stage for stage in stages if trips(stage.roots) and not stage.is_sparse]
    if not stages:
        return (0.0,) * COUNT
    *others, main = sorted(stages, key=lambda stage: (trips(stage.roots), stage.op.reduction is not None))
    first, done = StageFeatures(main, cpu), _work_done(schedule, stages)
    heavy = [StageFeatures(stage, cpu) for stage in others if reuses_elements(stage.op)]
    values = [*first.problem(), *first.registers(), *first.memory(), *first.threads(threads), *first.details()]
    values += [*_other_stages(first, others, done), *_second_stage(first, heavy[-1:])]
    values += _estimates(first, heavy, done, threads)
    assert len(values) == COUNT, len(values)
    return tuple(round(float(value), 4) for value in values)


@dataclass(frozen=True)
class _Done:
    points: int  # With all that is computed twice.
    buffer: int = 0  # Bytes, if the stage is computed in another's loops.


def _work_done(schedule: Schedule, stages: Sequence[Stage]) -> dict[Stage, _Done]:
    done = {stage: _Done(trips(stage.roots)) for stage in stages}
    for nest in outline_nests(schedule) if any(stage.attachment for stage in stages) else ():
        if nest.stage in done and nest.outer:
            box, op = math.prod(part.extent.typical for part in nest.region), nest.stage.op
            points = box * trips(op.reduce_axis) * math.prod(loop.extent.typical for loop in nest.outer)
            done[nest.stage] = _Done(points, box * dtypes.itemsize(op.outputs[0].dtype))
    return done


def _other_stages(main: StageFeatures, others: Sequence[Stage], done: Mapping[Stage, _Done]) -> list[float]:
    """Their work as a share of the main stage's, by where they stand, and the memory that they take."""

    def share(stages: Iterable[Stage]) -> float:
        return sum(done[stage].points for stage in stages) / main.work

    at_root = [stage for stage in others if not stage.attachment]
    lanes = [[a for a, kind in stage.kinds.items() if kind == "vectorized" and a.is_reduction] for stage in others]
    return [
        share(at_root),
        share(stage for stage in others if stage.attachment),
        share(stage for stage in at_root if "parallel" not in stage.kinds.values()),
        share(stage for stage in others if "vectorized" not in stage.kinds.values() and not stage.tensorized),
        log2(share(others)),
        log2(max((done[stage].buffer for stage in others), default=0) / main.cpu.l1),
        log2(sum(each.buffer for each in done.values()) / main.cpu.l2),
        log2(
            sum(stage.op.outputs[0].nbytes for stage in done if not (stage.attachment or stage.is_output)) / main.cpu.l2
        ),
        sum(log2(trips(axes)) for axes in lanes),
        sum(stage.inlined for stage in main.stage.schedule.stages),
        len(others),
        share([main.stage]),
    ]


def _second_stage(main: StageFeatures, second: Sequence[StageFeatures]) -> list[float]:
    """The register tile of the other contraction or window in a chain."""
    return next(([each.work / main.work, *each.registers()[:2], log2(sum(each.cycles()))] for each in second), [0] * 4)


def _estimates(
    main: StageFeatures, heavy: Sequence[StageFeatures], done: Mapping[Stage, _Done], threads: int
) -> list[float]:
    """Cycles for each vector operation. Trees are poor at products and sums, so they get these.

    The operations are those that the expression asks for, so another algorithm shows in what it saves.
    """
    schedule, (arithmetic, around) = main.stage.schedule, main.cycles()
    ops = [stage.op.outputs[0].op for stage in schedule.written]
    asked = max(trips([*op.axis, *op.reduce_axis]) for op in ops if isinstance(op, ComputeOp))
    rates = {each.stage: sum(each.cycles()) / each.speed for each in (main, *heavy)}
    busy = sum(each.points * rates.get(stage, _LIGHT_CYCLES) for stage, each in done.items()) / asked
    weights = sum(t.nbytes for t in main.stage.op.inputs if is_constant(schedule[t]))
    fetching = weights / main.cpu.memory_bytes_per_cycle * main.lanes / asked
    # Only a prefetch across panels lets memory work while the registers do.
    overlap = any(hint.across is not None for hint in main.stage.prefetches)
    total = max(busy, fetching) + min(busy, fetching) * (0.3 if overlap else 0.7)
    balance = main.balance(threads)
    estimates = arithmetic, arithmetic + around, busy, busy / balance, main.work / asked, fetching / busy
    return [*map(log2, estimates), log2(total), log2(total / balance)]
