"""Convolutions, matrix products and pooling of quantised bytes. Every sum is exact in int32, or wraps.

`integer_conv` and `integer_matmul` take zero points off first, which leaves factors of 9 bits. Hardware that
multiplies bytes needs `byte_conv` and `byte_matmul`, and the pass `fit_integer_products` turns the one into the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import check_stretches, map_elements
from tilewright.relay_like.ops.checks import check_dtypes, check_one_of, to_integers
from tilewright.relay_like.ops.matmul import multiply
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.ops.reductions import Axes, reduce_axes
from tilewright.relay_like.ops.stages import replaced, stage
from tilewright.relay_like.ops.windows import Pads, Steps, Window, correlate
from tilewright.relay_like.registry import Trait, attributes_of, operator
from tilewright.te.expr import Size
from tilewright.te.index import ONE, maximum, product


@operator(traits=Trait.QUANTIZED)
@attributes_of(correlate)
def integer_conv(
    x: te.Tensor, weights: te.Tensor, x_zero: te.Tensor, weights_zero: te.Tensor | None = None, **attributes: Any
) -> te.Tensor:
    """`conv(x - x_zero, weights - weights_zero)`. The image has one zero point, and each filter may have its own."""
    image = _centred(x, x_zero, (1,) * x.ndim)
    filters = _centred(weights, weights_zero, (*weights.dims[:1], *[1] * (weights.ndim - 1)))
    return correlate(image, filters, te.const(0, "int16"), "int32", **attributes)


@operator(traits=Trait.QUANTIZED)
def integer_matmul(a: te.Tensor, b: te.Tensor, a_zero: te.Tensor, b_zero: te.Tensor | None = None) -> te.Tensor:
    """`matmul(a - a_zero, b - b_zero)`. A zero point broadcasts, but not along the axis that is summed."""
    rows = _centred(a, a_zero, replaced(a.dims, a.ndim - 1, 1))
    return multiply(rows, _centred(b, b_zero, replaced(b.dims, max(b.ndim - 2, 0), 1)), "int32")


@operator(traits=Trait.QUANTIZED)
@attributes_of(correlate)
def byte_conv(x: te.Tensor, weights: te.Tensor, fill: te.Tensor, **attributes: Any) -> te.Tensor:
    """`conv` of the bytes as they are, with the one number `fill` as padding."""
    check_one_of(BYTES, x=x, weights=weights)
    check_dtypes("integers", x, fill)
    check_stretches("the padding", fill.dims, (1,) * x.ndim)
    return correlate(x, weights, fill[(0,) * fill.ndim], "int32", **attributes)


@operator(traits=Trait.QUANTIZED)
@attributes_of(correlate)
def merged_byte_conv(
    x: te.Tensor, weights: te.Tensor, fill: te.Tensor, *, groups: int, merge: int, **attributes: Any
) -> te.Tensor:
    """`byte_conv`, with each `merge` groups computed as one that has zeros between them, to fill a wide array."""
    to_integers("groups and merge", (groups, merge), least=1)
    filters, depth, *window = weights.dims
    if groups % merge or filters % groups != 0 or filters == 0:
        raise ModelError(f"{groups} groups of {filters} filters cannot be merged by {merge}")

    def element(o: te.Expr, c: te.Expr, *taps: te.Expr) -> Any:
        own = o // (filters // groups) % merge == c // depth
        return te.select(own, weights[(o, c % depth, *taps)], te.const(0, weights.dtype))

    banded = stage("banded", (filters, depth * merge, *window), element)
    return byte_conv(x, banded, fill, groups=groups // merge, **attributes)


@operator(traits=Trait.QUANTIZED)
def byte_matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    check_one_of(BYTES, a=a, b=b)
    return multiply(a, b, "int32")


@operator(traits=Trait.QUANTIZED)
def byte_sum(x: te.Tensor, *, axes: Axes = None, keepdims: bool = False) -> te.Tensor:
    check_one_of(BYTES, x=x)
    return reduce_axes("sum", x, axes, keepdims, lambda i, k: te.sum(x[i].astype("int32"), axis=k))


@operator(traits=Trait.QUANTIZED)
@attributes_of(Window)
def byte_sum_pool(x: te.Tensor, **attributes: Any) -> te.Tensor:
    """The sum of the bytes in each window, as they are. Padding adds nothing."""
    check_one_of(BYTES, x=x)
    window = Window(x, te.const(0, x.dtype), **attributes)
    return window.pool("sum_pool", lambda value, _: te.sum(value.astype("int32"), axis=window.taps))


@operator(traits=Trait.QUANTIZED)
def quantized_average_pool(
    x: te.Tensor, *, kernel: tuple[Size, ...], strides: Steps = None, pads: Pads = None
) -> te.Tensor:
    """The mean of the bytes in each window, as they are, with halves rounded away from 0. Padding does not count."""
    check_one_of(BYTES, x=x)
    window = Window(x, te.const(0, x.dtype), kernel=kernel, strides=strides, pads=pads)

    def mean(value: te.Expr, at: Sequence[te.Expr]) -> Any:
        total = te.sum(value.astype("int32"), axis=window.taps)
        taps = product(s.taps_between(i, s.before, s.before + s.size) for s, i in zip(window.slides, at))
        count = te.cast(maximum(taps, ONE), "int32")
        return te.div(total + te.select(total < 0, -(count >> 1), count >> 1), count).astype(x.dtype)

    return window.pool("average_pool", mean)


def _centred(x: te.Tensor, zero: te.Tensor | None, most: tuple[Any, ...]) -> te.Tensor:
    check_one_of(BYTES, operand=x)
    if zero is None:
        return x
    if zero.dtype != x.dtype:
        raise ModelError(f"an operand is {x.dtype}, but its zero point is {zero.dtype}")
    check_stretches("a zero point", zero.dims, most)
    return map_elements("centred", lambda q, z: q.astype("int16") - z.astype("int16"), x, zero)
