"""Elementwise arithmetic and comparisons. Where the specification leaves a result open, it is that of XLA."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes import formulas
from tilewright.frontends.stablehlo.converters.bits import in_total_order
from tilewright.frontends.stablehlo.operands import number_in, reshaped
from tilewright.frontends.stablehlo.table import converter, elementwise
from tilewright.relay_like import Value


def _unary(op: str, b: FoldingBuilder, x: Value) -> Any:
    return b.call(op, x)


def _binary(op: str, b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.call(op, x, y)


for _kind, _op in {
    **{name: name for name in ("abs", "ceil", "floor", "log", "sign", "sqrt", "tanh")},
    **{f"chlo.{name}": name for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "erf")},
    "negate": "neg",
    "exponential": "exp",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "round_nearest_even": "round",
    "@mhlo.erf": "erf",
}.items():
    elementwise(_kind)(partial(_unary, _op))
elementwise("atan2")(partial(_binary, "atan2"))
elementwise("power")(partial(_binary, "pow"))
elementwise("exponential_minus_one", in_float32=True)(formulas.expm1)
elementwise("log_plus_one", in_float32=True)(formulas.log1p)
elementwise("chlo.sinh", in_float32=True)(formulas.sinh)
elementwise("chlo.cosh", in_float32=True)(formulas.cosh)


@elementwise("rsqrt", in_float32=True)
def rsqrt(b: FoldingBuilder, x: Value) -> Any:
    return b.div(1.0, b.sqrt(x))


@elementwise("cbrt", in_float32=True)
def cbrt(b: FoldingBuilder, x: Value) -> Any:
    # A third is not exact, which shows in large powers. One step of Newton's method mends that.
    root = b.mul(b.sign(x), b.pow(b.abs(x), 1 / 3))
    better = b.add(root, b.div(b.sub(b.div(x, b.mul(root, root)), root), 3.0))
    return b.where(b.is_nan(better), root, better)


@elementwise("tan", "@mhlo.tan", in_float32=True)
def tan(b: FoldingBuilder, x: Value) -> Any:
    return b.div(b.sin(x), b.cos(x))


@elementwise("round_nearest_afz")
def round_halves_away(b: FoldingBuilder, x: Value) -> Any:
    below = b.floor(size := b.abs(x))  # floor(size + 0.5) would round the sum.
    return b.mul(b.sign(x), b.where(b.less(b.sub(size, below), 0.5), below, b.add(below, 1.0)))


@elementwise("is_finite")
def is_finite(b: FoldingBuilder, x: Value) -> Any:
    return b.less(b.abs(x), math.inf)


@elementwise("convert")
def convert(b: FoldingBuilder, x: Value, *, dtype: str) -> Any:
    return b.convert(x, dtype)


@elementwise("add")
def add(b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.logical_or(x, y) if x.dtype == "bool" else b.add(x, y)


@elementwise("subtract")
def subtract(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """Passes fold a constant that is added, such as the mean of a batch norm, into a bias."""
    return b.add(x, b.neg(y)) if dtypes.is_float(x.dtype) and b.is_constant(y) and y.type.size != 1 else b.sub(x, y)


@elementwise("multiply")
def multiply(b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.logical_and(x, y) if x.dtype == "bool" else b.mul(x, y)


@elementwise("divide")
def divide(b: FoldingBuilder, x: Value, y: Value) -> Any:
    if dtypes.is_float(x.dtype):
        return _mean(b, x, y) or b.div(x, y)
    return b.where(b.equal(y, 0), b.bit_not(b.constant(0, x.dtype)), b.div(x, y))


def _mean(b: FoldingBuilder, x: Value, count: Value) -> Value | None:
    """StableHLO has no mean, and passes know a norm by one."""
    node = b.producers.get(x)
    node = b.producers.get(node.inputs[0]) if node and node.op == "reshape" else node
    if not node or node.op != "reduce_sum" or count.type.rank > x.type.rank:
        return None
    length = math.prod(shape_of(node.inputs[0])[axis] for axis in node.attrs["axes"])
    if not isinstance(length, int) or number_in(count) != length:
        return None
    return reshaped(b, b.reduce_mean(*node.inputs, **node.attrs), shape_of(x))


@elementwise("remainder")
def remainder(b: FoldingBuilder, x: Value, y: Value) -> Any:
    rest = b.mod(x, y, fmod=True)
    return rest if dtypes.is_float(x.dtype) else b.where(b.equal(y, 0), x, rest)


@elementwise("maximum")
def maximum(b: FoldingBuilder, x: Value, y: Value) -> Any:
    if x.dtype == "bool":
        return b.logical_or(x, y)
    for value, floor in ((x, y), (y, x)):
        if number_in(floor) == -math.inf:  # JAX's softmax has one, which would hide it from the passes.
            return value
        if number_in(floor) == 0:
            return b.relu(value)
    return b.maximum(x, y)


@elementwise("minimum")
def minimum(b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.logical_and(x, y) if x.dtype == "bool" else b.minimum(x, y)


@elementwise("clamp")
def clamp(b: FoldingBuilder, low: Value, x: Value, high: Value) -> Any:
    return minimum(b, maximum(b, x, low), high)


@elementwise("select")
def select(b: FoldingBuilder, condition: Value, yes: Value, no: Value) -> Any:
    known = number_in(condition)
    return b.where(condition, yes, no) if known is None else yes if known else no


@elementwise("compare")
def compare(b: FoldingBuilder, x: Value, y: Value, *, comparison_direction: str, compare_type: str = "NOTYPE") -> Any:
    """Types other than the total order repeat what the dtype says."""
    if x.dtype == "bool":
        x, y = b.convert(x, "uint8"), b.convert(y, "uint8")
    elif compare_type == "TOTALORDER":
        x, y = in_total_order(b, x), in_total_order(b, y)
    if comparison_direction in ("EQ", "NE"):
        return b.equal(x, y) if comparison_direction == "EQ" else b.logical_not(b.equal(x, y))
    low, high = (x, y) if comparison_direction in ("LT", "LE") else (y, x)
    return b.less(low, high) if comparison_direction in ("LT", "GT") else b.less_equal(low, high)


@converter("batch_norm_inference")
def batch_norm(
    b: FoldingBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float,
    feature_index: int,
) -> Any:
    shape = (shape_of(x)[feature_index], *[1] * (x.type.rank - 1 - feature_index))
    scale, bias, mean, var = (reshaped(b, each, shape) for each in (scale, bias, mean, var))
    return b.add(b.mul(subtract(b, x, mean), b.div(scale, b.sqrt(b.add(var, epsilon)))), bias)
