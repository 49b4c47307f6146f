"""Operators that choose elements by position."""

from __future__ import annotations

import math
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.indexing import gather_in_batches, one_hot
from tilewright.frontends.recipes.selection import never_negative, nonzero
from tilewright.frontends.recipes.slicing import clamped, clamped_run, or_the_rest, pieces
from tilewright.frontends.symbolic.integers import assume, from_the_front, is_symbolic
from tilewright.frontends.tflite.operands import Grid, Operand, dequantized, in_blocks
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis, to_integers, to_tuple
from tilewright.relay_like.ops.stages import replaced


@converter("SLICE", quantized="stored")
def slice_(b: FoldingBuilder, x: Value, begin: Value, size: Value) -> Any:
    starts = to_tuple("the starts", b.integers(begin, "the starts"), x.type.rank)
    sizes = to_tuple("the sizes", b.integers(size, "the sizes"), x.type.rank)
    for name, numbers, least in (("the starts", starts, 0), ("the sizes", sizes, -1)):
        to_integers(name, tuple(n for n in numbers if not is_symbolic(n)), least=least)
    counts = [or_the_rest(count, whole - start) for whole, start, count in zip(shape_of(x), starts, sizes)]
    for whole, start, count in zip(shape_of(x), starts, counts):
        if is_symbolic((whole, start, count)) and not all(
            map(assume, (start >= 0, count >= 0, start + count <= whole))
        ):
            raise ModelError(f"{x.type} does not hold {list(counts)} elements from {list(starts)} on")
    return b.slice(x, starts=starts, sizes=counts)


@converter("STRIDED_SLICE", quantized="stored")
def strided_slice(
    b: FoldingBuilder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Any:
    """Python's subscripts, with a bit in each mask for each. With `offset`, the ends count from the starts."""
    starts, stops, steps = (b.integers(each, "the subscripts") for each in (begin, end, strides))
    if not len(starts) == len(stops) == len(steps) or 0 in steps:
        raise ModelError(f"{list(starts)}, {list(stops)} and {list(steps)} are no starts, ends and steps of a slice")
    ellipses = [n for n in range(len(starts)) if ellipsis_mask >> n & 1]
    spare = x.type.rank - sum(not (ellipsis_mask | new_axis_mask) >> n & 1 for n in range(len(starts)))
    if spare < 0 or len(ellipses) > 1:
        raise ModelError(f"it has more subscripts than {x.type} has axes, or several ellipses")
    sizes, shape = iter(shape_of(x)), []
    runs: list[tuple[int, int, int]] = []

    def keep(count: int) -> None:
        for _ in range(count):
            shape.append(next(sizes))
            runs.append((0, shape[-1], 1))

    for n, (start, stop, step) in enumerate(zip(starts, stops, steps)):
        if n in ellipses:
            keep(spare)
        elif new_axis_mask >> n & 1:
            shape.append(1)
        elif shrink_axis_mask >> n & 1:
            size, at = next(sizes), 0 if begin_mask >> n & 1 else start
            if not (assume(at >= -size) and assume(at < size)):
                raise ModelError(f"the index {at} is out of range for an axis of {size} elements")
            runs.append((from_the_front(at, size), 1, 1))
        else:
            size = next(sizes)
            ends = (0, size) if step > 0 else (size, -size - 1)
            first = ends[0] if begin_mask >> n & 1 else start
            stop += clamped(size, first, step) if offset else 0
            runs.append(clamped_run(size, first, ends[1] if end_mask >> n & 1 else stop, step, like_python=True))
            shape.append(runs[-1][1])
    keep(0 if ellipses else spare)
    x = b.slice(x, starts=[r[0] for r in runs], sizes=[r[1] for r in runs], steps=[r[2] for r in runs])
    return b.reshape(x, shape=shape)


@converter("SPLIT", quantized="stored")
def split(b: FoldingBuilder, axis: Value, x: Value, *, output_count: int) -> Any:
    along = read_axis(b, axis, x.type.rank)
    return pieces(b, x, along, [shape_of(x)[along] // output_count] * output_count)


@converter("SPLIT_V", quantized="stored")
def split_v(b: FoldingBuilder, x: Value, sizes: Value, axis: Value, *, output_count: int) -> Any:
    return pieces(
        b, x, read_axis(b, axis, x.type.rank), to_tuple("sizes", b.integers(sizes, "the sizes"), output_count)
    )


@converter("UNPACK", quantized="stored")
def unpack(b: FoldingBuilder, x: Value, *, output_count: int, axis: int = 0) -> Any:
    axis = to_axis(axis, x.type.rank)
    return [b.reshape(piece, shape=replaced(x.shape, axis)) for piece in pieces(b, x, axis, [1] * output_count)]


def _checked(b: FoldingBuilder, indices: Value, size: int) -> Any:
    """TFLite's indices never count from the back."""
    if not dtypes.is_integer(indices.dtype):
        raise ModelError(f"the indices are {indices.type}, and must be integers")
    if indices.data is None:
        return never_negative(b, b.convert(indices, "int64"), size)
    if (bad := indices.data[(indices.data < 0) | (indices.data >= int(size))]).size:
        raise ModelError(f"the index {bad[0]} is out of range for an axis of {size} elements")
    return indices


@converter("GATHER", quantized="stored")
def gather(b: FoldingBuilder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Any:
    axis, sizes = to_axis(axis, x.type.rank), shape_of(x)
    indices, shared = _checked(b, indices, sizes[axis]), batch_dims + indices.type.rank * (batch_dims < 0)
    if not 0 <= shared <= min(axis, indices.type.rank) or sizes[:shared] != indices.shape[:shared]:
        raise ModelError(f"{x.type} and {indices.type} do not share {batch_dims} batch dimensions before axis {axis}")
    return gather_in_batches(b, x, indices, axis, shared)


@converter("GATHER_ND", quantized="stored")
def gather_nd(b: FoldingBuilder, x: Value, indices: Value) -> Any:
    """A gather from `x` with its indexed axes flattened into one."""
    sizes, depth = shape_of(x), shape_of(indices)[-1] if indices.type.rank else 0
    if not 0 < depth <= len(sizes):
        raise ModelError(f"{x.type} cannot be indexed by {indices.type}")
    row = b.constant(0, "int64")
    for component, size in enumerate(sizes[:depth]):
        index = _checked(b, b.take(indices, b.constant(component), indices.type.rank - 1), size)
        # Looking the index up checks it. In the flat index, one out of range would reach another row.
        row = b.add(b.mul(row, size), b.gather(b.positions(size), index))
    return b.gather(b.reshape(x, shape=(math.prod(sizes[:depth]), *sizes[depth:])), row)


converter("WHERE")(lambda b, condition: b.transpose(nonzero(b, condition), perm=(1, 0)))
converter("EMBEDDING_LOOKUP")(lambda b, indices, table: gather(b, table, indices))
converter("ONE_HOT")(one_hot)


@quantized_converter("EMBEDDING_LOOKUP", hybrid=True)
def quantized_embedding_lookup(b: FoldingBuilder, indices: Operand, table: Operand, *, output: Grid | None) -> Any:
    if output is None and (matrix := in_blocks(table)):
        return matrix.look_up(b, _checked(b, indices.value, table.tensor.shape[0]))
    return gather(b, table.value if output else dequantized(b, table), indices.value)
