"""Functions that are formulas in the graph's operators, written so that they neither cancel nor overflow early."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

Formula: TypeAlias = Callable[..., Any]  # Of the builder, and then of its operands.


def unary(op: str, **attrs: Any) -> Formula:
    """One of the graph's operators as a formula."""
    return lambda b, x: b.call(op, x, **attrs)


def binary(op: str, **attrs: Any) -> Formula:
    return lambda b, x, y: b.call(op, x, y, **attrs)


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


def floor_div(b: FoldingBuilder, x: Value, y: Value | int) -> Any:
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


def mish(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, b.tanh(softplus(b, x)))


def prelu(b: FoldingBuilder, x: Value, slope: Value | float) -> Any:
    return b.where(b.less(x, 0), b.mul(x, slope), x)


def hard_sigmoid(b: FoldingBuilder, x: Value, *, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return b.clamp(b.add(b.mul(x, alpha), beta), 0.0, 1.0)


def hard_swish(b: FoldingBuilder, x: Value) -> Any:
    return b.mul(x, hard_sigmoid(b, x))


UNARY: dict[str, Formula] = {
    **{op: unary(op) for op in ("abs", "neg", "exp", "log", "sqrt", "erf", "tanh", "sigmoid", "sin", "cos")},
    **{op: unary(op) for op in ("floor", "ceil", "round", "asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{formula.__name__: formula for formula in (sinh, cosh, expm1, log1p, erfc)},
    "tan": lambda b, x: b.div(b.sin(x), b.cos(x)),
    "reciprocal": lambda b, x: b.div(1.0, x),
    "rsqrt": lambda b, x: b.div(1.0, b.sqrt(x)),
    "square": lambda b, x: b.mul(x, x),
    "trunc": lambda b, x: b.where(b.less(x, 0), b.ceil(x), b.floor(x)) if dtypes.is_float(x.dtype) else x,
}
COMPARISONS: dict[str, Formula] = {
    "eq": binary("equal"),
    "ne": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "lt": binary("less"),
    "le": binary("less_equal"),
    "gt": lambda b, x, y: b.less(y, x),
    "ge": lambda b, x, y: b.less_equal(y, x),
}


def root_mean_square(b: FoldingBuilder, x: Value, axes: Sequence[int], epsilon: float) -> Any:
    return b.sqrt(b.add(b.reduce_mean(b.mul(x, x), axes=axes, keepdims=True), epsilon))


def mean_and_inverse_deviation(b: FoldingBuilder, x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    mean = b.reduce_mean(x, axes=axes, keepdims=True)
    return [mean, b.div(1.0, root_mean_square(b, b.sub(x, mean), axes, epsilon))]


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
