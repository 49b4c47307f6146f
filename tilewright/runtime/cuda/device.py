"""A GPU as a device: a segment is one CUDA graph. The driver provides the graphs, and so does the emulator."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime import abi
from tilewright.runtime.cuda import dlpack
from tilewright.runtime.cuda.kernels import GpuKernel, Launch
from tilewright.runtime.device import Device, DeviceArray, Memory, Region, Segment, Stop
from tilewright.runtime.failures import Stray
from tilewright.runtime.program import Step

# A short run is repeated between two events until it takes this long, since an event itself takes microseconds.
TIMED_SECONDS = 3e-4
MAX_TIMED_LAUNCHES = 64

Stopwatch: TypeAlias = Callable[[], list[float]]


class Call(NamedTuple):
    function: Any  # From `CudaDevice.functions`.
    launch: Launch
    pointers: tuple[int, ...]
    # The bytes that the kernel may touch from each pointer on. Only the emulator can hold it to that.
    sizes: tuple[int, ...]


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


class GraphSegment(Segment):
    def __init__(self, device: CudaDevice, steps: Sequence[Step], kernels: Mapping[str, GpuKernel]) -> None:
        functions = {symbol: device.functions(kernel) for symbol, kernel in kernels.items()}
        self._device, self._steps = device, steps
        self._launches = [list(zip(functions[step.kernel], kernels[step.kernel].launches)) for step in steps]
        # Each step has a report of its own, so that an error can name the step.
        self._reports = np.zeros((len(steps), abi.REPORT_BYTES // 8), np.int64)
        self._status, self._reports_are_clear = Memory(device, self._reports.nbytes), False
        self._regions: Sequence[Region] = ()  # That the calls point into.
        self._is_torn = True  # Whether some may not, as after Ctrl-C.
        self._calls: list[list[Call]] = [[] for _ in steps]
        self._all_calls: list[Call] = []
        self._graph: object = None
        self._is_stale = True  # Whether the graph has yet to be pointed at those.
        self._may_fail = any(kernel.may_fail for kernel in kernels.values())
        self._users: defaultdict[int, set[int]] = defaultdict(set)  # The steps that take each region.
        for position, step in enumerate(steps):
            for base in (0, *(base for base, _ in step.arguments)):
                self._users[base].add(position)
        self._stopwatches: dict[int | None, Stopwatch] = {}
        self._repeats: int | None = None

    def launch(self, regions: Sequence[Region]) -> None:
        self._prepare(regions)
        self._device.replay(self._pointed())

    def queue(self, ports: Sequence[int], stream: int) -> Stop | None:
        """Launch again, with the inputs and outputs at these addresses. It waits only if a check can fail."""
        kept, sizes = self._regions[: abi.FIRST_PORT], [size for _, size in self._regions[abi.FIRST_PORT :]]
        self._prepare([*kept, *zip(ports, sizes)])
        self._device.queue(self._all_calls, self._pointed, stream, is_awaited=self._may_fail)
        return self.wait() if self._may_fail else None

    def _prepare(self, regions: Sequence[Region]) -> None:
        if self._is_torn or regions != self._regions:
            self._point_into(regions)
        if not self._reports_are_clear:
            self._device.upload(self._status.address, np.zeros_like(self._reports))
        self._reports_are_clear = not self._may_fail

    def _pointed(self) -> Any:
        if self._is_stale:
            calls = self._all_calls
            self._graph = (
                self._device.record(calls) if self._graph is None else self._device.repoint(self._graph, calls)
            )
            self._is_stale = False
        return self._graph

    def wait(self) -> Stop | None:
        self._device.download(self._reports, self._status.address)
        self._reports_are_clear = not self._reports.any()
        if self._reports_are_clear:
            return None
        step = int(np.argmax(self._reports[:, 0] != 0))
        return Stop(step, Stray.of(self._reports[step]))

    def time(self, *, each_step: bool) -> list[float]:
        if each_step:
            return self._stopwatch(None)()
        if self._repeats is None:
            wanted = math.ceil(TIMED_SECONDS / max(self._stopwatch(1)()[0], 1e-9))
            self._repeats = max(min(wanted, MAX_TIMED_LAUNCHES // max(len(self._all_calls), 1)), 1)
        return [max(self._stopwatch(self._repeats)()[0] / self._repeats, 1e-9)]

    def _point_into(self, regions: Sequence[Region]) -> None:
        old, (scratch, scratch_bytes) = self._regions, regions[0]
        moved = [self._users[n] for n, region in enumerate(regions) if self._is_torn or region != old[n]]
        self._is_stale = self._is_torn = True
        for position in set().union(*moved):
            step, report = self._steps[position], self._status.address + position * abi.REPORT_BYTES
            pointers = report, scratch, *[regions[base][0] + offset for base, offset in step.arguments]
            sizes = abi.REPORT_BYTES, scratch_bytes, *step.sizes
            self._calls[position] = [Call(*launch, pointers, sizes) for launch in self._launches[position]]
        self._stopwatches.clear()
        self._all_calls = [call for calls in self._calls for call in calls]
        self._regions, self._is_torn = regions, False

    def _stopwatch(self, repeats: int | None) -> Stopwatch:
        """For that many runs together, or with None for each step of one."""
        if repeats not in self._stopwatches:
            self._stopwatches[repeats] = self._device.stopwatch([self._all_calls * repeats] if repeats else self._calls)
        return self._stopwatches[repeats]
