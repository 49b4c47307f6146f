"""What planning tells the rules about a kernel. It is part of the task, since the best schedule depends on it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import asdict, dataclass

from tilewright.runtime.npu.hardware import Npu
from tilewright.schedule import Schedule
from tilewright.te.tensor import PlaceholderOp, Tensor


@dataclass(frozen=True)
class Notes:
    scratchpad: int  # The bytes of it that the kernel may use.
    pipelined: bool = True
    on_chip: tuple[int, ...] = ()  # Among the task's inputs and then its output, those that are not in DRAM.

    @classmethod
    def of(cls, schedule: Schedule, npu: Npu) -> Notes:
        return cls(**{"scratchpad": npu.scratchpad_bytes, **schedule.notes})

    def items(self) -> tuple[tuple[str, Hashable], ...]:
        return tuple(asdict(self).items())

    def tensors_on_chip(self, schedule: Schedule) -> set[Tensor]:
        inputs = [stage for stage in schedule.written if isinstance(stage.op, PlaceholderOp)]
        return {[*inputs, *schedule.output_stages][n].op.outputs[0] for n in self.on_chip}
