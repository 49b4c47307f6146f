"""Tensors that stay on the GPU, passed in and out through DLPack with no copy."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import InputError
from tilewright.runtime.cuda.kernels import ALIGNMENT, ORDINAL
from tilewright.runtime.device import Device, DeviceArray, Memory
from tilewright.runtime.tensors import is_tensor

CUDA, CUDA_MANAGED = 2, 13  # Of `DLDeviceType`.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}  # `DLDataTypeCode`.
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """`DLTensor`, which is also how the older `DLManagedTensor` starts."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuArray(DeviceArray):
    """Any library's `from_dlpack` takes it."""

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, ORDINAL

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The call that wrote this array waited for the GPU, so the consumer's `stream` has nothing to wait for."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array is shared only where it lies, with no copy; numpy() copies it to the host")
        # NumPy makes the capsule, since its deleter is native code that any thread may call at any time. NumPy never
        # reads the memory. It only has to be corrected on where that lies and what it holds.
        interface = {"version": 3, "shape": self.shape, "typestr": f"u{self.dtype.itemsize}"}
        holder = SimpleNamespace(__array_interface__={**interface, "data": (self.address, False)}, array=self)
        options = {} if max_version is None or np.__version__.startswith("2.0.") else {"max_version": max_version}
        capsule = np.asarray(holder).__dlpack__(**options)
        self._device.lend(self.address)
        tensor, _ = _open(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _CODES[self.dtype.name.rstrip("0123456789")]
        return capsule


def is_on_gpu(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)


def borrow(value: Any, name: str, dtype: str, device: Device, stream: int, *, written: bool) -> GpuArray:
    """The memory of another library's tensor. Work that is queued on the stream from now on follows what wrote it."""
    if (ordinal := value.__dlpack_device__()[1]) != ORDINAL:
        raise InputError(
            f"{name} is on GPU {ordinal}, but Tilewright runs on GPU {ORDINAL}, which CUDA_VISIBLE_DEVICES chooses"
        )
    try:
        if is_tensor(value):
            value = value.detach()
            if not written:  # PyTorch copies it on the GPU if a kernel could not read it as it lies.
                value = value.resolve_neg().contiguous()
                value = value.clone() if value.data_ptr() % ALIGNMENT else value
        capsule = _export(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array on the GPU: {error}") from None
    tensor, flags = _open(capsule)
    if (found := _dtype_name(tensor)) != dtype:
        raise InputError(f"{name} has dtype {found}, but must be {dtype}")
    # The capsule is never marked as used, so dropping it gives the tensor back.
    shape = tuple(tensor.shape[: tensor.ndim])
    array = GpuArray(tensor.data + tensor.byte_offset, shape, dtypes.to_numpy(dtype), device, capsule)
    if array.nbytes and not (_is_contiguous(tensor) and array.address % ALIGNMENT == 0):
        raise InputError(f"{name} must be contiguous on the GPU, and start at a multiple of {ALIGNMENT} bytes; copy it")
    if written and flags & (_READ_ONLY | _COPIED):
        raise InputError(f"{name} is an output, but its array is read-only")
    return array


def new_output(shape: Sequence[int], dtype: np.dtype[Any], device: Device, inputs: Sequence[Any]) -> Any:
    """A tensor of PyTorch's if an input on the GPU is one, since its allocator is far quicker than the driver's."""
    for value in inputs:
        if is_tensor(value) and is_on_gpu(value):
            return value.new_empty(tuple(shape), dtype=getattr(sys.modules["torch"], dtype.name))
    memory = Memory(device, math.prod(shape) * dtype.itemsize)
    return GpuArray(memory.address, tuple(shape), dtype, device, memory)


def is_capturing() -> bool:
    """Whether PyTorch is capturing a graph on this thread's stream. Freeing anything then would ruin it."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


def _export(value: Any, stream: int) -> Any:
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # A producer from before DLPack 1.0.
        return value.__dlpack__(stream=stream)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if (
        name == b"dltensor_versioned"
        and (managed := _Versioned.from_address(_capsule_pointer(capsule, name))).major == 1
    ):
        return managed.tensor, managed.flags
    raise InputError("a tensor came in a DLPack capsule that is used already, or of a version after 1")


def _dtype_name(tensor: _Tensor) -> str:
    kind = next((kind for kind, code in _CODES.items() if code == tensor.code), f"DLPack type {tensor.code} of ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"


def _is_contiguous(tensor: _Tensor) -> bool:
    shape = tensor.shape[: tensor.ndim]
    return not tensor.strides or all(
        size == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
