"""What the interpreter needs of a device: load, allocate, free, copy, launch and wait.

The CPU's table of these functions is built into the interpreter. Any other device gives them as a `Device`.
"""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, TilewrightError
from tilewright.runtime import memory
from tilewright.runtime.failures import Stray

if TYPE_CHECKING:
    from tilewright.runtime.program import Program, Step
EMULATED = "emulator"  # The clock of any device whose times say nothing of the real one's.

Region: TypeAlias = tuple[int, int]  # An address on the device, and the bytes from there on.


class DeviceFault(ExecutionError):
    """A kernel has ruined the device. Only a new process can use it again."""


class Stop(NamedTuple):
    """A check that failed: the position of its step, and what the kernel reports."""

    step: int
    stray: Stray


class Segment(ABC):
    """A run of steps that is loaded on a device, and is launched as one."""

    @abstractmethod
    def launch(self, regions: Sequence[Region], values: Sequence[int] = ()) -> None:
        """The regions are scratch memory, and then the bases from the arena on, as `abi` numbers them.

        The values are those of the formulas that the steps use, in the order of `program.formulas_of`.
        """

    @abstractmethod
    def wait(self) -> Stop | None:
        """Until the launch is done. Steps are counted from the segment's first."""

    def time(self, *, each_step: bool) -> list[float]:
        """If the device has a clock: repeat the last launch, and return the seconds of each step, or of the whole."""
        return []


class Device(ABC):
    """One queue of work. Its operations take effect in the order in which they are called."""

    clock: str | None = None  # If it times its own work, the name that its times go by.

    @abstractmethod
    def load(self, steps: Sequence[Step], code: Mapping[str, bytes]) -> Segment:
        """`code` has each step's kernel. It stays loaded while the segment is referred to."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address of memory with arbitrary contents."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Either address may be the host's. It returns when the copy, and so all earlier work, is done."""

    def borrow(self, value: Any, name: str, dtype: str, *, written: bool = False) -> DeviceArray | None:
        """The memory of another library's tensor, if that lies on a device of this kind."""
        return None

    def lend(self, address: int) -> None:  # noqa: B027
        """Another library has been given this allocation, and may go on reading it after it lets go."""

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            self.copy(address, memory.address(array), array.nbytes)

    def download(self, array: Array, address: int) -> None:
        if array.nbytes:
            self.copy(memory.address(array), address, array.nbytes)

    def release(self, address: int) -> None:
        """As `free`, for finalizers. After a fault nothing can be freed, and the fault has been reported."""
        with suppress(TilewrightError):
            self.free(address)


class Memory:
    """An allocation that is freed once nothing refers to this."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.address = device.allocate(nbytes)
        weakref.finalize(self, device.release, self.address).atexit = False


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous array on a device. `numpy()` copies it to the host."""

    address: int = field(repr=False)
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _device: Device = field(repr=False)
    _owner: object = field(repr=False)  # Keeps the memory allocated.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        self._device.download(array := np.empty(self.shape, self.dtype), self.address)
        return array


AnyArray: TypeAlias = Array | DeviceArray


class Placement:
    """Where a call's outputs go. By default that is the host."""

    def new(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device | None) -> AnyArray:
        try:
            return np.empty(shape, dtype)
        except (MemoryError, ValueError) as error:
            raise ExecutionError(f"out of memory for the model's outputs: {error}") from None

    def running(self, program: Program, segments: Collection[Segment]) -> AbstractContextManager[None]:
        return nullcontext()


HOST = Placement()
