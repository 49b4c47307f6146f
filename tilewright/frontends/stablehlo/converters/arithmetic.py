"""Elementwise arithmetic and comparisons. Where the specification leaves a result open, it is that of XLA."""

from __future__ import annotations

import math
from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.formulas import COMPARISONS, UNARY, binary, unary
from tilewright.frontends.stablehlo.converters.bits import in_total_order
from tilewright.frontends.stablehlo.operands import number_in
from tilewright.frontends.stablehlo.table import converter, elementwise
from tilewright.relay_like import Value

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
    elementwise(_kind)(unary(_op))
elementwise("exponential_minus_one", in_float32=True)(UNARY["expm1"])
elementwise("log_plus_one", in_float32=True)(UNARY["log1p"])
elementwise("chlo.sinh", in_float32=True)(UNARY["sinh"])
elementwise("chlo.cosh", in_float32=True)(UNARY["cosh"])
elementwise("rsqrt", in_float32=True)(UNARY["rsqrt"])
elementwise("tan", "@mhlo.tan", in_float32=True)(UNARY["tan"])
elementwise("is_finite")(lambda b, x: b.less(b.abs(x), math.inf))
elementwise("convert")(lambda b, x, *, dtype: b.convert(x, dtype))
elementwise("atan2")(binary("atan2"))
elementwise("power")(binary("pow"))
elementwise("add")(lambda b, x, y: b.logical_or(x, y) if x.dtype == "bool" else b.add(x, y))
elementwise("multiply")(lambda b, x, y: b.logical_and(x, y) if x.dtype == "bool" else b.mul(x, y))


@elementwise("cbrt", in_float32=True)
def cbrt(b: FoldingBuilder, x: Value) -> Any:
    # A third is not exact, which shows in large powers. One step of Newton's method mends that.
    root = b.mul(b.sign(x), b.pow(b.abs(x), 1 / 3))
    better = b.add(root, b.div(b.sub(b.div(x, b.mul(root, root)), root), 3.0))
    return b.where(b.is_nan(better), root, better)


@elementwise("round_nearest_afz")
def round_halves_away(b: FoldingBuilder, x: Value) -> Any:
    below = b.floor(size := b.abs(x))  # floor(size + 0.5) would round the sum.
    return b.mul(b.sign(x), b.where(b.less(b.sub(size, below), 0.5), below, b.add(below, 1.0)))


@elementwise("subtract")
def subtract(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """Passes fold a constant that is added, such as the mean of a batch norm, into a bias."""
    return b.add(x, b.neg(y)) if dtypes.is_float(x.dtype) and b.is_constant(y) and y.type.size != 1 else b.sub(x, y)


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
    return b.reshaped(b.reduce_mean(*node.inputs, **node.attrs), shape_of(x))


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


elementwise("clamp")(lambda b, low, x, high: minimum(b, maximum(b, x, low), high))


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
    return COMPARISONS[comparison_direction.lower()](b, x, y)


@converter("batch_norm_inference")
def batch_norm(b: FoldingBuilder, x: Value, *parameters: Value, epsilon: float, feature_index: int) -> Any:
    shape = (shape_of(x)[feature_index], *[1] * (x.type.rank - 1 - feature_index))
    scale, bias, mean, var = (b.reshaped(each, shape) for each in parameters)
    return b.add(b.mul(subtract(b, x, mean), b.div(scale, b.sqrt(b.add(var, epsilon)))), bias)
