"""Schedule rules for CPUs. A stage gets the rule that fits how it reads memory, whatever operator it came from.

Each rule samples its decisions. The defaults come from the registers and caches, and the tuner varies them.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Schedule
from tilewright.schedule.scan_stage import ScanStage
from tilewright.targets.context import stages_to_schedule
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.cpu.rules import (
    blockwise,
    contraction,
    gemm_view,
    picked_columns,
    ragged,
    rows,
    scans,
    stencils,
    thin,
    windowed,
    winograd,
)
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.libraries import offer_library
from tilewright.targets.long_sums import block_long_sums
from tilewright.targets.scans import following

VERSION = "cpu@4"


def apply_rules(schedule: Schedule, cpu: Cpu, threads: int, has_library: bool = False) -> None:
    for stage in stages_to_schedule(schedule):
        context = Context(schedule, stage, cpu, threads)
        if isinstance(stage, ScanStage):
            scans.apply(context)
            continue
        if stage.kinds or (stage.attachment and not reuses_elements(stage.op)):
            continue
        if context.has_data_range:
            ragged.apply(context)
            continue
        if picked := picked_columns.match(context):
            picked_columns.apply(context, *picked)
            continue
        scans.offer_online_softmax(context)
        ragged.offer_groups(context)
        if found := following(context):
            scans.apply_following(context, found)
            continue
        if (earlier := stencils.earlier_stages(context)) and stencils.apply(context, earlier):
            continue
        offer_library(context, ["float32"] * has_library)
        if not stage.attachment and (tile := winograd.choose_tile(context)):
            winograd.apply(context, tile)
            continue
        context.split_at_divisions()
        if thin.apply(context):
            continue
        if gemm := gemm_view.match(context):
            if not blockwise.apply(context, gemm):
                (contraction.apply_attached if stage.attachment else contraction.apply)(context, gemm)
        elif stage.attachment:
            rows.vectorize_inner(context)
        elif windowed.match(context):
            windowed.apply(context)
        else:
            rows.apply(context)
    block_long_sums(schedule)
