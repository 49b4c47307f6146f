"""A GPU, through the CUDA driver."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from tilewright.errors import ExecutionError, TargetError, TilewrightError, UnsupportedError
from tilewright.runtime import forks
from tilewright.runtime.cuda.bindings import Driver, Refusal, load_driver
from tilewright.runtime.cuda.cublas import Cublas
from tilewright.runtime.cuda.device import CudaDevice
from tilewright.runtime.cuda.dlpack import is_capturing
from tilewright.runtime.cuda.kernels import Call, GpuKernel
from tilewright.runtime.cuda.segments import Stopwatch
from tilewright.runtime.device import DeviceFault

FREELY_SHARED_BYTES = 48 << 10  # A kernel has to ask for more.
JIT_LOG_BYTES = 8192
FEW_LAUNCHES = 2  # Launching so many takes less time than pointing a graph at new tensors.
OVERLAPPING_DRIVER = 12030  # The first whose graphs can start a launch before the one before it ends.


@cache
def open_gpu() -> Gpu:
    """One stream serves the whole process."""
    return Gpu(load_driver())


@dataclass(eq=False)
class _Owned:
    """A handle that is destroyed once nothing refers to this."""

    handle: Any


@dataclass(frozen=True)
class _Function:
    handle: Any
    module: _Owned
    waits: bool  # For the launch before it, by itself. It may then be started early.


@dataclass(eq=False)
class _Graph:
    instance: _Owned
    template: _Owned  # Its nodes name those of the instance.
    nodes: list[Any]
    calls: list[Call]
    events: list[_Owned]


class Gpu(CudaDevice):
    """The primary context is the one that PyTorch, CuPy and JAX use, so their pointers are good here."""

    def __init__(self, driver: Driver) -> None:
        self.info, self._cu, self._call = driver.info, driver.bindings, driver.call
        self.name = self.clock = driver.info.name
        try:
            self._context = self._call("cuDevicePrimaryCtxRetain", driver.handle)
        except Refusal as error:
            raise TargetError(f"the {self.name} is out of memory, or reserved by another process: {error}") from None
        with self._current():
            self._stream = self._call("cuStreamCreate", int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._queued = self._call("cuEventCreate", int(self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.stream, self._overlaps = int(self._stream), driver.version >= OVERLAPPING_DRIVER
        self._lock, self._latest = forks.Lock(), int(self._stream)  # The stream that has the latest work.
        self._cublas: Cublas | None = None
        self._lent: set[int] = set()
        self._unwanted: list[tuple[str, Any]] = []  # What cannot be destroyed without waiting for the GPU, and how.

    def allocate(self, nbytes: int) -> int:
        with self._current(f"for {nbytes:,} more bytes"):
            self._tidy()
            return int(self._call("cuMemAlloc", max(nbytes, 1)))

    def lend(self, address: int) -> None:
        self._lent.add(address)

    def free(self, address: int) -> None:
        """Finalizers call this, at any moment. To wait then would ruin a graph that another library is capturing."""
        if address in self._lent:  # Work on that library's stream may still read it.
            self._lent.remove(address)
        elif not is_capturing():
            return self._free_in_turn(address)
        self._unwanted.append(("cuMemFree", address))

    def _free_in_turn(self, address: int) -> None:
        with self._current(), self._lock:
            mode = self._call(
                "cuThreadExchangeStreamCaptureMode", self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
            try:
                self._call("cuMemFreeAsync", address, self._own_stream())
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", mode)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._current():
            with self._lock:  # Addressing is unified, so the driver tells from each pointer whose memory it is.
                self._call("cuMemcpyAsync", target, source, nbytes, self._own_stream())
            self._call("cuStreamSynchronize", self._stream)

    def functions(self, kernel: GpuKernel) -> list[_Function]:
        self._check_fits(kernel)
        limit = self._cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            self._tidy()
            module, functions = _Owned(self._compile(kernel.code)), []
            weakref.finalize(module, self._unwanted.append, ("cuModuleUnload", module.handle)).atexit = False
            for launch in kernel.launches:
                if launch.product:
                    self._cublas = self._cublas or Cublas(self)
                    functions.append(_Function(None, module, waits=False))
                    continue
                handle = self._call("cuModuleGetFunction", module.handle, launch.entry.encode())
                if launch.shared_bytes > FREELY_SHARED_BYTES:
                    self._call("cuFuncSetAttribute", handle, limit, launch.shared_bytes)
                functions.append(_Function(handle, module, self._overlaps and b"griddepcontrol.wait" in kernel.code))
        return functions

    def record(self, calls: Sequence[Call]) -> _Graph:
        return self._graph([calls], timed=False)

    def repoint(self, graph: _Graph, calls: Sequence[Call]) -> _Graph:
        changed = [n for n, (old, new) in enumerate(zip(graph.calls, calls)) if new is not old and new != old]
        if any(calls[n].launch.product for n in changed):
            return self.record(calls)  # The library may now choose other kernels.
        with self._current():
            for position in changed:
                call, node = calls[position], graph.nodes[position]
                table = _table(call)
                self._call("cuGraphExecKernelNodeSetParams", graph.instance.handle, node, self._parameters(call, table))
                graph.calls[position] = call
        return graph

    def replay(self, graph: _Graph) -> None:
        with self._current(), self._lock:
            self._call("cuGraphLaunch", graph.instance.handle, self._own_stream())

    def queue(self, calls: Sequence[Call], graph: Callable[[], _Graph], stream: int, *, is_awaited: bool) -> None:
        with self._current():
            is_captured = bool(self._call("cuStreamIsCapturing", stream))
            if is_captured and is_awaited:
                raise UnsupportedError(
                    "the model checks indices as it runs, and a CUDA graph that is being captured can raise no error"
                )
        whole = None if is_captured or len(calls) <= FEW_LAUNCHES else graph()
        with self._current(), self._lock:
            if stream != self._latest and not is_captured:
                if self._latest == self.stream:
                    self._call("cuEventRecord", self._queued, self._stream)
                self._call("cuStreamWaitEvent", stream, self._queued, 0)
            if whole is None:
                for call in calls:
                    self._launch(call, stream)
            else:
                self._call("cuGraphLaunch", whole.instance.handle, stream)
            if not is_captured:
                self._call("cuEventRecord", self._queued, stream)
                self._latest = stream

    def stopwatch(self, groups: Sequence[Sequence[Call]]) -> Stopwatch:
        """The events are nodes of the graph, so the time that Python takes to launch it is not counted."""
        graph = self._graph(groups, timed=True)

        def measure() -> list[float]:
            self.replay(graph)
            events = [event.handle for event in graph.events]
            with self._current():
                self._call("cuStreamSynchronize", self._stream)
                return [self._call("cuEventElapsedTime", *pair) * 1e-3 for pair in pairwise(events)]

        return measure

    def _launch(self, call: Call, stream: int) -> None:
        (_, grid, block, shared, product), table = call.launch, _table(call)
        if product and self._cublas:
            return self._cublas.multiply(call, stream)
        self._call("cuLaunchKernel", call.function.handle, *grid, *block, shared, stream, ctypes.addressof(table), 0)

    def _captured(self, call: Call) -> _Owned:
        """A graph of the kernels that a library launches."""
        with self._lock:
            stream = self._call("cuStreamCreate", int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._call("cuStreamBeginCapture", stream, self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                self._launch(call, int(stream))
            finally:
                graph = self._call("cuStreamEndCapture", stream)
                self._call("cuStreamDestroy", stream)
        return self._own(graph, "cuGraphDestroy")

    def _own_stream(self) -> Any:
        """From now on it follows what was queued on another library's."""
        if self._latest != self.stream:
            self._call("cuStreamWaitEvent", self._stream, self._queued, 0)
            self._latest = int(self._stream)
        return self._stream

    def _tidy(self) -> None:
        with self._lock:
            if count := len(self._unwanted):
                self._call("cuCtxSynchronize")
            for _ in range(count):
                self._call(*self._unwanted.pop(0))

    @contextmanager
    def _current(self, need: str = "for code or a graph") -> Iterator[None]:
        """The calling thread gets back whichever context it had."""
        try:
            self._call("cuCtxPushCurrent", self._context)
            try:
                yield
            except Refusal:
                self._check_alive()
                raise
            finally:
                with suppress(Refusal):  # It fails only in a lost context, which the error on its way reports.
                    self._call("cuCtxPopCurrent")
        except Refusal as error:
            if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
                raise ExecutionError(f"out of memory on the {self.name} {need}: {error}") from None
            raise ExecutionError(str(error)) from None

    def _check_alive(self) -> None:
        """After a kernel's fault every call fails, and after any other error the context goes on working."""
        try:
            self._call("cuCtxSynchronize")
        except Refusal as error:
            raise DeviceFault(
                f"the {self.name} stopped with {error.status}; this process cannot use it again"
            ) from None

    def _own(self, handle: Any, destroy: str) -> _Owned:
        def release() -> None:
            if is_capturing():
                return self._unwanted.append((destroy, handle))
            with suppress(TilewrightError), self._current():
                self._call(destroy, handle)

        owned = _Owned(handle)
        weakref.finalize(owned, release).atexit = False
        return owned

    def _check_fits(self, kernel: GpuKernel) -> None:
        info = self.info
        if kernel.architecture > info.architecture:
            raise TargetError(
                f"this code is for sm_{kernel.architecture}, which is newer than the {info.name} "
                f'(sm_{info.architecture}); compile it with target="cuda" on this machine'
            )
        if kernel.architecture != info.architecture and b".target sm_%da" % kernel.architecture in kernel.code:
            raise TargetError(
                f"this code is for sm_{kernel.architecture}a, and runs on no other architecture, such as the "
                f'{info.name}\'s sm_{info.architecture}; compile it with target="cuda" on this machine'
            )
        for launch in kernel.launches:
            if launch.shared_bytes > info.shared_bytes_per_block:
                raise TargetError(
                    f"{launch.entry} needs {launch.shared_bytes:,} bytes of shared memory, and a block of the "
                    f'{info.name} has {info.shared_bytes_per_block:,}; compile it with target="cuda" on this machine'
                )

    def _compile(self, ptx: bytes) -> Any:
        log, option = bytearray(JIT_LOG_BYTES), self._cu.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return self._call("cuModuleLoadDataEx", ptx + b"\0", len(options), options, [log, len(log)])
        except Refusal as error:
            if not any(word in error.status for word in ("PTX", "JIT", "IMAGE", "BINARY")):
                raise
            advice = "; a newer driver can" * (error.status == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION")
            text = log.partition(b"\0")[0].decode(errors="replace")
            raise TargetError(f"the driver cannot compile this PTX ({error.status}){advice}\n{text}".strip()) from None

    def _graph(self, groups: Sequence[Sequence[Call]], *, timed: bool) -> _Graph:
        """A chain of nodes. Built node by node, it asks nothing of other threads, as capturing a stream would."""
        with self._current():
            template = self._own(self._call("cuGraphCreate", 0), "cuGraphDestroy")
            chain: list[Any] = []
            nodes, events = [], []

            def append(function: str, payload: Any, early: bool = False) -> Any:
                before = [] if early else chain[-1:]
                chain.append(self._call(function, template.handle, before, len(before), payload))
                if early:
                    self._start_early(template.handle, *chain[-2:])
                return chain[-1]

            for group in ([], *groups):
                for position, call in enumerate(group):
                    if call.launch.product:
                        nodes.append(append("cuGraphAddChildGraphNode", (child := self._captured(call)).handle))
                        del child  # The node has a copy.
                        continue
                    table, early = (
                        _table(call),
                        position > 0 and call.function.waits and not group[position - 1].launch.product,
                    )
                    nodes.append(append("cuGraphAddKernelNode", self._parameters(call, table), early))
                if timed:
                    events.append(self._own(self._call("cuEventCreate", 0), "cuEventDestroy"))
                    append("cuGraphAddEventRecordNode", events[-1].handle)
            instance = self._own(self._call("cuGraphInstantiate", template.handle, 0), "cuGraphExecDestroy")
        return _Graph(instance, template, nodes, [call for group in groups for call in group], events)

    def _start_early(self, graph: Any, first: Any, second: Any) -> None:
        """The second launch may start once all blocks of the first have allowed it."""
        edge = self._cu.CUgraphEdgeData()
        edge.type = int(self._cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = self._cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        name = "cuGraphAddDependencies" + "_v2" * hasattr(self._cu, "cuGraphAddDependencies_v2")  # Its name in CUDA 12.
        self._call(name, graph, [first], [second], [edge], 1)

    def _parameters(self, call: Call, table: Any) -> Any:
        parameters = self._cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = call.function.handle
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.launch.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.launch.block
        parameters.sharedMemBytes = call.launch.shared_bytes
        parameters.kernelParams = ctypes.addressof(table)
        return parameters


def _table(call: Call) -> Any:
    """The addresses of the parameters, and behind those their values, which the driver copies when it is given them."""
    count = len(call.pointers)
    table = (ctypes.c_uint64 * (2 * count))()
    values = ctypes.addressof(table) + 8 * count
    table[:] = [*range(values, values + 8 * count, 8), *call.pointers]
    return table
