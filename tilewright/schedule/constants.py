"""Stages that depend only on constants, such as packed weights. They are computed once, at compile time."""

from __future__ import annotations

from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.te.evaluate import can_evaluate
from tilewright.te.sizes import size_symbols
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations


def is_constant(stage: Stage) -> bool:
    if stage.is_output or stage.scan:
        return False
    ops = operations([stage.op.outputs[0].op])
    leaves = [op for op in ops if not isinstance(op, ComputeOp)]
    from_weights = bool(leaves) and all(isinstance(op, PlaceholderOp) and op.constant for op in leaves)
    return from_weights and can_evaluate(stage.op.outputs) and not size_symbols(stage.op.outputs)


def kernel_inputs(schedule: Schedule) -> list[Tensor]:
    """What the kernel must be given: the placeholders and the constant stages that the rest reads."""
    needed, inputs = dict.fromkeys(schedule.output_stages), []
    for stage in reversed(schedule.stages):
        if stage in needed:
            stored = not (stage.inlined or stage.attachment or stage.alignments)
            if isinstance(stage.op, PlaceholderOp) or (stored and is_constant(stage)):
                inputs += stage.op.outputs
            else:
                needed |= dict.fromkeys(schedule[tensor] for tensor in stage.op.inputs)
    return inputs[::-1]
