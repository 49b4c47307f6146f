"""A GPU as a device: what the driver and the emulator both provide."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import InputError
from tilewright.runtime.cuda import dlpack
from tilewright.runtime.cuda.kernels import Call, GpuKernel
from tilewright.runtime.cuda.segments import GraphSegment, Stopwatch
from tilewright.runtime.device import Device, DeviceArray, Segment
from tilewright.runtime.program import Step


class CudaDevice(Device):
    stream: int | None = None  # The queue, as DLPack names it to other libraries. None if they cannot reach it.

    def load(self, steps: Sequence[Step], code: Mapping[str, bytes]) -> Segment:
        return GraphSegment(self, steps, {step.kernel: GpuKernel.from_bytes(code[step.kernel]) for step in steps})

    def borrow(self, value: Any, name: str, dtype: str, *, written: bool = False) -> DeviceArray | None:
        if not dlpack.is_on_gpu(value):
            return None
        if self.stream is None:
            raise InputError(f"{name} is on a GPU, but this code is for the emulator, which takes arrays on the CPU")
        return dlpack.borrow(value, name, dtype, self, self.stream, written=written)

    @abstractmethod
    def functions(self, kernel: GpuKernel) -> Sequence[Any]:
        """One for each launch. The code stays loaded while one of them is referred to."""

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> Any:
        """A graph that runs these one after the other."""

    @abstractmethod
    def replay(self, graph: Any) -> None: ...

    @abstractmethod
    def stopwatch(self, groups: Sequence[Sequence[Call]]) -> Stopwatch:
        """A function that runs all the calls, and returns the seconds that each group took."""

    def repoint(self, graph: Any, calls: Sequence[Call]) -> Any:
        """A graph to use in place of `graph`, whose calls differ from these only in their pointers."""
        return self.record(calls)

    def queue(self, calls: Sequence[Call], graph: Callable[[], Any], stream: int, *, is_awaited: bool) -> None:
        """On another library's stream, if the device has a `stream` itself. `graph` gives one of the same calls."""
        raise NotImplementedError
