"""Sequences and optionals. Which tensors one holds is known at import, so these operators mostly add no nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.control_flow import check_tensors
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.onnx.values import Operand, OptionalValue, SequenceValue
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced

MAX_PARTS = 1 << 14  # Each is a node.


@converter("Identity")
def identity(b: FoldingBuilder, x: Operand) -> Any:
    return x


converter("SequenceEmpty")(lambda b, *, dtype=onnx.TensorProto.FLOAT: SequenceValue(to_dtype(dtype)))
converter("SequenceConstruct")(lambda b, *tensors: _sequence(tensors[0].dtype, tensors))


@converter("SequenceLength")
def sequence_length(b: FoldingBuilder, sequence: SequenceValue) -> Any:
    return b.constant(len(sequence.tensors), "int64")


@converter("SequenceAt")
def sequence_at(b: FoldingBuilder, sequence: SequenceValue, position: Value) -> Any:
    tensors = sequence.tensors
    if not b.is_constant(position) and len({x.type for x in tensors}) == 1:
        # The result's shape is the same at any position, so the model need not be partitioned.
        return b.take(b.stack(tensors), b.reshape(_checked(position), shape=()))
    return tensors[_position(b, position, len(tensors), len(tensors) - 1)]


@converter("SequenceInsert")
def sequence_insert(b: FoldingBuilder, sequence: SequenceValue, x: Value, position: Value | None = None) -> Any:
    tensors = sequence.tensors
    at = len(tensors) if position is None else _position(b, position, len(tensors), len(tensors))
    _sequence(sequence.dtype, [x])
    return SequenceValue(sequence.dtype, (*tensors[:at], x, *tensors[at:]))


@converter("SequenceErase")
def sequence_erase(b: FoldingBuilder, sequence: SequenceValue, position: Value | None = None) -> Any:
    tensors = sequence.tensors
    at = _position(b, position or b.constant(-1), len(tensors), len(tensors) - 1)
    return SequenceValue(sequence.dtype, replaced(tensors, at))


@converter("SplitToSequence")
def split_to_sequence(b: FoldingBuilder, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Any:
    axis = to_axis(axis, x.type.rank)
    length = shape_of(x)[axis]
    sizes = (1,) if split is None else b.integers(split, "the split")
    is_even = split is None or not split.shape
    if is_even and sizes[0] < 1:
        raise ModelError(f"the parts cannot have the size {sizes[0]}")
    if (count := -(-length // sizes[0]) if is_even else len(sizes)) > MAX_PARTS:
        raise UnsupportedError(f"it makes {count} parts; the limit is {MAX_PARTS}")
    if is_even:
        sizes = tuple(min(sizes[0], length - start) for start in range(0, length, sizes[0]))
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ModelError(f"{length} elements cannot be split as {list(sizes)}")
    parts = b.split(x, axis, sizes)
    if split is None and not keepdims:
        parts = [b.reshape(part, shape=replaced(x.shape, axis)) for part in parts]
    return SequenceValue(x.dtype, tuple(parts))


@converter("ConcatFromSequence")
def concat_from_sequence(b: FoldingBuilder, sequence: SequenceValue, *, axis: int, new_axis: Flag) -> Any:
    tensors: Sequence[Value] = sequence.tensors
    if not tensors:
        raise ModelError("the sequence is empty")
    axis = to_axis(axis, tensors[0].type.rank + new_axis)
    return b.stack(tensors, axis) if new_axis else b.concat(*tensors, axis=axis)


@converter("SequenceMap")
def sequence_map(
    b: FoldingBuilder,
    sequence: SequenceValue,
    *others: Value | SequenceValue,
    body: SourceGraph,
    captured: Mapping[str, Any],
) -> Any:
    length = len(sequence.tensors)
    columns = [x.tensors if isinstance(x, SequenceValue) else (x,) * length for x in (sequence, *others)]
    if any(len(column) != length for column in columns):
        raise ModelError(f"its sequences have the lengths {sorted({len(column) for column in columns})}")
    if not length:
        return [SequenceValue(dtype) for _, dtype in body.declared]
    rows = [body.build(b, row, captured) for row in zip(*columns)]
    check_tensors([each for row in rows for each in row])
    return [_sequence(column[0].dtype, column) for column in zip(*rows)]


@converter("Optional")
def optional(b: FoldingBuilder, x: Value | SequenceValue | None = None, *, type: Any = None) -> Any:
    """Nothing can be computed from an empty optional, so its `type` makes no difference."""
    if x is None and type is None:
        raise ModelError("it has neither an input nor a type")
    return OptionalValue(x)


@converter("OptionalHasElement")
def optional_has_element(b: FoldingBuilder, x: Operand | None = None) -> Any:
    return b.constant(_element(x) is not None)


@converter("OptionalGetElement")
def optional_get_element(b: FoldingBuilder, x: Operand) -> Any:
    if (element := _element(x)) is None:
        raise ModelError("the optional is empty")
    return element


def _element(x: Operand | None) -> Value | SequenceValue | None:
    return x.element if isinstance(x, OptionalValue) else x


def _sequence(dtype: str, tensors: Sequence[Value]) -> SequenceValue:
    for x in tensors:
        if x.dtype != dtype:
            raise ModelError(f"a sequence of {dtype} cannot hold a tensor of {x.dtype}")
    return SequenceValue(dtype, tuple(tensors))


def _checked(position: Value) -> Value:
    if size_of(position) != 1 or not dtypes.is_integer(position.dtype):
        raise ModelError(f"the position must be one integer, not {position.type}")
    return position


def _position(b: FoldingBuilder, position: Value, length: int, highest: int) -> int:
    at: int = b.number(_checked(position), "the position")
    if not -length <= at <= highest:
        raise ModelError(f"the position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at
