"""A run of steps on a GPU, as one CUDA graph. Between calls, only the launches whose arguments change are touched."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilewright.runtime import abi
from tilewright.runtime.cuda.kernels import Call, GpuKernel, Launch, evaluate
from tilewright.runtime.device import EMULATED, Memory, Region, Segment, Stop
from tilewright.runtime.failures import Stray
from tilewright.runtime.program import Step, formulas_of

if TYPE_CHECKING:
    from tilewright.runtime.cuda.device import CudaDevice

# A short run is repeated between two events until it takes this long, since an event itself takes microseconds.
TIMED_SECONDS = 3e-4
MAX_TIMED_LAUNCHES = 64
MAX_GRAPHS = 16  # Sizes choose among shape buckets, and each choice is a graph.

Stopwatch: TypeAlias = Callable[[], list[float]]


class GraphSegment(Segment):
    stream: int | None = None  # Of another library, while launches go there. Only a check that can fail then waits.

    def __init__(self, device: CudaDevice, steps: Sequence[Step], kernels: Mapping[str, GpuKernel]) -> None:
        self._device, self._steps, self._kernels, self._formulas = device, steps, kernels, formulas_of(steps)
        self._geometry = {
            symbol: lru_cache(maxsize=1)(partial(_geometry, kernel, device.functions(kernel), device.clock == EMULATED))
            for symbol, kernel in kernels.items()
        }
        # Each step has a report of its own, so that an error can name the step.
        self._reports = np.zeros((len(steps), abi.REPORT_BYTES // 8), np.int64)
        self._status, self._reports_are_clear = Memory(device, self._reports.nbytes), False
        self._given: Sequence[int] = ()  # The regions' addresses and the formulas' values that the calls are for.
        self._is_torn = True  # Whether some may not be, as after Ctrl-C.
        self._calls: list[list[Call]] = [[] for _ in steps]
        self._all_calls: list[Call] = []
        self._graphs: dict[tuple[str, ...], Any] = {}  # By their entries.
        self._graph: Any = None  # That of the calls, once it has been pointed at them.
        self._may_fail = any(kernel.may_fail for kernel in kernels.values())
        self._readers: defaultdict[int, set[int]] = defaultdict(set)  # The steps that take each of what is given.
        backwards = {formula: n - len(self._formulas) for n, formula in enumerate(self._formulas)}
        for position, step in enumerate(steps):
            bases = [base for base, _ in step.arguments if base != abi.NOTHING]
            bases += [0] * _has_scratch(kernels[step.kernel])
            for number in (*bases, *(backwards[formula] for formula in formulas_of([step]))):
                self._readers[number].add(position)
        self._stopwatches: dict[int | None, Stopwatch] = {}
        self._repeats: int | None = None

    def launch(self, regions: Sequence[Region], values: Sequence[int] = ()) -> None:
        self._regions, given = regions, [*[address for address, _ in regions], *values]
        if self._is_torn or given != self._given:
            self._point_at(given, regions[0][1])
        if not self._reports_are_clear:
            self._device.upload(self._status.address, np.zeros_like(self._reports))
        self._reports_are_clear = not self._may_fail
        if self.stream is None:
            self._device.replay(self._pointed())
        else:
            self._device.queue(self._all_calls, self._pointed, self.stream, is_awaited=self._may_fail)

    def relaunch(self, ports: Sequence[int]) -> Stop | None:
        """With the inputs and outputs at these addresses. It is for fixed shapes."""
        self.launch([*self._regions[: abi.FIRST_PORT], *[(address, 0) for address in ports]])
        return self.wait()

    def wait(self) -> Stop | None:
        if self.stream is not None and not self._may_fail:
            return None
        self._device.download(self._reports, self._status.address)
        self._reports_are_clear = not self._reports.any()
        if self._reports_are_clear:
            return None
        step = int(np.argmax(self._reports[:, 0] != 0))
        return Stop(step, Stray.of(self._reports[step]))

    def time(self, *, each_step: bool) -> list[float]:
        if each_step:
            return [seconds * bool(calls) for seconds, calls in zip(self._stopwatch(None)(), self._calls)]
        if self._repeats is None:
            wanted = math.ceil(TIMED_SECONDS / max(self._stopwatch(1)()[0], 1e-9))
            self._repeats = max(min(wanted, MAX_TIMED_LAUNCHES // max(len(self._all_calls), 1)), 1)
        return [max(self._stopwatch(self._repeats)()[0] / self._repeats, 1e-9)]

    @property
    def calls(self) -> Sequence[Sequence[Call]]:
        """Those of each step in the latest launch."""
        return self._calls

    def _pointed(self) -> Any:
        if self._graph is None:
            device, calls = self._device, self._all_calls
            old = self._graphs.pop(entries := tuple([call.launch.entry for call in calls]), None)
            self._graph = self._graphs[entries] = device.record(calls) if old is None else device.repoint(old, calls)
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        return self._graph

    def _point_at(self, given: Sequence[int], scratch_bytes: int) -> None:
        old, is_torn = self._given, self._is_torn
        moved = [steps for n, steps in self._readers.items() if is_torn or given[n] != old[n]]
        self._graph, self._is_torn = None, True
        bases, values = [0, *given[1:]], {0: 0, **dict(zip(self._formulas, given[len(given) - len(self._formulas) :]))}
        for position in set().union(*moved):
            step, report = self._steps[position], self._status.address + position * abi.REPORT_BYTES
            if values[step.when] < 0:
                self._calls[position] = []
                continue
            kernel, added = self._kernels[step.kernel], step.added or [0] * len(step.arguments)
            arguments = [bases[base] + offset + values[more] for (base, offset), more in zip(step.arguments, added)]
            sizes = tuple(arguments[len(kernel.nbytes) - 1 :] if kernel.nbytes else ())
            launches, nbytes = self._geometry[step.kernel](sizes)
            pointers = report, given[0] if _has_scratch(kernel) else report, *arguments
            room = abi.REPORT_BYTES, *(nbytes or (scratch_bytes, *step.sizes))
            self._calls[position] = [Call(*launch, pointers, room) for launch in launches]
        self._stopwatches.clear()
        self._all_calls = [call for calls in self._calls for call in calls]
        self._given, self._is_torn = given, False

    def _stopwatch(self, repeats: int | None) -> Stopwatch:
        """For that many runs together, or with None for each step of one."""
        if repeats not in self._stopwatches:
            self._stopwatches[repeats] = self._device.stopwatch([self._all_calls * repeats] if repeats else self._calls)
        return self._stopwatches[repeats]


def _has_scratch(kernel: GpuKernel) -> bool:
    return not kernel.nbytes or kernel.nbytes[0] != 0


def _geometry(
    kernel: GpuKernel, functions: Sequence[Any], is_checked: bool, sizes: tuple[int, ...]
) -> tuple[list[tuple[Any, Launch]], tuple[int, ...]]:
    """The launches that have any blocks, and if they are checked, the bytes that they may touch."""
    launches = [launch.at(sizes) for launch in kernel.launches]
    nbytes = (*evaluate(kernel.nbytes, sizes), *[0] * len(sizes)) if is_checked else ()
    return [each for each in zip(functions, launches) if all(each[1].grid)], nbytes
