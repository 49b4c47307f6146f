"""Operators that write elements where a tensor of indices says."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.windows import Window
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes.formulas import floor_div
from tilewright.frontends.recipes.selection import never_negative
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_axis
from tilewright.relay_like.ops.stages import replaced

Reduction = Literal["none", "add", "mul", "min", "max", "mean"]
HALF_WORD = 1 << 32


@converter("Scatter")
@converter("ScatterElements")
def scatter_elements(b: FoldingBuilder, *inputs: Value, axis: int, reduction: Reduction = "none") -> Any:
    return _scattered(b, partial(b.scatter_elements, axis=axis), reduction, *inputs)


@converter("ScatterND")
def scatter_nd(b: FoldingBuilder, *inputs: Value, reduction: Reduction = "none") -> Any:
    return _scattered(b, b.scatter_nd, reduction, *inputs)


def _scattered(b: FoldingBuilder, scatter: Any, reduction: str, x: Value, indices: Value, updates: Value) -> Any:
    """The graph's scatters lack only the mean, of each element and its updates. That of integers is rounded down."""
    if reduction != "mean":
        return scatter(x, indices, updates, reduction=reduction)
    if x.dtype == "bool" or x.dtype != updates.dtype:
        raise ModelError(f"a mean needs numbers of one dtype, not {x.dtype} and {updates.dtype}")
    wide = "float64" if dtypes.is_float(x.dtype) else "uint64" if x.dtype == "uint64" else "int64"

    def total(part: Callable[[Value], Value]) -> Any:
        return scatter(part(b.convert(x, wide)), indices, part(b.convert(updates, wide)), reduction="add")

    count = total(lambda each: b.broadcast_to(b.constant(1, wide), shape=each.shape))
    if wide == "float64":
        mean = b.div(total(lambda each: each), count)
        if x.dtype == "float64":
            # Where the sum overflowed, that of smaller numbers does not.
            scaled = b.mul(b.div(total(lambda each: b.mul(each, 1 / HALF_WORD)), count), float(HALF_WORD))
            mean = b.where(b.less(b.abs(mean), math.inf), mean, scaled)
    elif dtypes.BITS[x.dtype] < 64:
        mean = floor_div(b, total(lambda each: each), count)
    else:
        # The sum may not fit, but the sums of the upper and of the lower halves do. The rest is long division.
        upper, lower = total(lambda each: floor_div(b, each, HALF_WORD)), total(lambda each: b.mod(each, HALF_WORD))
        rest = b.add(b.mul(b.mod(upper, count), HALF_WORD), lower)
        mean = b.add(b.mul(floor_div(b, upper, count), HALF_WORD), b.div(rest, count))
    return b.convert(mean, x.dtype)


@converter("TensorScatter")
def tensor_scatter(
    b: FoldingBuilder,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Any:
    axis, shape = to_axis(axis, cache.type.rank), shape_of(cache)
    if axis == 0:
        raise ModelError("the sequence axis cannot be the batch axis")
    complaint = f"{update.type} does not fit in {cache.type} along axis {axis}"
    if update.type.rank != len(shape) or not assume(shape_of(update)[axis] <= shape[axis]):
        raise ModelError(complaint)
    check_same(replaced(update.shape, axis), replaced(cache.shape, axis), complaint)
    if starts is not None:
        complaint = f"the write indices must be int64[{shape[0]}], not {starts.type}"
        if starts.dtype != "int64":
            raise ModelError(complaint)
        check_same(starts.shape, cache.shape[:1], complaint)
    rows = shape_of(update)[: axis + 1]
    *outer, places = (b.positions(size, trailing_axes=axis + 1 - n) for n, size in enumerate(rows))
    if starts is not None:
        places = b.add(places, b.reshape(starts, shape=(shape[0], *[1] * (axis + 1))))
    places = b.mod(places, shape[axis]) if mode == "circular" else never_negative(b, places, shape[axis])
    indices = b.concat(*[b.broadcast_to(index, shape=(*rows, 1)) for index in (*outer, places)], axis=-1)
    return b.scatter_nd(cache, indices, update)


@converter("MaxUnpool")
def max_unpool(b: FoldingBuilder, x: Value, indices: Value, output_shape: Value | None = None, *, pool: Window) -> Any:
    """The indices count through the whole result, batch and channels included."""
    kernel_shape, rank = pool.kernel_shape, len(pool.kernel_shape)
    strides, pads = pool.strides or (1,) * rank, pool.pads or (0,) * (2 * rank)
    if (x.type.rank, len(strides), len(pads)) != (rank + 2, rank, 2 * rank):
        raise ModelError(f"the kernel, the strides and the pads do not all fit {x.type}")
    if min((*kernel_shape, *strides), default=1) < 1 or min(pads, default=0) < 0:
        raise ModelError("the kernel's sizes and the strides must be positive, and the pads not negative")
    if (indices.shape, indices.dtype) != (x.shape, "int64"):
        raise ModelError(f"the indices must be int64{list(x.shape)}, not {indices.type}")
    if output_shape is None:
        axes = zip(shape_of(x)[2:], kernel_shape, strides, pads, pads[rank:])
        shape = (*shape_of(x)[:2], *[(size - 1) * stride + kernel - p - q for size, kernel, stride, p, q in axes])
    else:
        shape = b.integers(output_shape, "the output's shape")
    if len(shape) != x.type.rank or not all(assume(size >= 0) for size in shape):
        raise ModelError(f"{x.type} cannot be unpooled to the shape {list(shape)}")
    size = math.prod(shape)
    where, what = (b.reshape(each, shape=(size_of(x),)) for each in (never_negative(b, indices, size), x))
    zeros = b.zeros((size,), x.dtype)
    return b.reshape(b.scatter_elements(zeros, where, what), shape=shape)
