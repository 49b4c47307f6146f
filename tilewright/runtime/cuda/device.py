"""What the runtime needs of a GPU. The CUDA driver provides it, and so does the emulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import Array
from tilewright.runtime.cuda.kernels import GpuKernel, Launch


class Call(NamedTuple):
    function: Any  # From `Device.load`.
    launch: Launch
    pointers: tuple[int, ...]
    # The bytes that the kernel may touch from each pointer on. Only the emulator can hold it to that.
    sizes: tuple[int, ...]


class Device(ABC):
    """One queue of work on one device. Its operations take effect in the order in which they are called."""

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
