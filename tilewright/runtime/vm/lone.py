"""One kernel outside any model, as `tw.build` and the tuner call it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tilewright.runtime import abi
from tilewright.runtime.program import Step
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.translation import translate_calls


class LoneKernel(Kernels):
    def __init__(
        self, symbol: str, code: bytes, nbytes: Sequence[int], device: str, support: bytes, threads: int
    ) -> None:
        """It has a port for each of its tensors. Their bytes matter only on a device, where sizes are fixed."""
        ports = tuple((abi.FIRST_PORT + n, 0) for n in range(len(nbytes)))
        self.step = Step(symbol, ports, symbol, (), device=device, sizes=tuple(nbytes))
        super().__init__([self.step], {symbol: code}, device, support, threads)


class LoneFrame(Frame):
    def __init__(
        self, kernel: LoneKernel, written: Collection[int], sizes: Sequence[int], scratch: int, thread_scratch: int
    ) -> None:
        """For these values of the kernel's symbolic integers, with that many bytes of scratch memory."""
        step = replace(kernel.step, arguments=(*kernel.step.arguments, *((abi.NOTHING, size) for size in sizes)))
        super().__init__(Code(translate_calls([step], step.sizes, written, scratch, thread_scratch), kernel))
        self.perform("size")
        self._kernel, self._has_run, self._nanoseconds = kernel, False, np.zeros(1, np.int64)

    def time(self) -> float | None:
        """The seconds of the kernel alone, or None if it fails. A device repeats its first run, with no copies."""
        if self._kernel.clock is None:
            self._nanoseconds[0] = 0
            self.time_into(self._nanoseconds)
            return None if self.run() else int(self._nanoseconds[0]) * 1e-9
        self._has_run = self._has_run or not self.run()
        return self._kernel.time_on_device() if self._has_run else None
