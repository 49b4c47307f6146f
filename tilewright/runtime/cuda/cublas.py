"""cuBLAS's matrix product, for kernels of a target with `libs=cublas`."""

from __future__ import annotations

import ctypes
import importlib
from ctypes import byref, c_float, c_int64, c_void_p

from tilewright.errors import ExecutionError, TargetError
from tilewright.runtime.cuda.kernels import Call
from tilewright.runtime.device import Device, Memory

WORKSPACE_BYTES = 32 << 20  # With memory of ours, it allocates none while a graph is recorded.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}  # Of `cudaDataType`.
_COMPUTE_32F, _DEFAULT_ALGORITHM, _DISALLOW_REDUCED_PRECISION_REDUCTION = 68, -1, 16


class Cublas:
    """Its user makes the context current, and calls it from one thread at a time."""

    def __init__(self, device: Device) -> None:
        try:
            found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        except (ImportError, RuntimeError) as error:
            raise TargetError(f"libs=cublas needs cuBLAS, which is not installed: {error}") from None
        self._library, self._handle = ctypes.CDLL(found.abs_path), c_void_p()
        self._workspace = Memory(device, WORKSPACE_BYTES)
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def multiply(self, call: Call, stream: int) -> None:
        """It takes columns for lines, and so is asked for the transpose: the right factor times the left."""
        (result, left, right), (summed, factors), p = call.matrices()
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(self._workspace.address), c_int64(WORKSPACE_BYTES))
        self._call(
            "cublasGemmStridedBatchedEx",
            *(self._handle, p.right_is_transposed, p.left_is_transposed, p.columns, p.rows, p.steps, byref(c_float(1))),
            *(c_void_p(right), _TYPES[factors], p.right_line, c_int64(p.right_matrix)),
            *(c_void_p(left), _TYPES[factors], p.left_line, c_int64(p.left_matrix), byref(c_float(0))),
            *(c_void_p(result), _TYPES[summed], p.result_line, c_int64(p.result_matrix)),
            *(p.batch, _COMPUTE_32F, _DEFAULT_ALGORITHM),
        )

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise ExecutionError(f"{function} failed with status {status}")
