"""Constants, and operators that move elements by fixed rules. The dynamic forms take their sizes as operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import InputError, ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.images import channels_first
from tilewright.frontends.stablehlo.operands import (
    Operand,
    as_dims,
    compact,
    is_all_of,
    is_always,
    number_in,
    part,
    sizes,
    stretched,
    whole,
)
from tilewright.frontends.stablehlo.table import converter
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.relay_like.ops.stages import replaced

_COMPARISONS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}


def sizes_in(b: FoldingBuilder, x: Operand, what: str, count: int | None = None, least: int = 0) -> tuple[int, ...]:
    found = b.integers(whole(b, x), what)
    if count not in (None, len(found)) or not all(assume(size >= least) for size in found):
        raise ModelError(f"{what} cannot be {list(found)}")
    return found


@converter("constant")
def constant(b: FoldingBuilder, *, value: Array) -> Operand:
    is_one_number = value.size and not any(value.strides)
    return stretched(b.constant(value[(0,) * value.ndim] if is_one_number else value), value.shape)


@converter("iota")
def iota(b: FoldingBuilder, *, iota_dimension: int, shape: Sequence[int], dtype: str) -> Operand:
    return stretched(b.convert(b.positions(shape[iota_dimension], len(shape) - 1 - iota_dimension), dtype), shape)


@converter("dynamic_iota")
def dynamic_iota(b: FoldingBuilder, wanted: Value, *, iota_dimension: int, dtype: str) -> Operand:
    return iota(b, iota_dimension=iota_dimension, shape=sizes_in(b, wanted, "the shape"), dtype=dtype)


@converter("get_dimension_size", lazy=True)
def dimension_size(b: FoldingBuilder, x: Operand, *, dimension: int) -> Value:
    if not assume((size := sizes(x)[dimension]) < 1 << 31):
        raise ModelError(f"the size {size} does not fit an int32")
    return b.constant(size, "int32")


@converter("@shape_assertion")
def shape_assertion(b: FoldingBuilder, holds: Value, *details: Value, error_message: str) -> list[Value]:
    if not _holds(b, holds):
        for position, detail in enumerate(details):
            error_message = str(error_message).replace(f"{{{position}}}", str(b.number(detail, "a size")))
        raise InputError(error_message)
    return []


def _holds(b: FoldingBuilder, condition: Value) -> bool:
    """A comparison of dynamic sizes is taken to hold, and checked at each call."""
    node = b.producers.get(condition)
    if node and node.op in _COMPARISONS and dtypes.is_integer(node.inputs[0].dtype):
        return assume(_COMPARISONS[node.op](*[b.number(x, "a size") for x in node.inputs]))
    return assume(b.truth(condition, "the assertion"))


@converter("broadcast_in_dim", lazy=True)
def broadcast_in_dim(
    b: FoldingBuilder, x: Operand, *, broadcast_dimensions: Sequence[int], shape: Sequence[int]
) -> Operand:
    wanted = [1 if size == 1 else shape[axis] for size, axis in zip(x.shape, broadcast_dimensions)]
    check_same(x.shape, as_dims(wanted), f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    value = compact(x)
    axes = broadcast_dimensions[len(broadcast_dimensions) - value.type.rank :]
    placed = dict(zip(axes, shape_of(value)))
    # What is only given more axes gets them at once, so that every reader sees one value.
    keeps_size = is_all_of(value, shape) and not b.is_constant(value)
    first = 0 if keeps_size else min(axes, default=len(shape))
    lined_up = b.reshaped(b.reordered(value, axes), [placed.get(axis, 1) for axis in range(first, len(shape))])
    return stretched(lined_up, shape)


@converter("dynamic_broadcast_in_dim", lazy=True)
def dynamic_broadcast(
    b: FoldingBuilder, x: Operand, wanted: Operand, *, broadcast_dimensions: Sequence[int]
) -> Operand:
    return broadcast_in_dim(b, x, broadcast_dimensions=broadcast_dimensions, shape=sizes_in(b, wanted, "the shape"))


@converter("reshape", lazy=True)
def reshape(b: FoldingBuilder, x: Operand, *, shape: Sequence[int]) -> Operand:
    if not compact(x).shape and x.shape and is_always(math.prod(sizes(x)), math.prod(shape)):
        return stretched(compact(x), shape)
    return b.reshaped(whole(b, x), shape)


converter("transpose")(lambda b, x, *, permutation: b.transposed(x, permutation))
converter("broadcast", lazy=True)(lambda b, x, *, broadcast_sizes: stretched(compact(x), (*broadcast_sizes, *sizes(x))))
converter("dynamic_reshape", lazy=True)(lambda b, x, wanted: reshape(b, x, shape=sizes_in(b, wanted, "the shape")))


@converter("reverse")
def reverse(b: FoldingBuilder, x: Value, *, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        if (size := shape_of(x)[axis]) > 1:
            x = part(b, x, axis, size - 1, size, -1)
    return x


@converter("concatenate")
def concatenate(b: FoldingBuilder, *pieces: Value, dimension: int) -> Any:
    order = channels_first(b, pieces[0])
    return b.reordered(b.concat(*[b.transposed(x, order) for x in pieces], axis=order.index(dimension)), order)


@converter("slice")
def slice_(
    b: FoldingBuilder, x: Value, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int]
) -> Any:
    counts = [(stop - start + step - 1) // step for start, stop, step in zip(start_indices, limit_indices, strides)]
    return b.slice(x, starts=start_indices, sizes=counts, steps=strides)


@converter("real_dynamic_slice")
def real_dynamic_slice(b: FoldingBuilder, x: Value, starts: Value, limits: Value, steps: Value) -> Any:
    first, last = (sizes_in(b, each, "the bounds", x.type.rank) for each in (starts, limits))
    return slice_(
        b, x, start_indices=first, limit_indices=last, strides=sizes_in(b, steps, "the steps", x.type.rank, 1)
    )


@converter("pad")
def pad(
    b: FoldingBuilder,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[int],
    edge_padding_high: Sequence[int],
    interior_padding: Sequence[int],
) -> Any:
    order = channels_first(b, x)
    pads = [(edge_padding_low[axis], edge_padding_high[axis]) for axis in order]
    return b.reordered(padded(b, b.transposed(x, order), fill, pads, [interior_padding[axis] for axis in order]), order)


@converter("dynamic_pad")
def dynamic_pad(b: FoldingBuilder, x: Value, fill: Value, low: Value, high: Value, interior: Value) -> Any:
    pads = list(zip(b.integers(low, "the padding"), b.integers(high, "the padding")))
    return padded(b, x, fill, pads, sizes_in(b, interior, "the interior padding", x.type.rank))


def padded(b: FoldingBuilder, x: Value, fill: Value, pads: Sequence[Sequence[int]], gaps: Sequence[int]) -> Any:
    """`x` with `gaps` between its elements, and then (before, after) around each axis. A negative pad crops."""
    if (number := number_in(fill)) is None:
        ones = whole(b, stretched(b.constant(True), shape_of(x)))
        inside, zero = padded(b, ones, b.constant(False), pads, gaps), b.constant(0, x.dtype)
        return b.where(inside, padded(b, x, zero, pads, gaps), fill)
    for axis, ((before, after), gap) in enumerate(zip(pads, gaps)):
        if gap and (size := shape_of(x)[axis]) > 1:
            rows = b.reshape(x, shape=replaced(x.shape, axis, size, 1))
            rows = b.pad(rows, pads=replaced([(0, 0)] * rows.type.rank, axis + 1, (0, gap)), value=number)
            x = b.reshape(rows, shape=replaced(x.shape, axis, size * (1 + gap)))
            pads = replaced(pads, axis, (before, after - gap))
    added = [(max(before, 0), max(after, 0)) for before, after in pads]
    counts = [size + before + after for size, (before, after) in zip(shape_of(x), pads)]
    x = b.pad(x, pads=added, value=number) if any(map(any, added)) else x
    return x if x.shape == as_dims(counts) else b.slice(x, starts=[max(-before, 0) for before, _ in pads], sizes=counts)


@converter("optimization_barrier", "sdy.sharding_constraint", "@Sharding", "@xla.sdy.FuncResultSharding", lazy=True)
def unchanged(b: FoldingBuilder, *operands: Operand) -> Sequence[Operand]:
    return operands
