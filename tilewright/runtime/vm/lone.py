"""One kernel outside any model, as `tw.build` and the tuner call it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.runtime import abi
from tilewright.runtime.program import Step
from tilewright.runtime.vm.frames import Code, Frame
from tilewright.runtime.vm.kernels import Kernels
from tilewright.runtime.vm.translation import translate_calls


class LoneKernel(Kernels):
    def __init__(
        self, symbol: str, code: bytes, tensors: int, sizes: int, device: str, support: bytes, threads: int
    ) -> None:
        """It has a port for each of its tensors, and a formula for each of its symbolic integers."""
        arguments = (*((abi.FIRST_PORT + n, 0) for n in range(tensors)), *[(abi.NOTHING, 0)] * sizes)
        self.step = Step(symbol, arguments, symbol, (), device=device, added=(*[0] * tensors, *range(1, sizes + 1)))
        super().__init__([self.step], {symbol: code}, device, support, threads)


class LoneFrame(Frame):
    def __init__(
        self,
        kernel: LoneKernel,
        nbytes: Sequence[int],
        written: Collection[int],
        sizes: Sequence[int],
        scratch: int,
        thread_scratch: int,
    ) -> None:
        """For these bytes of its tensors and values of its integers, with that many bytes of scratch memory."""
        super().__init__(Code(translate_calls([kernel.step], nbytes, written, scratch, thread_scratch, sizes), kernel))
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
