"""What a model declares of each tensor: its type, its quantisation and, for a weight, its data."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import MAX_ELEMENTS
from tilewright.frontends.tflite.schema import entry, names_of, numbers, vector
from tilewright.frontends.tflite.sparsity import densify
from tilewright.relay_like.ops.quantized import QUANTIZED
from tilewright.relay_like.packed_matrix import unpack_fields

MAX_RANK = 16
COMPLEX = "complex64"  # The graph has no such dtype, so these are two tensors of float32.
# The `tflite` package predates quantisation by blocks: its number among the details, and the places of its fields.
_BLOCKWISE, _SCALES, _ZEROS, _BLOCK_SIZE, _BLOCK_SHAPE = 2, 4, 6, 8, 10


@dataclass(frozen=True, eq=False)
class Quantization:
    """The real number is `(q - zero) * scale`. Both are scalars, or have the tensor's rank and broadcast to it."""

    scale: Array
    zero: Array
    block: int = 0  # If it is set, so many consecutive elements of a row share each scale.

    def check_scales(self) -> None:
        """A channel that has been pruned has no range, and so the scale 0."""
        is_allowed = self.scale >= 0 if self.scale.ndim else self.scale > 0
        if (bad := self.scale[~(is_allowed & np.isfinite(self.scale))]).size:
            raise ModelError(f"it has the scale {bad[0]}; a scale must be positive and finite")


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dynamic_axes: tuple[int, ...]
    dtype: str
    quantization: Quantization | None
    is_state: bool
    data: Array | None = field(repr=False)

    @property
    def is_quantized(self) -> bool:
        """Wider integers have scales only as biases, which their operators do not read."""
        return self.quantization is not None and self.dtype in QUANTIZED


def read_tensor(graph: Any, index: int, name: str, model: Any, content: bytes) -> Tensor:
    """The handle of a resource variable is its number, as in LiteRT."""
    if (table := graph.Tensors(index)).Type() == tflite.TensorType.RESOURCE:
        return Tensor(name, (), (), "int32", None, False, None)
    shape, signature = numbers(table, "Shape"), numbers(table, "ShapeSignature")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelError(f"its shape {list(shape[: MAX_RANK + 1])} is impossible")
    if signature and len(signature) != len(shape):
        raise ModelError(f"its shape has {len(shape)} dimensions, and its shape signature {len(signature)}")
    stored = names_of(tflite.TensorType).get(table.Type(), f"number {table.Type()}").lower()
    raw = _buffer(table.Buffer(), model, content)
    dtype = "int8" if stored == "int4" and raw.size else stored
    if dtype not in dtypes.BITS and (dtype != COMPLEX or raw.size):
        raise UnsupportedError(f'the tensor "{name}" has the type {stored}')
    data = None
    if (sparsity := table.Sparsity()) is not None:
        data = densify(_elements(raw, stored, raw.size // dtypes.itemsize(dtype)), shape, sparsity)
    elif raw.size or (not math.prod(shape) and dtype != COMPLEX):
        data = _elements(raw, stored if raw.size else dtype, math.prod(shape)).reshape(shape)
    if data is not None:
        data.flags.writeable = False  # Otherwise each graph would copy it.
    dynamic_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)
    if dtype == "int8" and (found := table.Quantization()) and found.DetailsType() == _BLOCKWISE:
        quantization: Quantization | None = _blocks(found.Details(), name, shape, graph, model, content)
    else:
        quantization = _quantization(table, name, shape, dtype)
    return Tensor(name, shape, dynamic_axes, dtype, quantization, table.IsVariable(), data)


def _buffer(index: int, model: Any, content: bytes) -> Array:
    """A flatbuffer ends within 2 GB, so a larger model keeps its weights after it, at offsets into the file."""
    if index == 0:
        return np.empty(0, np.uint8)
    buffer = entry(model, "Buffers", index)
    if buffer.Offset() <= 1:
        return vector(buffer, "Data")
    if buffer.Offset() + buffer.Size() > len(content):
        raise ModelError("its data lies beyond the end of the file, which is truncated or damaged")
    return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())


def _elements(raw: Array, stored: str, count: int) -> Array:
    needed = (count + 1) // 2 if stored == "int4" else count * dtypes.itemsize(stored)
    if raw.size != needed:
        raise ModelError(f"its {count} elements of {stored} need {needed} bytes, and it has {raw.size}")
    if stored == "int4":
        return unpack_fields(raw.view(np.int8), 4)[:count]
    return raw != 0 if stored == "bool" else np.frombuffer(raw, dtypes.to_numpy(stored))


def _quantization(tensor: Any, name: str, shape: tuple[int, ...], dtype: str) -> Quantization | None:
    table = tensor.Quantization()
    if table is None or dtype == COMPLEX or not dtypes.is_integer(dtype):
        return None
    if table.DetailsType():
        raise UnsupportedError(f'the tensor "{name}" is quantised along several axes, or in a custom way')
    scales, zeros = vector(table, "Scale"), vector(table, "ZeroPoint")
    if not scales.size:
        return None
    if zeros.size not in (1, scales.size):
        raise ModelError(f"it has {scales.size} scales and {zeros.size} zero points")
    # Early converters gave a bias the axis of its weights.
    axis = 0 if len(shape) == 1 else table.QuantizedDimension()
    if scales.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scales.size):
        raise ModelError(f"it has {scales.size} scales for axis {axis} of the shape {list(shape)}")
    low, high = dtypes.integer_range(dtype)
    if (bad := zeros[(zeros < low) | (zeros > high)]).size:
        raise ModelError(f"its zero point {bad[0]} is no {dtype}")
    dims = [size if each == axis else 1 for each, size in enumerate(shape)] if scales.size > 1 else []
    zeros = np.broadcast_to(zeros, scales.shape).astype(dtype)
    found = Quantization(scales.reshape(dims), zeros.reshape(dims))
    if dtype in QUANTIZED:
        found.check_scales()
    return found


def _blocks(details: Any, name: str, shape: tuple[int, ...], graph: Any, model: Any, content: bytes) -> Quantization:
    """The scales and any zero points are tensors of their own."""
    if details is None:
        raise ModelError("its blocks are not described")
    scales, zeros, size = (details.GetSlot(slot, 0, Int32Flags) for slot in (_SCALES, _ZEROS, _BLOCK_SIZE))
    has_zeros = zeros > 0 and _buffer(entry(graph, "Tensors", zeros).Buffer(), model, content).any()
    if len(shape) != 2 or details.Offset(_BLOCK_SHAPE) or has_zeros:
        raise UnsupportedError(f'the blocks of "{name}" must be runs in the rows of a matrix, with no zero points')
    if size < 1 or shape[1] % size:
        raise ModelError(f"its rows of {shape[1]} are no whole blocks of {size}")
    table, dims = entry(graph, "Tensors", scales), (shape[0], shape[1] // size)
    if (stored := names_of(tflite.TensorType).get(table.Type(), "").lower()) not in ("float16", "bfloat16", "float32"):
        raise ModelError("the scales of its blocks are not floats")
    found = _elements(_buffer(table.Buffer(), model, content), stored, math.prod(dims)).astype(np.float32)
    if not np.isfinite(found).all():
        raise ModelError("the scales of its blocks are not finite")
    return Quantization(found.reshape(dims), np.zeros((), np.int8), size)
