"""Schedule rules for GPUs. Each stage that is not computed inside another becomes a launch.

Every option that a rule offers is within the device's limits on threads, registers and shared memory.
"""

from __future__ import annotations

from collections.abc import Collection

from tilewright.schedule import Schedule
from tilewright.targets.context import stages_to_schedule
from tilewright.targets.cuda.hardware import Gpu
from tilewright.targets.cuda.rules import attention, contraction, pointwise, reductions, scans
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.libraries import offer_library
from tilewright.targets.long_sums import block_long_sums

VERSION = "cuda@3"


def apply_rules(schedule: Schedule, gpu: Gpu, tf32: bool, library_dtypes: Collection[str] = ()) -> None:
    for stage in stages_to_schedule(schedule):
        context = Context(schedule, stage, gpu, tf32)
        if stage.attachment or stage.kinds or scans.apply(context) or attention.apply(context):
            continue
        offer_library(context, library_dtypes)
        if context.has_data_range or not (contraction.apply(context) or reductions.apply(context)):
            pointwise.apply(context)
    block_long_sums(schedule)
