"""The simulated cycles of the steps that stay on the CPU. The host and the NPU take turns, and never overlap."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.program import Step


def host_cycles(steps: Sequence[Step], npu: Npu) -> list[int]:
    """For each step. One on the CPU pays for its operations, and for a hand-over to each neighbour on the NPU."""

    def cycles(position: int, step: Step) -> int:
        handovers = sum(each.device == "npu" for each in steps[max(position - 1, 0) : position + 2])
        return -(-_operations(step) // npu.host_ops_per_cycle) + handovers * npu.handover_cycles

    return [0 if step.device == "npu" else cycles(position, step) for position, step in enumerate(steps)]


def _operations(step: Step) -> int:
    """A file need not have the count, and its other figures then give an estimate."""
    if step.operations is not None:
        return step.operations
    return max(step.flops or 0, 2 * step.macs, (step.nbytes or 0) // 4)
