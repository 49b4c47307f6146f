"""Softmax from bytes to bytes, in the fixed point of TFLite's reference kernel, to the bit."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import map_elements
from tilewright.relay_like.ops.checks import check_choice, check_one_of, to_axis
from tilewright.relay_like.ops.fixed_point import high_product
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.ops.reductions import reduce_over
from tilewright.relay_like.registry import operator

SUM_BITS = 12  # Before the point, in the sum of a row's exponentials.
_LARGEST = 2**31 - 1


@operator
def quantized_softmax(x: te.Tensor, exponentials: te.Tensor, *, dtype: str) -> te.Tensor:
    """Softmax over the last axis, in 256ths above the lowest `dtype`.

    `exponentials[n]` is the weight of an element that is `n` below the largest of its row, where 2**31 stands for 1.
    """
    check_one_of(BYTES, x=x)
    check_choice("dtype", dtype, BYTES)
    if exponentials.ndim != 1 or exponentials.dims[0] != 256 or exponentials.dtype != "int32":
        raise ModelError("the exponentials must be 256 int32")
    axes, lowest = [to_axis(-1, x.ndim)], dtypes.integer_range(dtype)[0]
    peak = reduce_over("peak", x.dims, axes, True, lambda i, k: te.max(x[i].astype("int32"), axis=k))
    weights = map_elements("weights", lambda q, top: exponentials[(top - q.astype("int32")).astype("uint8")], x, peak)
    total = reduce_over("total", x.dims, axes, True, lambda i, k: te.sum(_shifted(weights[i], SUM_BITS), axis=k))
    # Past 4096 the sum would not fit, and every result is 0 whatever it is.
    held = map_elements("held", lambda value: te.max(te.min(value, _LARGEST), 1).astype("int32"), total)
    top_bit = map_elements("top_bit", _top_bit, held)
    inverse = map_elements("inverse", lambda value, bit: _half_inverse(value << 30 - bit), held, top_bit)

    def element(weight: te.Expr, factor: te.Expr, bit: te.Expr) -> Any:
        share = _shifted(high_product(weight, factor), (bit + SUM_BITS - 8).astype("int64"))
        return (te.min(share, 255) + lowest).astype(dtype)

    return map_elements("quantized_softmax", element, weights, inverse, top_bit)


def _shifted(x: te.Expr, count: Any) -> Any:
    """`x / 2**count` in int64, with halves rounded up."""
    return (x.astype("int64") >> count - 1) + 1 >> 1


def _top_bit(x: te.Expr) -> te.Expr:
    return (te.reinterpret(x.astype("float64"), "int64") >> 52).astype("int32") - 1023


def _half_inverse(x: te.Expr) -> te.Expr:
    """`1 / (2 * x)` for `x` from 1/2 up to 1, by Newton's method. The estimate has two bits before its point."""
    one = 1 << 29
    estimate = high_product(x, te.const(round(-32 / 17 * one), "int32")) + round(48 / 17 * one)
    for _ in range(3):
        estimate = estimate + (high_product(estimate, one - high_product(x, estimate)) << 2)
    return te.select(estimate >= 2 * one, _LARGEST, estimate << 1)
