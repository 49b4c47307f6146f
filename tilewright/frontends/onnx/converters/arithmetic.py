"""Arithmetic, comparisons, casts and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import widened
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.einsum import einsum
from tilewright.frontends.recipes.formulas import cosh, expm1, log1p, sinh
from tilewright.frontends.recipes.stopping import divisor
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches

_SAME_MEANING = {
    **{op: op.lower() for op in ("Abs", "Neg", "Exp", "Log", "Sqrt", "Erf", "Tanh", "Sigmoid", "Sin", "Cos", "Relu")},
    **{op: op.lower() for op in ("Floor", "Ceil", "Round", "Sign", "Add", "Sub", "Mul", "Equal", "Less")},
    **{op: f"logical_{op.lower()}" for op in ("Not", "And", "Or", "Xor")},
    **{op: op.lower() for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    **{f"Bitwise{op}": f"bit_{op.lower()}" for op in ("Not", "And", "Or", "Xor")},
    "IsNaN": "is_nan",
    "LessOrEqual": "less_equal",
    "MatMul": "matmul",
    "Where": "where",
}


def _direct(op: str, b: FoldingBuilder, *inputs: Value) -> Any:
    return b.call(op, *inputs)


def _swapped(op: str, b: FoldingBuilder, x: Value, y: Value) -> Any:
    return b.call(op, y, x)


def _variadic(op: str, b: FoldingBuilder, *inputs: Value) -> Any:
    return reduce(partial(b.call, op), inputs)


for _onnx_op, _op in _SAME_MEANING.items():
    converter(_onnx_op)(partial(_direct, _op))
converter("Greater")(partial(_swapped, "less"))
converter("GreaterOrEqual")(partial(_swapped, "less_equal"))
converter("Min")(partial(_variadic, "minimum"))
converter("Max")(partial(_variadic, "maximum"))


def _wide_sum(b: FoldingBuilder, inputs: Sequence[Value]) -> Any:
    """Each is widened only in its turn, so that the wide copies never exist all at once."""
    return reduce(b.add, (widened(b, x) for x in inputs))


@converter("Sum")
def sum_(b: FoldingBuilder, *inputs: Value) -> Any:
    return reduce(b.add, inputs) if len(inputs) < 3 else b.convert(_wide_sum(b, inputs), inputs[0].dtype)


@converter("Mean")
def mean(b: FoldingBuilder, *inputs: Value) -> Any:
    return b.convert(b.div(_wide_sum(b, inputs), len(inputs)), inputs[0].dtype)


@converter("Reciprocal")
def reciprocal(b: FoldingBuilder, x: Value) -> Any:
    return b.div(1.0, x)


@converter("Div")
def div(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """The standard leaves integer division by zero open. ONNX Runtime stops."""
    return b.div(x, divisor(b, y))


@converter("Mod")
def mod(b: FoldingBuilder, x: Value, y: Value, *, fmod: Literal[0, 1]) -> Any:
    return b.mod(x, divisor(b, y), fmod=bool(fmod))


@converter("BitShift")
def bit_shift(b: FoldingBuilder, x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return b.call(f"shift_{direction.lower()}", x, count)


@converter("Pow")
def power(b: FoldingBuilder, x: Value, exponent: Value) -> Any:
    """The result has the dtype of the base, whatever that of the exponent."""
    if x.dtype == exponent.dtype:
        dtype = x.dtype
    elif dtypes.is_float(x.dtype):
        dtype = "float64" if "float64" in (x.dtype, exponent.dtype) else "float32"
    else:
        dtype = "float64" if dtypes.is_float(exponent.dtype) else "int64"
    return b.convert(b.pow(b.convert(x, dtype), b.convert(exponent, dtype)), x.dtype)


@converter("IsInf")
def is_inf(b: FoldingBuilder, x: Value, *, detect_negative: int, detect_positive: int) -> Any:
    if detect_negative and detect_positive:
        return b.is_inf(x)
    if detect_negative or detect_positive:
        return b.equal(x, math.inf if detect_positive else -math.inf)
    return b.broadcast_to(False, shape=x.shape)


@converter("Tan", in_float32=True)
def tan(b: FoldingBuilder, x: Value) -> Any:
    return b.div(b.sin(x), b.cos(x))


for _op, _formula in {"Cosh": cosh, "Sinh": sinh, "Expm1": expm1, "Log1p": log1p}.items():
    converter(_op, in_float32=True)(_formula)


@converter("Cast")
def cast(b: FoldingBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` concern only 8-bit floats, which `to_dtype` refuses."""
    return b.convert(x, to_dtype(to))


@converter("CastLike")
def cast_like(b: FoldingBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return b.convert(x, like.dtype)


@converter("BitCast")
def bit_cast(b: FoldingBuilder, x: Value, *, to: int) -> Any:
    return b.bit_cast(x, dtype=to_dtype(to))


@converter("Einsum")
def einsum_(b: FoldingBuilder, *inputs: Value, equation: str) -> Any:
    return einsum(b, equation, inputs)


@converter("Gemm")
def gemm(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Any:
    if x.type.rank == 0 or weights.type.rank != 2:
        raise ModelError(f"{x.type} and {weights.type} are not two matrices")
    if transA and (rank := x.type.rank) > 1:
        x = b.transpose(x, perm=(*range(rank - 2), rank - 1, rank - 2))
    product = _scaled(b, b.matmul(x, b.transpose(weights, perm=(1, 0)) if transB else weights), alpha)
    if bias is None or beta == 0:
        return product
    check_stretches("the bias", bias.shape, product.shape)
    return b.add(product, _scaled(b, bias, beta))


def _scaled(b: FoldingBuilder, x: Value, factor: float) -> Any:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype):
        return b.mul(x, factor)
    lowest, highest = dtypes.integer_range(x.dtype)
    if not (factor.is_integer() and lowest <= factor <= highest):
        raise UnsupportedError(f"a matrix of {x.dtype} cannot be scaled by {factor}")
    return b.mul(x, int(factor))
