"""Schedule rules for GPUs. Each stage that is not computed inside another becomes a launch.

Every option that a rule offers is within the device's limits on threads, registers and shared memory.
"""

from __future__ import annotations

from tilewright.schedule import Schedule
from tilewright.targets.context import stages_to_schedule
from tilewright.targets.cuda.hardware import Gpu
from tilewright.targets.cuda.rules import attention, contraction, pointwise, reductions, scans
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.long_sums import block_long_sums

VERSION = "cuda@3"


def apply_rules(schedule: Schedule, gpu: Gpu, tf32: bool) -> None:
    for stage in stages_to_schedule(schedule):
        context = Context(schedule, stage, gpu, tf32)
        if stage.attachment or stage.kinds or scans.apply(context) or attention.apply(context):
            continue
        if context.has_data_range or not (contraction.apply(context) or reductions.apply(context)):
            pointwise.apply(context)
    block_long_sums(schedule)
