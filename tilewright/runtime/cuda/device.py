"""What the runtime needs of a GPU. The CUDA driver provides it, and so does the emulator."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, TilewrightError
from tilewright.runtime.cuda.kernels import GpuKernel, Launch

Stopwatch: TypeAlias = Callable[[], list[float]]


class DeviceFault(ExecutionError):
    """A kernel has ruined the CUDA context. Only a new process can use the GPU again."""


class Call(NamedTuple):
    function: Any  # From `Device.load`.
    launch: Launch
    pointers: tuple[int, ...]
    # The bytes that the kernel may touch from each pointer on. Only the emulator can hold it to that.
    sizes: tuple[int, ...]


class Device(ABC):
    """One queue of work on one device. Its operations take effect in the order in which they are called."""

    name = "emulator"
    stream: int | None = None  # The queue, as DLPack names it to other libraries. None if they cannot reach it.

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address of memory with arbitrary contents, aligned to 256 bytes."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: Array) -> None:
        """The array is contiguous, and may be changed once this returns."""

    @abstractmethod
    def download(self, array: Array, address: int) -> None:
        """Waits for all earlier work."""

    @abstractmethod
    def load(self, kernel: GpuKernel) -> Sequence[Any]:
        """A function for each launch. The code stays loaded while one of them is referred to."""

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> Any:
        """A graph that runs these one after the other."""

    @abstractmethod
    def replay(self, graph: Any) -> None: ...

    @abstractmethod
    def time(self, calls: Sequence[Call]) -> list[float]:
        """Run them, and return the seconds that each took."""

    def repoint(self, graph: Any, calls: Sequence[Call]) -> Any:
        """A graph to use in place of `graph`, whose calls differ from these only in their pointers."""
        return self.record(calls)

    def stopwatch(self, groups: Sequence[Sequence[Call]]) -> Stopwatch:
        """A function that runs all the calls, and returns the seconds that each group took."""

        def measure() -> list[float]:
            times = iter(self.time([call for group in groups for call in group]))
            return [sum(islice(times, len(group))) for group in groups]

        return measure


class Memory:
    """An allocation that is freed once nothing refers to this."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.address, self.nbytes = device.allocate(nbytes), nbytes
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with suppress(TilewrightError):  # After a fault nothing can be freed, and the fault has been reported.
        device.free(address)
