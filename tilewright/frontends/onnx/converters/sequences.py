"""Sequences and optionals. Unless it is packed, which tensors one holds is known, and these operators add no nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.loops import Iteration, Loop
from tilewright.frontends.onnx.converters.control_flow import check_tensors, repeat_with_sequences
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.packed_sequences import PackedSequence, form_of, of_rows
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.onnx.values import AnySequence, Operand, OptionalValue, SequenceValue
from tilewright.frontends.symbolic.integers import assume, from_the_front, is_symbolic
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index

MAX_PARTS = 1 << 14  # Each is a node.


@converter("Identity")
def identity(b: FoldingBuilder, x: Operand) -> Any:
    return x


converter("SequenceEmpty")(lambda b, *, dtype=onnx.TensorProto.FLOAT: SequenceValue(to_dtype(dtype)))
converter("SequenceConstruct")(lambda b, *tensors: _sequence(tensors[0].dtype, tensors))


@converter("SequenceLength")
def sequence_length(b: FoldingBuilder, sequence: AnySequence) -> Any:
    return b.constant(_length(sequence), "int64")


@converter("SequenceAt")
def sequence_at(b: FoldingBuilder, sequence: AnySequence, position: Value) -> Any:
    if isinstance(sequence, SequenceValue):
        if not b.is_constant(position) and len({x.type for x in sequence.tensors}) == 1:
            return b.take(b.stack(sequence.tensors), b.reshape(_checked(position), shape=()))
        if not _is_open(b, sequence, position):
            return sequence.tensors[_position(b, position, sequence, spare=0)]
    return _packed(b, sequence).at(b, _checked(position))


@converter("SequenceInsert")
def sequence_insert(b: FoldingBuilder, sequence: AnySequence, x: Value, position: Value | None = None) -> Any:
    at = _length(sequence) if position is None else _position(b, position, sequence, spare=1)
    _sequence(sequence.dtype, [x])
    if isinstance(sequence, SequenceValue) and not _is_open(b, sequence, position):
        at = at if sequence.tensors else 0
        return SequenceValue(sequence.dtype, (*sequence.tensors[:at], x, *sequence.tensors[at:]))
    return _packed(b, sequence).inserted(b, x, at)


@converter("SequenceErase")
def sequence_erase(b: FoldingBuilder, sequence: AnySequence, position: Value | None = None) -> Any:
    at = _position(b, position or b.constant(-1), sequence, spare=0)
    if isinstance(sequence, SequenceValue) and not _is_open(b, sequence, position):
        return SequenceValue(sequence.dtype, replaced(sequence.tensors, at))
    return _packed(b, sequence).without(b, at)


@converter("SplitToSequence")
def split_to_sequence(b: FoldingBuilder, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Any:
    axis = to_axis(axis, x.type.rank)
    length = shape_of(x)[axis]
    sizes = (1,) if split is None else b.integers(split, "the split")
    is_even = split is None or not split.shape
    if is_even and not assume(sizes[0] >= 1):
        raise ModelError(f"the parts cannot have the size {sizes[0]}")
    if is_even and is_symbolic((length, sizes[0])):
        return _split_evenly(b, x, axis, sizes[0], drops_axis=split is None and not keepdims)
    if (count := -(-length // sizes[0]) if is_even else len(sizes)) > MAX_PARTS:
        raise UnsupportedError(f"it makes {count} parts; the limit is {MAX_PARTS}")
    if is_even:
        sizes = tuple(min(sizes[0], length - start) for start in range(0, length, sizes[0]))
    if not (assume(sum(sizes) == length) and all(assume(size >= 0) for size in sizes)):
        raise ModelError(f"{length} elements cannot be split as {list(sizes)}")
    parts = b.split(x, axis, sizes)
    if split is None and not keepdims:
        parts = [b.reshape(part, shape=replaced(x.shape, axis)) for part in parts]
    return SequenceValue(x.dtype, tuple(parts))


def _split_evenly(b: FoldingBuilder, x: Value, axis: int, size: int, *, drops_axis: bool) -> PackedSequence:
    """Into a number of parts that is not known yet. The last may be shorter."""
    shape, others = shape_of(x), replaced(range(x.type.rank), axis)
    if drops_axis:
        return of_rows(b, b.transposed(x, (axis, *others)))
    count = -(-shape[axis] // size)
    places = b.add(b.mul(b.positions(count, 1), size), b.positions(size))
    rows = b.gather(x, b.minimum(places, shape[axis] - 1), axis=axis)
    whole = of_rows(b, b.transposed(rows, (axis, *range(axis), *range(axis + 1, x.type.rank + 1))))
    if as_index(size) == 1:
        return whole
    left = b.sub(shape[axis], b.mul(b.positions(count, 1), size))
    sizes = b.where(b.equal(b.positions(x.type.rank), axis), b.minimum(whole.sizes, left), whole.sizes)
    return PackedSequence(whole.rows, sizes, tuple(n == axis for n in range(x.type.rank)))


@converter("ConcatFromSequence")
def concat_from_sequence(b: FoldingBuilder, sequence: AnySequence, *, axis: int, new_axis: Flag) -> Any:
    if isinstance(sequence, PackedSequence):
        return sequence.concatenated(b, to_axis(axis, len(sequence.ragged) + new_axis), new_axis=bool(new_axis))
    tensors: Sequence[Value] = sequence.tensors
    if not tensors:
        raise ModelError("the sequence is empty")
    axis = to_axis(axis, tensors[0].type.rank + new_axis)
    return b.stack(tensors, axis) if new_axis else b.concat(*tensors, axis=axis)


@converter("SequenceMap")
def sequence_map(
    b: FoldingBuilder,
    sequence: AnySequence,
    *others: Value | AnySequence,
    body: SourceGraph,
    captured: Mapping[str, Any],
) -> Any:
    if not isinstance(sequence, SequenceValue) or any(isinstance(x, PackedSequence) for x in others):
        return _map_in_a_loop(b, [sequence, *others], body, captured)
    length = len(sequence.tensors)
    columns = [x.tensors if isinstance(x, SequenceValue) else (x,) * length for x in (sequence, *others)]
    if any(len(column) != length for column in columns):
        raise ModelError(f"its sequences have the lengths {sorted({len(column) for column in columns})}")
    if not length:
        return [SequenceValue(dtype) for _, dtype in body.declared]
    rows = [body.build(b, row, captured) for row in zip(*columns)]
    check_tensors([each for row in rows for each in row])
    return [_sequence(column[0].dtype, column) for column in zip(*rows)]


def _map_in_a_loop(b: FoldingBuilder, operands: Sequence[Any], body: SourceGraph, captured: Mapping[str, Any]) -> Any:
    length = _length(operands[0])
    if not all(isinstance(x, Value) or assume(_length(x) == length) for x in operands):
        raise ModelError("its sequences differ in length")

    def step(number: Value, made: Sequence[Any]) -> Iteration:
        row = body.build(b, [x if isinstance(x, Value) else sequence_at(b, x, number) for x in operands], captured)
        check_tensors(row)
        return Iteration([sequence_insert(b, sequence, x) for sequence, x in zip(made, row)])

    empty = [SequenceValue(dtype) for _, dtype in body.declared]
    return repeat_with_sequences(b, Loop(step, b.constant(length, "int64"), None, empty))


@converter("Optional")
def optional(b: FoldingBuilder, x: Value | AnySequence | None = None, *, type: Any = None) -> Any:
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


def _element(x: Operand | None) -> Value | AnySequence | None:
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


def _position(b: FoldingBuilder, position: Value, sequence: AnySequence, *, spare: int) -> int:
    at, length = b.number(_checked(position), "the position"), _length(sequence)
    complaint = f"the position {at} is out of range for a sequence of {length}"
    if not (assume(at >= -length, complaint) and assume(at < length + spare, complaint)):
        raise ModelError(complaint)
    return cast(int, from_the_front(at, length))


def _length(sequence: AnySequence) -> int:
    return sequence.length if isinstance(sequence, PackedSequence) else len(sequence.tensors)


def _is_open(b: FoldingBuilder, sequence: SequenceValue, position: Value | None) -> bool:
    """Whether values decide which of its tensors is meant."""
    return bool(sequence.tensors and position and b.is_symbolic and not b.is_constant(position))


def _packed(b: FoldingBuilder, sequence: AnySequence) -> PackedSequence:
    return sequence if isinstance(sequence, PackedSequence) else sequence.packed(b, form_of(b, sequence))
