"""Schedule rules for GPUs. Each stage that is not computed inside another becomes a launch.

Every option that a rule offers is within the device's limits on threads, registers and shared memory.
"""

from __future__ import annotations

from tilewright.schedule import Schedule
from tilewright.schedule.constants import is_constant
from tilewright.targets.cuda.hardware import Gpu
from tilewright.targets.cuda.rules import contraction, pointwise, reductions
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.long_sums import block_long_sums
from tilewright.te.tensor import ComputeOp

VERSION = "cuda@2"


def apply_rules(schedule: Schedule, gpu: Gpu, tf32: bool) -> None:
    # Readers come first, because a rule may place the stages that feed it in its own loops.
    done = set()
    while pending := [s for s in schedule.stages if isinstance(s.op, ComputeOp) and s not in done]:
        stage = pending[-1]
        done.add(stage)
        if stage.inlined or stage.attachment or is_constant(stage) or any(axis.extent == 0 for axis in stage.leaves):
            continue
        context = Context(schedule, stage, gpu, tf32)
        if not (contraction.apply(context) or reductions.apply(context)):
            pointwise.apply(context)
    block_long_sums(schedule)
