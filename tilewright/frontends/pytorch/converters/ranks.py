"""Where values stand among others, and how often they occur."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import (
    Operand,
    as_dtype,
    aten,
    axis_of,
    common_dtype,
    with_an_axis,
)
from tilewright.frontends.pytorch.converters.reductions import sort
from tilewright.frontends.pytorch.converters.scattering import scatter
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import selection
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced


@converter(*aten("searchsorted.Tensor|Scalar"))
def search_sorted(
    b: FoldingBuilder,
    table: Value,
    x: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    *,
    result_dtype: str,
) -> Any:
    """A binary search along the table's last axis, unrolled. A NaN lies beyond the end."""
    dtype, length = common_dtype(table, x), shape_of(table)[-1]
    table, x = b.convert(table, dtype), as_dtype(b, x, dtype)
    is_before = b.less if right or side == "right" else b.less_equal
    low, high = (b.expanded(b.constant(n, "int64"), x.shape) for n in (0, length))
    for _ in range(length.bit_length() if isinstance(length, int) else 31):
        middle = b.shift_right(b.add(low, high), 1)
        at = b.minimum(middle, length - 1)
        found = b.gather(table, at) if table.type.rank == 1 else b.gather_elements(table, at, axis=table.type.rank - 1)
        stays = b.logical_or(is_before(x, found), b.equal(low, high))
        low, high = b.where(stays, low, b.add(middle, 1)), b.where(stays, middle, high)
    return b.convert(low, result_dtype)


@converter(*aten("bucketize.Tensor|Scalar"))
def bucketize(b: FoldingBuilder, x: Operand, edges: Value, out_int32: bool, right: bool, *, result_dtype: str) -> Any:
    return search_sorted(b, edges, x, out_int32, right, result_dtype=result_dtype)


@converter(*aten("repeat_interleave.Tensor"))
def repeated_positions(b: FoldingBuilder, counts: Value, total: int | None, *, result_dtype: str) -> Any:
    """Each position, as often as `counts` says."""
    counts = b.convert(counts, "int64")
    found = b.reduce_sum(counts)
    total = most(b.number(found, "the number of repeats"), 0) if total is None else total
    ends = b.cumulative(counts, axis=0)
    require(b, b.less_equal(0, counts), "a number of repeats is negative")
    require(b, b.equal(found, total), "the numbers of repeats do not add up to output_size")
    return search_sorted(b, ends, b.positions(total), False, True, result_dtype=result_dtype)


@converter(*aten("median.dim"))
def median(b: FoldingBuilder, x: Value, dim: int, keepdim: bool) -> Any:
    """The lower of two middle elements; or the first NaN, which sorts after all numbers."""
    rows, axis = with_an_axis(b, x), axis_of(x, dim)
    length = shape_of(rows)[axis]
    numbers = b.reduce_sum(b.convert(b.equal(rows, rows), "int64"), axes=(axis,), keepdims=True)
    return _in_sorted_order(b, x, b.where(b.less(numbers, length), numbers, (length - 1) // 2), dim, keepdim)


def _in_sorted_order(b: FoldingBuilder, x: Value, place: Value, dim: int, keepdim: bool) -> list[Value]:
    """The elements that sorting would put at `place`, and their positions."""
    rows, axis = with_an_axis(b, x), axis_of(x, dim)
    if not shape_of(rows)[axis]:
        raise ModelError(f"axis {axis} of {x.type} is empty")
    places = b.expanded(place, replaced(rows.shape, axis, 1))
    shape = places.shape if keepdim and x.shape else replaced(rows.shape, axis)
    columns = sort(b, rows, dim=axis, descending=False)
    return [b.reshaped(b.gather_elements(each, places, axis=axis), shape) for each in columns]


@converter(*aten("_unique2"))
def unique(b: FoldingBuilder, x: Value, is_sorted: bool, with_inverse: bool, with_counts: bool) -> Any:
    if dtypes.is_float(x.dtype):  # PyTorch keeps each NaN, and we would keep one.
        require(b, b.logical_not(b.is_nan(x)), "unique is not supported on NaN")
    found, nothing = selection.unique(b, x, axis=None, ascending=True), b.positions(0)
    inverse = b.reshaped(found.inverse, x.shape) if with_inverse else nothing
    return found.values, inverse, found.counts if with_counts else nothing


def _along_an_axis(given: Mapping[str, Any]) -> str | None:
    return None if given["dim"] is None else "it is supported on all elements, and not along an axis"


@converter(*aten("unique_consecutive"), unless=_along_an_axis)
def runs(b: FoldingBuilder, x: Value, with_inverse: bool, with_counts: bool, dim: None) -> Any:
    flat, at = b.reshaped(x, (count := size_of(x),)), b.positions(count)
    is_first = b.logical_or(b.equal(at, 0), b.logical_not(b.equal(flat, b.gather(flat, b.relu(b.sub(at, 1))))))
    starts, nothing = selection.flat_nonzero(b, is_first), b.positions(0)
    inverse = b.reshaped(b.sub(b.cumulative(b.convert(is_first, "int64"), axis=0), 1), x.shape)
    ends = b.slice_along(b.concat(starts, b.constant([count], "int64"), axis=0), 0, 1, size_of(starts))
    return b.gather(flat, starts), inverse if with_inverse else nothing, b.sub(ends, starts) if with_counts else nothing


@converter(*aten("bincount"))
def count_integers(b: FoldingBuilder, x: Value, weights: Value | None, least: int, *, result_dtype: str) -> Any:
    x = b.convert(x, "int64")
    bins = b.number(b.maximum(b.add(b.reduce_max(x), 1), max(least, 1)), "the number of bins") if size_of(x) else least
    return _tally(b, x, bins, as_dtype(b, weights or 1, result_dtype))


def _has_no_range(given: Mapping[str, Any]) -> str | None:
    return "it needs min and max" if given["min"] == given["max"] else None


@converter(*aten("histc"), in_float32=True, unless=_has_no_range)
def histogram(b: FoldingBuilder, x: Value, bins: int, low: float, high: float) -> Any:
    """The last bin includes its upper edge. Whatever lies outside goes to one more, which is dropped."""
    if not low < high or not dtypes.is_float(x.dtype):
        raise ModelError(f"{x.type} cannot be counted in bins from {low} to {high}")
    x, start, stop = b.reshaped(x, (size_of(x),)), as_dtype(b, low, x.dtype), as_dtype(b, high, x.dtype)
    places = b.minimum(b.convert(b.div(b.mul(b.sub(x, start), bins), b.sub(stop, start)), "int64"), bins - 1)
    places = b.where(b.logical_and(b.less_equal(start, x), b.less_equal(x, stop)), places, bins)
    counts = _tally(b, places, bins + 1, b.constant(1, "int64"))
    return b.convert(b.slice_along(counts, 0, 0, bins), x.dtype)


def _tally(b: FoldingBuilder, places: Value, bins: int, weights: Value) -> Any:
    return scatter(b, b.expanded(b.constant(0, weights.dtype), (bins,)), 0, places, weights, "add")


converter(*aten("kthvalue"))(lambda b, x, k, *where: _in_sorted_order(b, x, b.constant(k - 1, "int64"), *where))
converter(*aten("median"))(lambda b, x: median(b, b.reshaped(x, (size_of(x),)), 0, False)[0])
