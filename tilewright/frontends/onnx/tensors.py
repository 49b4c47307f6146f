"""ONNX's element types and tensors, as dtypes and read-only arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from tilewright import dtypes
from tilewright.dtypes import HALVES, Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import MAX_ELEMENTS
from tilewright.frontends.onnx.storage import ExternalData
from tilewright.frontends.onnx.values import NarrowValue
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.packed_matrix import unpack_fields
from tilewright.te.tensor import MAX_RANK

MAX_DENSE_BYTES = 1 << 31  # Of a sparse tensor, once it is filled in.

_DTYPES: dict[int, str] = {
    TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.upper())): dtype
    for dtype in dtypes.BITS
}
# The bits of an element, and the dtype that it is widened to. Older releases of onnx have no 2-bit types.
_NARROW = {
    number: (int(name[-1]), f"{name[:-1].lower()}8")
    for name, number in TensorProto.DataType.items()
    if name in ("INT4", "UINT4", "INT2", "UINT2")
}


def to_dtype(element_type: int) -> str:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type == TensorProto.UNDEFINED or element_type not in TensorProto.DataType.values():
        raise ModelError(f"{element_type} is not an element type")
    name = TensorProto.DataType.Name(element_type).lower()
    raise UnsupportedError(f"the element type {name} is not one of {', '.join(dtypes.BITS)}")


def check_shape(shape: Sequence[int | str]) -> None:
    sizes = [size for size in shape if isinstance(size, int)]
    if len(shape) > MAX_RANK:
        raise ModelError(f"it has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ModelError(f"its shape {list(shape)} is impossible")


def to_weight(name: str, tensor: TensorProto | SparseTensorProto, files: ExternalData) -> Value:
    """An initialiser."""
    if isinstance(tensor, SparseTensorProto):
        kind, array = Value, to_dense(tensor, files)
    elif tensor.data_type in _NARROW:
        kind, array = NarrowValue, _widened(tensor, files)
    else:
        kind, array = Value, to_array(tensor, files)
    return kind(name, TensorType(array.shape, array.dtype.name), array)


def external_bytes(tensor: TensorProto, files: ExternalData) -> bytes | memoryview:
    """The data of a tensor that keeps it in another file."""
    return files.read(tensor, _byte_count(tensor))


def to_array(tensor: TensorProto, files: ExternalData) -> Array:
    """The tensor's value. Nothing is allocated until the data is known to be as long as the shape says."""
    dtype, shape = to_dtype(tensor.data_type), tuple(tensor.dims)
    check_shape(shape)
    count = math.prod(shape)
    if tensor.data_location == TensorProto.EXTERNAL:
        array = _from_bytes(external_bytes(tensor, files), dtype, count)
    elif tensor.HasField("raw_data"):
        array = _from_bytes(tensor.raw_data, dtype, count)
    else:
        array = _from_numbers(tensor, dtype, count)
    array.flags.writeable = False
    return array.reshape(shape)


def to_dense(sparse: SparseTensorProto, files: ExternalData) -> Array:
    """A sparse tensor with its zeros filled in. Its indices are either flat, or one row for each value."""
    shape, values = tuple(sparse.dims), to_array(sparse.values, files)
    check_shape(shape)
    count = math.prod(shape)
    if count * values.itemsize > MAX_DENSE_BYTES:
        raise UnsupportedError(f"it is sparse, and would fill {count * values.itemsize} bytes; the limit is 2 GiB")
    array = np.zeros(shape, values.dtype)
    if values.size:
        indices = to_array(sparse.indices, files)
        if indices.dtype.kind != "i" or indices.shape not in ((values.size,), (values.size, len(shape))):
            raise ModelError(f"its {values.size} values cannot have indices of {indices.dtype}{list(indices.shape)}")
        if np.any(indices < 0) or np.any(indices >= (count if indices.ndim == 1 else shape)):
            raise ModelError(f"one of its indices lies outside the shape {list(shape)}")
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
        array.flat[indices if indices.ndim == 1 else indices @ strides] = values.reshape(-1)
    array.flags.writeable = False
    return array


def _byte_count(tensor: TensorProto) -> int:
    check_shape(tensor.dims)
    bits = _NARROW[tensor.data_type][0] if tensor.data_type in _NARROW else dtypes.BITS[to_dtype(tensor.data_type)]
    return -(-math.prod(tensor.dims) * bits // 8)


def _widened(tensor: TensorProto, files: ExternalData) -> Array:
    (bits, dtype), size = _NARROW[tensor.data_type], _byte_count(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        data = external_bytes(tensor, files)
    else:  # Each of the numbers is a whole byte.
        data = tensor.raw_data or np.array(tensor.int32_data, np.int32).astype(np.uint8).tobytes()
    array = unpack_fields(_from_bytes(data, dtype, size), bits)[: math.prod(tensor.dims)]
    array.flags.writeable = False
    return array.reshape(tuple(tensor.dims))


def _from_bytes(data: bytes | memoryview, dtype: str, count: int) -> Array:
    if len(data) != count * dtypes.itemsize(dtype):
        raise ModelError(f"it has {len(data)} bytes of data, and its shape needs {count * dtypes.itemsize(dtype)}")
    if dtype == "bool":
        return np.frombuffer(data, np.uint8).astype(bool)  # Compiled code relies on true being exactly 1.
    return np.frombuffer(data, dtypes.to_numpy(dtype))


def _from_numbers(tensor: TensorProto, dtype: str, count: int) -> Array:
    numbers = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    if len(numbers) != count:
        raise ModelError(f"it has {len(numbers)} values, and its shape needs {count}")
    stored = np.fromiter(numbers, to_dtype(helper.tensor_dtype_to_storage_tensor_dtype(tensor.data_type)), count)
    if dtype in HALVES:
        return stored.astype(np.uint16).view(dtypes.to_numpy(dtype))  # The numbers are bit patterns.
    return stored.astype(dtype, copy=False)
