"""A strict stand-in for `cuda.bindings.driver`, on which the real launcher runs without a GPU.

Types, signatures and the conversion of arguments are the real package's. A call that breaks a rule of the driver's
manual is noted in `misuses`. Work on a stream happens only when something waits for it, so a missing wait gives a
wrong result. Kernels run on the emulator: each PTX module carries its emulated twin in a comment.
"""

import base64
import ctypes
import dataclasses
import inspect
import itertools
import os
import re
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from tilewright.errors import ExecutionError
from tilewright.runtime.cuda.emulator import Emulator
from tilewright.runtime.cuda.kernels import Call, GpuKernel, Launch
from tilewright.targets.cuda import CudaTarget

NAME = "Stand-in A100"
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 108,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 163 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 164 << 10,
}
TWIN = b"\n// twin: "
FAULT_FILE = "STAND_IN_FAULT_FILE"  # The process that first loads a third module removes this file, and that faults.
CONTEXT = 0xC0DE
_BEFORE_A_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPushCurrent")
_compile = CudaTarget.compile

try:
    real.cuDriverGetVersion()
    HAS_DRIVER = True
except RuntimeError:
    HAS_DRIVER = False


class Status(Exception):
    """A status that the driver returns to a correct program too."""


def install(set_item=dict.__setitem__, set_attribute=setattr):
    stand_in = StandIn()
    set_item(sys.modules, "cuda.bindings.driver", Bindings(stand_in))
    set_attribute(CudaTarget, "compile", _compile_with_twin)
    return stand_in


def _compile_with_twin(target, source):
    if target.emulate or not source.text:
        return _compile(target, source)
    kernel = GpuKernel.from_bytes(_compile(target, source))
    twin = _compile(dataclasses.replace(target, emulate=True), source)
    return dataclasses.replace(kernel, code=kernel.code + TWIN + base64.b64encode(twin)).to_bytes()


class Bindings:
    def __init__(self, stand_in):
        self._stand_in = stand_in

    def __getattr__(self, name):
        found = getattr(real, name)
        is_function = name.startswith("cu") and not isinstance(found, type)
        return (lambda *arguments: self._stand_in.call(name, arguments)) if is_function else found


class StandIn:
    def __init__(self):
        self.emulator, self.memory, self.objects = Emulator(), {}, {}
        self.calls, self.misuses, self.uploaded = [], [], []
        self.capacity, self.refusals, self.jit_error, self.fault_next, self.lost = 1 << 30, {}, None, False, None
        self._handles, self._modules, self._clock = itertools.count(0x1000, 16), 0, 0.0
        self._started, self._thread, self._lock = False, threading.local(), threading.RLock()

    @property
    def stack(self):
        return self._thread.__dict__.setdefault("stack", [])

    def alive(self):
        """All that has not been freed once the streams are idle, but for those and the event that orders them."""
        self.cuCtxSynchronize()
        kept = [each for each in self.objects.values() if each.kind != "CUstream" and getattr(each, "is_timed", True)]
        return [*(each.kind for each in kept), *self.memory]

    def enqueue(self, stream, work):
        self._stream(stream).queue.append(work)

    def call(self, name, arguments):
        function = getattr(real, name)
        inspect.signature(function).bind(*arguments)
        if not HAS_DRIVER:
            with suppress(RuntimeError):  # It converts every argument, and only then looks for the driver.
                function(*arguments)
        returns = function.__doc__.partition("Returns\n-------\n")[2].partition("\n\n")[0]
        count, status = len(re.findall(r"^\w+ : ", returns, re.MULTILINE)), "CUDA_SUCCESS"
        with self._lock:
            self.calls.append(name)
            try:
                assert self._started or name == "cuInit", "before cuInit"
                assert name.startswith(_BEFORE_A_CONTEXT) or self.stack[-1:] == [CONTEXT], "no context is current"
                if refusal := self.refusals.get(name) or (not name.startswith("cuCtxP") and self.lost):
                    raise Status(refusal)
                result = getattr(self, name)(*arguments)
                assert (result is not None) == count, "the stand-in's result is not the documented one"
            except Status as error:
                status, result = str(error), None
            except AssertionError as error:
                self.misuses.append(f"{name}: {error}")
                status, result = "CUDA_ERROR_INVALID_VALUE", None
        return (getattr(real.CUresult, status), *[result] * count)

    def _new(self, kind, **fields):
        handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(kind=kind, **fields)
        return getattr(real, kind)(handle)

    def _get(self, handle, kind):
        assert type(handle).__name__ == kind, f"a {type(handle).__name__} is no {kind}"
        assert int(handle) in self.objects, f"the {kind} is not alive"
        return self.objects[int(handle)]

    def _stream(self, handle):
        return self._get(real.CUstream(int(handle)), "CUstream")

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self.objects[int(handle)]

    def _room(self, address):
        rooms = [start + size - address for start, size in list(self.memory.items()) if 0 <= address - start <= size]
        assert rooms, f"{address:#x} is not in allocated memory"
        return max(rooms)

    def cuInit(self, flags):
        assert flags == 0
        self._started = True

    def cuDriverGetVersion(self):
        return 12080

    def cuDeviceGet(self, ordinal):
        assert ordinal == 0
        return real.CUdevice(0)

    def cuDeviceGetName(self, length, device):
        assert isinstance(device, real.CUdevice)
        return (NAME.encode() + b"\0").ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        assert isinstance(device, real.CUdevice)
        return ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        assert isinstance(device, real.CUdevice)
        return real.CUcontext(CONTEXT)

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context))

    def cuCtxPopCurrent(self):
        return real.CUcontext(self.stack.pop())

    def cuCtxSynchronize(self):
        assert all(getattr(each, "captured", None) is None for each in self.objects.values()), "it ruins a capture"
        for handle, each in list(self.objects.items()):
            if each.kind == "CUstream":
                self.cuStreamSynchronize(real.CUstream(handle))

    def cuStreamCreate(self, flags):
        assert flags in (0, 1)
        return self._new("CUstream", queue=[], captured=None)

    def cuStreamSynchronize(self, stream):
        queue = self._get(stream, "CUstream").queue
        while queue:
            queue.pop(0)()

    def cuMemAlloc(self, nbytes):
        assert nbytes > 0, "of no bytes"
        if sum(self.memory.values()) + nbytes > self.capacity:
            self.cuCtxSynchronize()
        if sum(self.memory.values()) + nbytes > self.capacity:
            raise Status("CUDA_ERROR_OUT_OF_MEMORY")
        self.memory[address := self.emulator.allocate(nbytes)] = nbytes
        return real.CUdeviceptr(address)

    def cuMemFree(self, address):
        assert self.memory.pop(address, None), "not the start of an allocation"
        self.emulator.free(address)

    def cuMemFreeAsync(self, address, stream):
        assert address in self.memory, "not the start of an allocation"
        self._stream(stream).queue.append(lambda: self.cuMemFree(address))

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        blocks = list(self.memory.items())
        ours = [end for end in (target, source) if any(0 <= end - start < size for start, size in blocks)]
        assert ours and all(0 < nbytes <= self._room(end) for end in ours), "past the end"
        self.uploaded += [nbytes] * (source not in ours)
        self._get(stream, "CUstream").queue.append(lambda: self.emulator.copy(target, source, nbytes))

    def cuModuleLoadDataEx(self, image, count, options, values):
        assert image.endswith(b"\0") and count == len(options) == len(values)
        settings = {option.name: value for option, value in zip(options, values)}
        log = settings["CU_JIT_ERROR_LOG_BUFFER"]
        assert settings["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"] <= len(log)
        if self.jit_error:
            log[: len(self.jit_error)] = self.jit_error
            raise Status("CUDA_ERROR_INVALID_PTX")
        ptx, _, twin = image[:-1].partition(TWIN)
        assert int(re.search(rb"\.target sm_(\d+)", ptx)[1]) <= 80, "PTX for a newer device"
        self._modules += 1
        faulty, self.fault_next = self.fault_next, False
        if self._modules == 3 and FAULT_FILE in os.environ:
            with suppress(FileNotFoundError):
                os.remove(os.environ[FAULT_FILE])
                faulty = True
        kernel = GpuKernel.from_bytes(base64.b64decode(twin))
        twins = {launch.entry: function for launch, function in zip(kernel.launches, self.emulator.functions(kernel))}
        return self._new(
            "CUmodule", ptx=ptx.decode(), twins=twins, pointers=1 + len(kernel.nbytes), faulty=faulty, functions=[]
        )

    def cuModuleUnload(self, handle):
        for function in self._get(handle, "CUmodule").functions:
            self._destroy(function, "CUfunction")
        self._destroy(handle, "CUmodule")

    def cuModuleGetFunction(self, handle, name):
        module, entry = self._get(handle, "CUmodule"), name.decode()
        found = re.search(rf"\.entry {re.escape(entry)}\((.*?)\)(.*?)\{{", module.ptx, re.DOTALL)
        assert found, f"no entry {entry}"
        assert found[1].count(".param") == len(re.findall(r"\.param \.[ub]64", found[1])), "not only pointers"
        bound = re.search(r"\.(?:max|req)ntid ([\d, ]+)", found[2])
        threads = np.prod([int(size) for size in bound[1].split(",")]) if bound else 1024
        facts = {"parameters": found[1].count(".param"), "threads": min(threads, 1024), "shared": 48 << 10}
        module.functions.append(self._new("CUfunction", module=module, entry=entry, **facts))
        return module.functions[-1]

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        assert value <= ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        self._get(function, "CUfunction").shared = value

    def cuEventCreate(self, flags):
        is_timed = not flags & int(real.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._new("CUevent", time=None, is_timed=is_timed, after=lambda: None)

    def cuEventRecord(self, event, stream):
        queue, reached = self._stream(stream).queue, []
        queue.append(lambda: reached.append(True))

        def run_up_to_it():
            while not reached:
                queue.pop(0)()

        self._get(event, "CUevent").after = run_up_to_it

    def cuStreamWaitEvent(self, stream, event, flags):
        assert flags == 0
        self._stream(stream).queue.append(self._get(event, "CUevent").after)

    def cuStreamIsCapturing(self, stream):
        return real.CUstreamCaptureStatus(int(self._stream(stream).captured is not None))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", real.CUstreamCaptureMode(0)), mode
        return before

    def cuLaunchKernel(self, function, *arguments):
        *sizes, stream, table, extra = arguments
        names = [f"{kind}Dim{axis}" for kind in ("grid", "block") for axis in "XYZ"] + ["sharedMemBytes"]
        parameters = SimpleNamespace(func=function, kernelParams=table, extra=extra, **dict(zip(names, sizes)))
        node, stream = self._kernel_node(parameters), self._stream(stream)
        (stream.queue if stream.captured is None else stream.captured).append(lambda: self._execute(node))

    def cuEventDestroy(self, event):
        self._destroy(event, "CUevent")

    def cuEventElapsedTime(self, start, end):
        assert all(self._get(event, "CUevent").is_timed for event in (start, end))
        start, end = (self._get(event, "CUevent").time for event in (start, end))
        assert start is not None and end is not None, "an event has not happened yet"
        return (end - start) * 1e3

    def cuGraphCreate(self, flags):
        assert flags == 0
        return self._new("CUgraph", nodes={})

    def cuGraphDestroy(self, graph):
        self._destroy(graph, "CUgraph")

    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        return self._add_node(graph, dependencies, count, self._kernel_node(parameters))

    def cuGraphAddEventRecordNode(self, graph, dependencies, count, event):
        self._get(event, "CUevent")
        return self._add_node(graph, dependencies, count, event)

    def cuGraphInstantiate(self, graph, flags):
        assert flags == 0
        return self._new("CUgraphExec", graph=graph, nodes=dict(self._get(graph, "CUgraph").nodes))

    def cuGraphExecDestroy(self, instance):
        self._destroy(instance, "CUgraphExec")

    def cuGraphExecKernelNodeSetParams(self, handle, node, parameters):
        instance = self._get(handle, "CUgraphExec")
        assert int(node) in self._get(instance.graph, "CUgraph").nodes, "a node of another graph"
        assert isinstance(instance.nodes[int(node)], tuple), "not a kernel's node"
        instance.nodes[int(node)] = self._kernel_node(parameters)

    def cuGraphLaunch(self, instance, stream):
        nodes = list(self._get(instance, "CUgraphExec").nodes.values())
        for event in (node for node in nodes if isinstance(node, real.CUevent)):
            self._get(event, "CUevent").time = None
        assert self._stream(stream).captured is None, "into a stream that is being captured"
        self._stream(stream).queue.append(lambda: list(map(self._execute, nodes)))

    def _add_node(self, graph, dependencies, count, node):
        nodes = self._get(graph, "CUgraph").nodes
        assert count == len(dependencies) and all(isinstance(each, real.CUgraphNode) for each in dependencies)
        assert list(map(int, dependencies)) == list(nodes)[-1:], "this node could run before the last one is done"
        nodes[handle := next(self._handles)] = node
        return real.CUgraphNode(handle)

    def _kernel_node(self, p):
        function = self._get(p.func, "CUfunction")
        grid, block = (p.gridDimX, p.gridDimY, p.gridDimZ), (p.blockDimX, p.blockDimY, p.blockDimZ)
        assert min(*grid, *block) > 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16, f"a grid of {grid}"
        assert np.prod(block) <= function.threads and block[2] <= 64, f"a block of {block}"
        assert p.sharedMemBytes <= function.shared, "more shared memory than the function has asked for"
        assert not p.extra
        table = (ctypes.POINTER(ctypes.c_uint64) * function.parameters).from_address(p.kernelParams)
        launch = Launch(function.entry, grid, block, p.sharedMemBytes)
        return real.CUfunction(int(p.func)), launch, tuple(parameter[0] for parameter in table)

    def _execute(self, node):
        if isinstance(node, real.CUevent):
            self._get(node, "CUevent").time = self._clock
            return
        handle, launch, pointers = node
        module = self._get(handle, "CUfunction").module
        assert not any(pointer % 16 for pointer in pointers[: module.pointers]), "a misaligned pointer"
        room = [self._room(x) if n < module.pointers else 0 for n, x in enumerate(pointers)]
        call = Call(module.twins[launch.entry], launch, pointers, tuple(room))
        try:
            if module.faulty:
                raise ExecutionError("on purpose")
            self._clock += sum(self.emulator.stopwatch([[call]])())
        except ExecutionError as error:
            self.misuses += [f"a kernel faults: {error}"] * (not module.faulty)
            self.lost = "CUDA_ERROR_ILLEGAL_ADDRESS"
            raise Status(self.lost) from None
