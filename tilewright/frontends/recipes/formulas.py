"""Functions that are formulas in the graph's operators, written so that they neither cancel nor overflow early."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value


def cosh(b: FoldingBuilder, x: Value) -> Any:
    root = b.exp(b.mul(b.abs(x), 0.5))  # exp(x) itself overflows before cosh(x) does.
    half = b.mul(b.mul(root, 0.5), root)
    return b.add(half, b.div(0.25, half))


def sinh(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(b.tanh(x), cosh(b, x))  # exp(x) - exp(-x) would cancel near zero.


def expm1(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(b.tanh(b.mul(x, 0.5)), b.add(b.exp(x), 1.0))  # exp(x) - 1 would cancel near zero.


def log1p(b: FoldingBuilder, x: Value) -> Any:
    # Kahan's correction: x / (rounded - 1) undoes the error of rounding 1 + x.
    rounded = b.add(x, 1.0)
    corrected = b.mul(b.log(rounded), b.div(x, b.sub(rounded, 1.0)))
    return b.where(b.logical_or(b.equal(rounded, 1.0), b.equal(x, math.inf)), x, corrected)


def erfc(b: FoldingBuilder, x: Value) -> Any:
    """1 - erf(x) cancels as x grows, so from 1.5 on it is Laplace's continued fraction, taken two terms at a time."""
    far = b.minimum(x, 30.0)  # There it is 0 in any precision.
    square, tail = b.mul(far, far), b.constant(0, x.dtype)
    for n in range(40 if x.dtype == "float64" else 10, 0, -1):
        tail = b.div(n * (n - 0.5), b.sub(b.add(square, 2 * n + 0.5), tail))
    fraction = b.div(b.mul(far, math.pi**-0.5), b.sub(b.add(square, 0.5), tail))
    return b.where(b.less(1.5, x), b.mul(b.exp(b.neg(square)), fraction), b.sub(1.0, b.erf(x)))


def floor_div(b: FoldingBuilder, x: Value, y: Value) -> Any:
    if dtypes.is_float(x.dtype):
        return b.floor(b.div(x, y))
    return b.div(b.sub(x, b.mod(x, y)), y)


def hypot(b: FoldingBuilder, x: Value, y: Value) -> Any:
    large, small = b.maximum(b.abs(x), b.abs(y)), b.minimum(b.abs(x), b.abs(y))
    ratio = b.where(b.equal(large, 0.0), 0.0, b.div(small, large))  # The squares themselves could overflow.
    length = b.mul(large, b.sqrt(b.add(b.mul(ratio, ratio), 1.0)))
    return b.where(b.logical_or(b.is_inf(x), b.is_inf(y)), math.inf, length)


def softplus(b: FoldingBuilder, x: Value) -> Any:
    return b.add(b.relu(x), log1p(b, b.exp(b.neg(b.abs(x)))))  # log(1 + exp(x)) would overflow.


def log_sum_exp(b: FoldingBuilder, x: Value, *, axes: Sequence[int], keepdims: bool) -> Any:
    # Subtracting the peak keeps exp() finite, but an infinite peak would turn itself into NaN.
    peak = b.reduce_max(x, axes=axes, keepdims=True)
    shift = b.where(b.is_inf(peak), 0.0, peak)
    total = b.reduce_sum(b.exp(b.sub(x, shift)), axes=axes, keepdims=keepdims)
    return b.add(b.log(total), b.reshape(shift, shape=total.shape))


def position_of(b: FoldingBuilder, extreme: str, x: Value, *, axis: int, keepdims: bool, last: bool = False) -> Any:
    """Where along `axis` the reduction `extreme` first finds its result. As in NumPy, a NaN beats every number."""
    length = shape_of(x)[axis]
    if length == 0:
        raise ModelError(f"axis {axis} of {x.type} is empty")
    found = b.equal(x, b.call(extreme, x, axes=(axis,), keepdims=True))
    if dtypes.is_float(x.dtype):
        found = b.logical_or(found, b.is_nan(x))
    pick, loser = ("reduce_max", -1) if last else ("reduce_min", length)
    candidates = b.where(found, b.positions(length, trailing_axes=x.type.rank - 1 - axis), loser)
    return b.call(pick, candidates, axes=(axis,), keepdims=keepdims)
