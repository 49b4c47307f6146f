"""The simulator as a device. Its DRAM is the host's memory, so the steps that stay on the CPU work there too."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from tilewright.dtypes import Array
from tilewright.runtime import memory
from tilewright.runtime.device import Device, Region, Segment
from tilewright.runtime.npu.simulator import Simulator
from tilewright.runtime.program import Step, formulas_of


class SimulatedNpu(Device):
    def __init__(self) -> None:
        self._allocations: dict[int, Array] = {}

    def load(self, steps: Sequence[Step], code: Mapping[str, bytes]) -> Segment:
        return _Programs(steps, [Simulator(code[step.kernel]) for step in steps])

    def allocate(self, nbytes: int) -> int:
        block = memory.allocate(nbytes)
        self._allocations[address := memory.address(block)] = block
        return address

    def free(self, address: int) -> None:
        del self._allocations[address]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)


class _Programs(Segment):
    def __init__(self, steps: Sequence[Step], simulators: Sequence[Simulator]) -> None:
        self._steps, self._simulators = steps, simulators

    def launch(self, regions: Sequence[Region], values: Sequence[int] = ()) -> None:
        known = dict(zip(formulas_of(self._steps), values))
        for step, simulator in zip(self._steps, self._simulators):
            if known.get(step.when, 0) >= 0:
                simulator.run([memory.view(*region) for region in regions])

    def wait(self) -> None:
        """A launch is done when it returns, and no instruction checks an index."""
