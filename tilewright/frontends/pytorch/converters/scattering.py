"""Writing the elements that other tensors name. Where several write to one place without reducing, the last wins."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import HALVES
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.arithmetic import floor_divide
from tilewright.frontends.pytorch.converters.indexing import Subscript, embedding, from_the_front
from tilewright.frontends.pytorch.converters.operands import Operand, as_dtype, aten, axis_of, with_an_axis
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.stopping import require, unsigned
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced

_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}
_ON_BOOLS = {"add": "max", "mul": "min"}


def _scatter(b: FoldingBuilder, op: str, x: Value, indices: Value, updates: Value, reduction: str, **attrs: Any) -> Any:
    if x.dtype != "bool":
        return b.call(op, x, indices, updates, reduction=reduction, **attrs)
    x, updates, reduction = b.convert(x, "uint8"), b.convert(updates, "uint8"), _ON_BOOLS.get(reduction, reduction)
    return b.convert(b.call(op, x, indices, updates, reduction=reduction, **attrs), "bool")


@converter(*aten("scatter.src|value|reduce|value_reduce"))
def scatter(b: FoldingBuilder, x: Value, dim: int, indices: Value, source: Operand, reduce: str | None = None) -> Any:
    if reduce not in _REDUCTIONS:
        raise ModelError(f"there is no reduction {reduce!r}")
    if not size_of(indices):
        return x
    rows, indices, axis = with_an_axis(b, x), with_an_axis(b, indices), axis_of(x, dim)
    updates = as_dtype(b, source, x.dtype)
    if updates.shape and updates.shape != indices.shape:
        updates = b.slice(updates, starts=(0,) * updates.type.rank, sizes=indices.shape)
    indices, updates = from_the_front(b, indices, rows.shape[axis]), b.expanded(updates, indices.shape)
    return b.reshaped(_scatter(b, "scatter_elements", rows, indices, updates, _REDUCTIONS[reduce], axis=axis), x.shape)


converter(*aten("scatter_add"))(lambda b, x, dim, indices, source: scatter(b, x, dim, indices, source, "add"))


@converter(*aten("scatter_reduce.two"), in_float32=True)
def scatter_reduce(
    b: FoldingBuilder, x: Value, dim: int, indices: Value, source: Operand, reduce: str, include_self: bool
) -> Any:
    if reduce == "mean":
        total = scatter_reduce(b, x, dim, indices, source, "sum", include_self)
        count = scatter_reduce(b, b.expanded(b.constant(1, x.dtype), x.shape), dim, indices, 1, "sum", include_self)
        return b.div(total, count) if dtypes.is_float(x.dtype) else floor_divide(b, total, count)
    if not include_self:
        lowest, highest = (-math.inf, math.inf) if dtypes.is_float(x.dtype) else dtypes.integer_range(x.dtype)
        x = scatter(b, x, dim, indices, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    return scatter(b, x, dim, indices, source, reduce)


@converter(*aten("index_put", "_unsafe_index_put"))
def index_put(b: FoldingBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Any:
    values = b.convert(values, x.dtype)
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype == "bool" and values.type.size == 1 and not accumulate:
        # One number for all that a mask selects needs no count of those.
        [(axis, mask)] = given
        mask = b.reshaped(mask, (*mask.shape, *[1] * (x.type.rank - axis - mask.type.rank)))
        return b.where(mask, b.reshaped(values, ()), x)
    reduction = "add" if accumulate else "none"
    if len(given) == 1 and given[0][1].dtype not in ("bool", "uint8"):
        [(axis, rows)] = given
        shape = replaced(x.shape, axis, *rows.shape)
        values = b.expanded(b.reshaped(values, values.shape[max(values.type.rank - len(shape), 0) :]), shape)
        return _scatter(b, "scatter_nd", x, b.reshape(rows, shape=(*rows.shape, 1)), values, reduction, axis=axis)
    at = Subscript.of(b, x, indices)
    shape, count = replaced(at.merged.shape, at.axis, *at.rows.shape), size_of(at.rows)
    values = b.expanded(b.reshaped(values, values.shape[max(values.type.rank - len(shape), 0) :]), shape)
    values = b.reshaped(values, replaced(at.merged.shape, at.axis, count))
    front = [at.axis, *replaced(range(at.merged.type.rank), at.axis)]
    rows = b.reshape(b.convert(at.rows, "int64"), shape=(count, 1))
    result = _scatter(b, "scatter_nd", b.transposed(at.merged, front), rows, b.transposed(values, front), reduction)
    return b.reordered(b.reshaped(b.reordered(result, front), at.arranged.shape), at.order)


@converter(*aten("index_copy"))
def index_copy(b: FoldingBuilder, x: Value, dim: int, indices: Value, source: Value) -> Any:
    rows, axis, indices = with_an_axis(b, x), axis_of(x, dim), with_an_axis(b, indices)
    subscript = [*[None] * axis, from_the_front(b, indices, rows.shape[axis])]
    return b.reshaped(index_put(b, rows, subscript, source, False), x.shape)


@converter(*aten("index_add"))
def index_add(b: FoldingBuilder, x: Value, dim: int, indices: Value, source: Value, alpha: Any) -> Any:
    rows, subscript = with_an_axis(b, x), [*[None] * axis_of(x, dim), unsigned(b, with_an_axis(b, indices))]
    if not isinstance(alpha, int | float) or alpha != 1:
        source = b.mul(source, as_dtype(b, alpha, source.dtype))
    return b.reshaped(index_put(b, rows, subscript, source, True), x.shape)


@converter(*aten("max_unpool2d", "max_unpool3d"))
def max_unpool(b: FoldingBuilder, x: Value, indices: Value, sizes: Sequence[int], *window: Any) -> Any:
    """An index is a position in its own channel."""
    outer, inner = shape_of(x)[: -len(sizes)], math.prod(shape_of(x)[-len(sizes) :])
    zeros = b.zeros((*outer, math.prod(sizes)), x.dtype)
    places, values = (b.reshaped(each, (*outer, inner)) for each in (unsigned(b, indices), x))
    return b.reshaped(b.scatter_elements(zeros, places, values, axis=len(outer)), (*outer, *sizes))


@converter(*aten("masked_scatter"))
def masked_scatter(b: FoldingBuilder, x: Value, mask: Value, source: Value) -> Any:
    chosen = b.reshaped(b.expanded(mask, x.shape), (size_of(x),))
    turn = b.cumulative(b.convert(chosen, "int64"), axis=0, kind="sum", exclusive=False, reverse=False)
    require(b, b.less_equal(turn, size_of(source)), "the mask selects more elements than the source has")
    # Counting from 1, behind an element for those that are not chosen, keeps an empty source readable.
    supply = b.pad(b.reshaped(source, (size_of(source),)), pads=((1, 0),))
    return b.where(mask, b.reshaped(b.gather(supply, turn), x.shape), x)


def _has_padding(given: Mapping[str, Any]) -> str | None:
    return "padding_idx is not supported" if given.get("padding_idx") not in (None, -1) else None


@converter(
    *aten("embedding_bag.default|padding_idx", "_embedding_bag", "_embedding_bag_forward_only"), unless=_has_padding
)
def embedding_bag(
    b: FoldingBuilder,
    table: Value,
    indices: Value,
    offsets: Value,
    *for_gradients: Any,
    mode: int,
    per_sample_weights: Value | None,
    include_last_offset: bool,
) -> Any:
    """Each row is scattered to its bag. The other three results serve the backward pass."""
    wide = "float32" if table.dtype in HALVES else table.dtype
    rows, count = b.convert(embedding(b, table, indices), wide), size_of(indices)
    if per_sample_weights is not None:
        rows = b.mul(rows, b.reshape(b.convert(per_sample_weights, wide), shape=(count, 1)))
    bags = shape_of(offsets)[0] - include_last_offset
    starts = b.slice(b.convert(offsets, "int64"), starts=(0,), sizes=(bags,))
    if assume(shape_of(offsets)[0] > 0):
        given = b.convert(offsets, "int64")
        inside = b.reduce_min(b.logical_and(b.less_equal(0, given), b.less_equal(given, count)))
        from_zero = b.equal(b.take(given, b.constant(0, "int64")), 0)
        require(b, b.logical_and(inside, from_zero), "the offsets must start at 0, and lie within the indices")
    begun = b.convert(b.less_equal(starts, b.positions(count, trailing_axes=1)), "int64")
    bag = b.expanded(b.sub(b.reduce_sum(begun, axes=(1,), keepdims=True), 1), rows.shape)
    zeros = b.zeros((bags, table.shape[1]), wide)
    result = scatter_reduce(b, zeros, 0, bag, rows, ("sum", "mean", "amax")[mode], False)
    return b.convert(result, table.dtype), None, None, None
