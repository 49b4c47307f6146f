"""ONNX's element types and tensors, as dtypes and read-only arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.storage import read_external_data
from tilewright.te.expr import MAX_EXTENT
from tilewright.te.tensor import MAX_RANK

_DTYPES: dict[int, str] = {
    TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.upper())): dtype
    for dtype in dtypes.BITS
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
    if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) > MAX_EXTENT:
        raise ModelError(f"its shape {list(shape)} is impossible")


def to_array(tensor: TensorProto, model_path: Path | None) -> Array:
    """The tensor's value. Nothing is allocated until the data is known to be as long as the shape says."""
    dtype, shape = to_dtype(tensor.data_type), tuple(tensor.dims)
    check_shape(shape)
    count = math.prod(shape)
    if tensor.data_location == TensorProto.EXTERNAL:
        array = _from_bytes(read_external_data(tensor, count * dtypes.itemsize(dtype), model_path), dtype, count)
    elif tensor.HasField("raw_data"):
        array = _from_bytes(tensor.raw_data, dtype, count)
    else:
        array = _from_numbers(tensor, dtype, count)
    array.flags.writeable = False
    return array.reshape(shape)


def _from_bytes(data: bytes, dtype: str, count: int) -> Array:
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
    if dtype in ("float16", "bfloat16"):
        return stored.astype(np.uint16).view(dtypes.to_numpy(dtype))  # The numbers are bit patterns.
    return stored.astype(dtype, copy=False)
