"""Schedule rules for CPUs. A stage gets the rule that fits how it reads memory, whatever operator it came from.

Each rule samples its decisions. The defaults come from the registers and caches, and the tuner varies them.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Schedule
from tilewright.targets.context import stages_to_schedule
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.cpu.rules import contraction, gemm_view, rows, windowed, winograd
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.long_sums import block_long_sums

VERSION = "cpu@3"


def apply_rules(schedule: Schedule, cpu: Cpu, threads: int) -> None:
    for stage in stages_to_schedule(schedule):
        if stage.kinds or (stage.attachment and not reuses_elements(stage.op)):
            continue
        context = Context(schedule, stage, cpu, threads)
        if not stage.attachment and (tile := winograd.choose_tile(context)):
            winograd.apply(context, tile)
            continue
        context.split_at_divisions()
        if gemm := gemm_view.match(context):
            (contraction.apply_attached if stage.attachment else contraction.apply)(context, gemm)
        elif stage.attachment:
            rows.vectorize_inner(context)
        elif windowed.match(context):
            windowed.apply(context)
        else:
            rows.apply(context)
    block_long_sums(schedule)
