"""A GPU, through the CUDA driver. `cuda-bindings` is imported on first use."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.errors import ExecutionError, TargetError, TilewrightError
from tilewright.extras import install_command
from tilewright.runtime.cuda.device import Call, CudaDevice, Stopwatch
from tilewright.runtime.cuda.kernels import ORDINAL, GpuKernel
from tilewright.runtime.device import DeviceFault

FREELY_SHARED_BYTES = 48 << 10  # A kernel has to ask for more.
JIT_LOG_BYTES = 8192

_WITHOUT_A_GPU = (
    'To compile without a GPU, name its architecture: "cuda:sm_90". To run without one: "cuda:sm_90,emulate=true".'
)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    architecture: int  # 80 for sm_80.
    multiprocessors: int
    shared_bytes_per_block: int  # For a kernel that opts in.
    shared_bytes_per_multiprocessor: int


def describe_device() -> DeviceInfo:
    """This creates no context, and so takes none of the GPU's memory."""
    return _driver().info


@cache
def open_gpu() -> Gpu:
    """One stream serves the whole process."""
    return Gpu(_driver())


@cache
def _driver() -> _Driver:
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise TargetError(
            f"using a GPU needs the cuda-bindings package: {install_command('cuda')}\n  {_WITHOUT_A_GPU}"
        ) from None
    return _Driver(bindings)


class _Refusal(ExecutionError):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} failed with {status}")
        self.status = status


class _Driver:
    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings
        try:
            self.call("cuInit", 0)
            self.handle = self.call("cuDeviceGet", ORDINAL)
        except _Refusal as error:
            absent = error.status in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE")
            what = "there is no CUDA device" if absent else "the NVIDIA driver does not start"
            raise TargetError(f"{what}: {error}.\n  {_WITHOUT_A_GPU}") from None
        self.info = DeviceInfo(
            self.call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode(errors="replace"),
            10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR"),
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        )

    def call(self, function: str, *arguments: Any) -> Any:
        """Every call goes through here. The bindings return a status, and then what C would pass back by pointer."""
        try:
            status, *results = getattr(self.bindings, function)(*arguments)
        except RuntimeError as error:  # The bindings found no library, or not this function in it.
            raise TargetError(
                f"there is no NVIDIA driver, or it is too old for cuda-bindings: {error}\n  {_WITHOUT_A_GPU}"
            ) from None
        if status != self.bindings.CUresult.CUDA_SUCCESS:
            raise _Refusal(function, status.name)
        return results[0] if results else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.handle))


@dataclass(eq=False)
class _Owned:
    """A handle that is destroyed once nothing refers to this."""

    handle: Any


@dataclass(frozen=True)
class _Function:
    handle: Any
    module: _Owned


@dataclass(eq=False)
class _Graph:
    instance: _Owned
    template: _Owned  # Its nodes name those of the instance.
    nodes: list[Any]
    calls: list[Call]
    events: list[_Owned]


class Gpu(CudaDevice):
    """The primary context is the one that PyTorch, CuPy and JAX use, so their pointers are good here."""

    def __init__(self, driver: _Driver) -> None:
        self.info, self._cu, self._call = driver.info, driver.bindings, driver.call
        self.name = self.clock = driver.info.name
        try:
            self._context = self._call("cuDevicePrimaryCtxRetain", driver.handle)
        except _Refusal as error:
            raise TargetError(f"the {self.name} is out of memory, or reserved by another process: {error}") from None
        with self._current():
            self._stream = self._call("cuStreamCreate", int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)

    def allocate(self, nbytes: int) -> int:
        with self._current(f"for {nbytes:,} more bytes"):
            return int(self._call("cuMemAlloc", max(nbytes, 1)))

    def free(self, address: int) -> None:
        with self._current():
            # Memory that was lent out through DLPack may still be read by work on another library's stream.
            self._call("cuCtxSynchronize")
            self._call("cuMemFree", address)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._current():
            # Addressing is unified, so the driver tells from each pointer whose memory it is.
            self._call("cuMemcpyAsync", target, source, nbytes, self._stream)
            self._call("cuStreamSynchronize", self._stream)

    def functions(self, kernel: GpuKernel) -> list[_Function]:
        self._check_fits(kernel)
        limit = self._cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._current():
            module, functions = self._own(self._compile(kernel.code), "cuModuleUnload"), []
            for launch in kernel.launches:
                handle = self._call("cuModuleGetFunction", module.handle, launch.entry.encode())
                if launch.shared_bytes > FREELY_SHARED_BYTES:
                    self._call("cuFuncSetAttribute", handle, limit, launch.shared_bytes)
                functions.append(_Function(handle, module))
        return functions

    def record(self, calls: Sequence[Call]) -> _Graph:
        return self._graph([calls], timed=False)

    def repoint(self, graph: _Graph, calls: Sequence[Call]) -> _Graph:
        with self._current():
            for position, (node, old, new) in enumerate(zip(graph.nodes, graph.calls, calls)):
                if new.pointers != old.pointers:
                    with self._parameters(new) as parameters:
                        self._call("cuGraphExecKernelNodeSetParams", graph.instance.handle, node, parameters)
                    graph.calls[position] = new
        return graph

    def replay(self, graph: _Graph) -> None:
        with self._current():
            self._call("cuGraphLaunch", graph.instance.handle, self._stream)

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

    @contextmanager
    def _current(self, need: str = "for code or a graph") -> Iterator[None]:
        """The calling thread gets back whichever context it had."""
        try:
            self._call("cuCtxPushCurrent", self._context)
            try:
                yield
            except _Refusal:
                self._check_alive()
                raise
            finally:
                with suppress(_Refusal):  # It fails only in a lost context, which the error on its way reports.
                    self._call("cuCtxPopCurrent")
        except _Refusal as error:
            if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
                raise ExecutionError(f"out of memory on the {self.name} {need}: {error}") from None
            raise ExecutionError(str(error)) from None

    def _check_alive(self) -> None:
        """After a kernel's fault every call fails, and after any other error the context goes on working."""
        try:
            self._call("cuCtxSynchronize")
        except _Refusal as error:
            raise DeviceFault(
                f"the {self.name} stopped with {error.status}; this process cannot use it again"
            ) from None

    def _own(self, handle: Any, destroy: str) -> _Owned:
        def release() -> None:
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
        except _Refusal as error:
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

            def append(function: str, payload: Any) -> Any:
                chain.append(self._call(function, template.handle, chain[-1:], len(chain[-1:]), payload))
                return chain[-1]

            for group in ([], *groups):
                for call in group:
                    with self._parameters(call) as parameters:
                        nodes.append(append("cuGraphAddKernelNode", parameters))
                if timed:
                    events.append(self._own(self._call("cuEventCreate", 0), "cuEventDestroy"))
                    append("cuGraphAddEventRecordNode", events[-1].handle)
            instance = self._own(self._call("cuGraphInstantiate", template.handle, 0), "cuGraphExecDestroy")
        return _Graph(instance, template, nodes, [call for group in groups for call in group], events)

    @contextmanager
    def _parameters(self, call: Call) -> Iterator[Any]:
        """The driver takes a table of the parameters' addresses, and copies their values during the call."""
        values = np.array(call.pointers, np.uint64)
        table = np.arange(len(values), dtype=np.uint64) * values.itemsize + values.ctypes.data
        parameters = self._cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = call.function.handle
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.launch.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.launch.block
        parameters.sharedMemBytes = call.launch.shared_bytes
        parameters.kernelParams = table.ctypes.data
        yield parameters
