"""The stand-in as `libcuda.so.1`, in a process of its own. It runs the `main` of a C program that is a library.

python -m tests.runtime.cuda.c_driver PROGRAM.so ARGUMENT...
"""

import ctypes
import subprocess
import sys
import traceback
from ctypes import c_char_p, c_int, c_uint, c_uint8, c_uint64
from pathlib import Path

import numpy as np
from cuda.bindings import driver as real

from tests.runtime.cuda.stand_in import CONTEXT, StandIn

s, word, number = StandIn(), ctypes.POINTER(c_uint64), ctypes.POINTER(c_int)
s.cuStreamDestroy = lambda stream: s._destroy(stream, "CUstream")
s.cuDevicePrimaryCtxRelease = lambda device: None


def clear(address, value, nbytes, stream):
    assert s.stack == [CONTEXT] and nbytes <= s._room(address)
    s.enqueue(stream, lambda: s.emulator.upload(address, np.full(nbytes, value, np.uint8)))
    return [0]


def load(image):
    names = real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
    return s.call("cuModuleLoadDataEx", (image + b"\0", 2, names, [bytearray(8), 8]))


# As cuda.h declares them. A pair is a C type and the bindings' own, and a pointer is for the result.
stream, function, module = ((c_uint64, kind) for kind in (real.CUstream, real.CUfunction, real.CUmodule))
device = c_int, real.CUdevice
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [number, c_int],
    "cuDevicePrimaryCtxRetain": [word, device],
    "cuDevicePrimaryCtxRelease_v2": [device],
    "cuCtxPushCurrent_v2": [(c_uint64, real.CUcontext)],
    "cuCtxPopCurrent_v2": [word],
    "cuStreamCreate": [word, c_uint],
    "cuStreamDestroy_v2": [stream],
    "cuStreamSynchronize": [stream],
    "cuModuleLoadData": [word, c_char_p],
    "cuModuleUnload": [module],
    "cuModuleGetFunction": [word, module, c_char_p],
    "cuFuncSetAttribute": [function, (c_int, real.CUfunction_attribute), c_int],
    "cuMemAlloc_v2": [word, c_uint64],
    "cuMemFree_v2": [c_uint64],
    "cuMemsetD8Async": [c_uint64, c_uint8, c_uint64, stream],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_uint64, stream],
    "cuLaunchKernel": [function, *[c_uint] * 7, stream, c_uint64, c_uint64],
    "cuGetErrorName": [c_int, word],
}
OWN = {"cuMemsetD8Async": clear, "cuModuleLoadData": load, "cuGetErrorName": lambda _: [1]}


def callback(name, kinds):
    def call(*values):
        given = [
            x if type(kind) is not tuple else kind[1](x) for kind, x in zip(kinds, values) if kind not in (word, number)
        ]
        try:
            status, *results = OWN[name](*given) if name in OWN else s.call(name.removesuffix("_v2"), given)
        except Exception:
            s.misuses.append(traceback.format_exc())
            return 1
        if results and not status:
            values[0][0] = int(results[0])
        return int(status)

    return ctypes.CFUNCTYPE(c_int, *(kind[0] if type(kind) is tuple else kind for kind in kinds))(call)


def main(program, *arguments):
    library, callbacks = (
        Path(program).absolute().with_name("libcuda.so.1"),
        [callback(*each) for each in SIGNATURES.items()],
    )
    lines = [f"void *table[{len(callbacks)}];"]
    for n, (name, kinds) in enumerate(SIGNATURES.items()):
        names = [f"a{k}" for k in range(len(kinds))]
        declared = ", ".join(f"long {each}" for each in names)
        lines.append(f"int {name}({declared}) {{ return ((int (*)({declared}))table[{n}])({', '.join(names)}); }}")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    sys.modules[StandIn.__module__].HAS_DRIVER = True  # So the bindings are not called, and never find this one.
    table = (ctypes.c_void_p * len(callbacks)).in_dll(ctypes.CDLL(library), "table")
    table[:] = [ctypes.cast(each, ctypes.c_void_p) for each in callbacks]
    argv = (c_char_p * (len(arguments) + 1))(*map(str.encode, (program, *arguments)))
    status = ctypes.CDLL(program).main(len(argv), argv)
    assert not (s.misuses or s.stack or s.objects or s.memory), (s.misuses, s.objects, s.memory)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
