"""Kernels on a device, with their memory and their order. Models, single kernels and the tuner all run through this."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.cuda.device import Call, Device, Memory, Stopwatch
from tilewright.runtime.cuda.dlpack import DeviceArray
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.cuda.kernels import GpuKernel
from tilewright.runtime.failures import Stray
from tilewright.runtime.program import Step

# A short run is repeated between two events until it takes this long, since an event itself takes microseconds.
TIMED_SECONDS = 3e-4
MAX_TIMED_LAUNCHES = 64

AnyArray: TypeAlias = Array | DeviceArray
Stop: TypeAlias = tuple[int, Stray]


class Launcher:
    """Calls from several threads take turns, since they share the arena. Each returns when its work is done."""

    def __init__(
        self,
        steps: Sequence[Step],
        code: Mapping[str, bytes],
        *,
        threads: int,
        scratch_bytes: int,
        arena_bytes: int = 0,
        weights: Array | None = None,
    ) -> None:
        """`threads` is for the emulator."""
        kernels = {symbol: GpuKernel.from_bytes(data) for symbol, data in code.items()}
        self.emulated = all(kernel.emulated for kernel in kernels.values())
        self.device = device = _open_emulator(threads) if self.emulated else open_gpu()
        functions = {symbol: device.load(kernel) for symbol, kernel in kernels.items()}
        self._steps = steps
        self._launches = [
            (position, function, launch)
            for position, step in enumerate(steps)
            for function, launch in zip(functions[step.kernel], kernels[step.kernel].launches)
        ]
        # Each step has a report of its own, so that an error can name the step.
        self._flags = np.zeros((max(len(steps), 1), abi.REPORT_BYTES // 8), np.int64)
        self._status, self._scratch = Memory(device, self._flags.nbytes), Memory(device, scratch_bytes)
        self._arena, self._weights = Memory(device, arena_bytes), Memory(device, getattr(weights, "nbytes", 0))
        if weights is not None and weights.nbytes:
            device.upload(self._weights.address, weights)
        self._copies: dict[int, Memory] = {}  # Of the ports that have been given host arrays.
        self._ports: list[int] | None = None
        self._calls: list[Call] = []
        self._graph: object = None
        self._stopwatches: dict[int | None, Stopwatch] = {}
        self._repeats: int | None = None
        self._flags_are_clear = False
        self._lock = threading.Lock()

    @classmethod
    def of_kernel(cls, code: bytes, sizes: Sequence[int], *, threads: int, scratch_bytes: int) -> Launcher:
        """One kernel, with a port for each of its tensors."""
        arguments = tuple((abi.FIRST_PORT + position, 0) for position in range(len(sizes)))
        step = Step("kernel", arguments, "kernel", (), device="cuda", sizes=tuple(sizes))
        return cls([step], {step.kernel: code}, threads=threads, scratch_bytes=scratch_bytes)

    def run(self, ports: Sequence[AnyArray], read: Collection[int], written: Collection[int]) -> Stop | None:
        """Returns the first step in which a check failed, if one did, and what it reports.

        Host arrays are contiguous. Those that are `read` are copied to the device, and those that are `written` back.
        """
        with self._lock:
            self._bind(ports, read)
            self.device.replay(self._graph)
            if (failed := self._failed_step()) is None:
                for position in written:
                    if isinstance(array := ports[position], np.ndarray) and array.nbytes:
                        self.device.download(array, self._copies[position].address)
            return failed

    def time(self, ports: Sequence[AnyArray], read: Collection[int]) -> float:
        """The seconds that the device takes for one run, without any copies. `run` has shown that it succeeds."""
        with self._lock:
            self._bind(ports, read)
            if self._repeats is None:
                wanted = math.ceil(TIMED_SECONDS / max(self._stopwatch(1)()[0], 1e-9))
                self._repeats = max(min(wanted, MAX_TIMED_LAUNCHES // max(len(self._calls), 1)), 1)
            return max(self._stopwatch(self._repeats)()[0] / self._repeats, 1e-9)

    def time_steps(self, ports: Sequence[AnyArray], read: Collection[int]) -> Array:
        """As `time`, for each step."""
        with self._lock:
            self._bind(ports, read)
            return np.array(self._stopwatch(None)())

    def _bind(self, ports: Sequence[AnyArray], read: Collection[int]) -> None:
        addresses = []
        for position, array in enumerate(ports):
            # An empty tensor's own pointer may be null.
            if isinstance(array, DeviceArray) and array.nbytes:
                addresses.append(array.address)
                continue
            if position not in self._copies:
                self._copies[position] = Memory(self.device, array.nbytes)
            addresses.append(self._copies[position].address)
            if position in read and isinstance(array, np.ndarray) and array.nbytes:
                self.device.upload(addresses[-1], array)
        if addresses != self._ports:
            self._point_at(addresses)
        if not self._flags_are_clear:
            self.device.upload(self._status.address, np.zeros_like(self._flags))
        self._flags_are_clear = False

    def _point_at(self, ports: list[int]) -> None:
        bases = {abi.ARENA: self._arena.address, abi.WEIGHTS: self._weights.address}
        bases |= dict(enumerate(ports, abi.FIRST_PORT))

        def call(index: int) -> Call:
            position, function, launch = self._launches[index]
            step = self._steps[position]
            if self._calls and max(step.arguments)[0] < abi.FIRST_PORT:
                return self._calls[index]
            own = self._status.address + position * abi.REPORT_BYTES, self._scratch.address
            pointers = *own, *(bases[base] + offset for base, offset in step.arguments)
            return Call(function, launch, pointers, (abi.REPORT_BYTES, self._scratch.nbytes, *step.sizes))

        self._ports, self._calls = None, [call(index) for index in range(len(self._launches))]
        self._stopwatches.clear()
        device = self.device
        self._graph = device.record(self._calls) if self._graph is None else device.repoint(self._graph, self._calls)
        self._ports = ports

    def _failed_step(self) -> Stop | None:
        self.device.download(self._flags, self._status.address)
        self._flags_are_clear = not self._flags.any()
        if self._flags_are_clear:
            return None
        step = int(np.argmax(self._flags[:, 0] != 0))
        return step, Stray.of(self._flags[step])

    def _stopwatch(self, repeats: int | None) -> Stopwatch:
        """For that many runs together, or with None for each step of one."""
        if repeats not in self._stopwatches:
            steps: list[list[Call]] = [[] for _ in self._steps]
            for (position, _, _), call in zip(self._launches, self._calls):
                steps[position].append(call)
            self._stopwatches[repeats] = self.device.stopwatch([self._calls * repeats] if repeats else steps)
        return self._stopwatches[repeats]


def _open_emulator(threads: int) -> Device:
    from tilewright.runtime.cuda.emulator import Emulator

    return Emulator(threads=threads)
