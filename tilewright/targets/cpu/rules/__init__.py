"""Schedule rules for CPUs. A stage gets the rule that fits how it reads memory, whatever operator it came from.

Each rule samples its decisions. The defaults come from the registers and caches, and the tuner varies them.
"""

from __future__ import annotations

from tilewright.schedule import Schedule
from tilewright.schedule.constants import is_constant
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.cpu.rules import contraction, rows, windowed
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.tensor import ComputeOp

VERSION = "cpu@1"


def apply_rules(schedule: Schedule, cpu: Cpu, threads: int) -> None:
    # Readers come first, because a rule may place the stages that feed it in its own loops.
    done = set()
    while pending := [s for s in schedule.stages if isinstance(s.op, ComputeOp) and s not in done]:
        stage = pending[-1]
        done.add(stage)
        if stage.inlined or stage.attachment or is_constant(stage):
            continue
        if any(axis.extent == 0 for axis in stage.leaves):
            continue
        context = Context(schedule, stage, cpu, threads)
        context.split_at_divisions()
        if operands := contraction.match(context):
            contraction.apply(context, operands)
        elif windowed.match(context):
            windowed.apply(context)
        else:
            rows.apply(context)
