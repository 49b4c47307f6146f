"""Arithmetic, comparisons, casts and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import widened
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.einsum import einsum
from tilewright.frontends.recipes.formulas import COMPARISONS, UNARY, binary, unary
from tilewright.frontends.recipes.stopping import divisor
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches

for _op in ("Abs", "Neg", "Exp", "Log", "Sqrt", "Erf", "Tanh", "Sigmoid", "Sin", "Cos", "Floor", "Ceil", "Round"):
    converter(_op)(unary(_op.lower()))
for _op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", "Relu", "Sign", "Det"):
    converter(_op)(unary(_op.lower()))
for _op in ("Tan", "Cosh", "Sinh", "Expm1", "Log1p"):
    converter(_op, in_float32=True)(UNARY[_op.lower()])
for _op in ("Add", "Sub", "Mul", "MatMul"):
    converter(_op)(binary(_op.lower()))
for _op, _arity in {"Not": unary, "And": binary, "Or": binary, "Xor": binary}.items():
    converter(_op)(_arity(f"logical_{_op.lower()}"))
    converter(f"Bitwise{_op}")(_arity(f"bit_{_op.lower()}"))
for _op, _test in {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}.items():
    converter(_op)(COMPARISONS[_test])
converter("IsNaN")(unary("is_nan"))
converter("Reciprocal")(UNARY["reciprocal"])
converter("Where")(lambda b, condition, x, y: b.where(condition, x, y))
converter("Min")(lambda b, *inputs: reduce(b.minimum, inputs))
converter("Max")(lambda b, *inputs: reduce(b.maximum, inputs))
converter("BitCast")(lambda b, x, *, to: b.bit_cast(x, dtype=to_dtype(to)))
converter("Einsum")(lambda b, *inputs, equation: einsum(b, equation, inputs))


def _wide_sum(b: FoldingBuilder, inputs: Sequence[Value]) -> Any:
    """Each is widened only in its turn, so that the wide copies never exist all at once."""
    return reduce(b.add, (widened(b, x) for x in inputs))


@converter("Sum")
def sum_(b: FoldingBuilder, *inputs: Value) -> Any:
    return reduce(b.add, inputs) if len(inputs) < 3 else b.convert(_wide_sum(b, inputs), inputs[0].dtype)


@converter("Mean")
def mean(b: FoldingBuilder, *inputs: Value) -> Any:
    return b.convert(b.div(_wide_sum(b, inputs), len(inputs)), inputs[0].dtype)


@converter("Div")
def div(b: FoldingBuilder, x: Value, y: Value) -> Any:
    """The standard leaves integer division by zero open. ONNX Runtime stops."""
    return b.div(x, divisor(b, y))


@converter("Mod")
def mod(b: FoldingBuilder, x: Value, y: Value, *, fmod: Flag) -> Any:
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


@converter("Cast")
def cast(b: FoldingBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` concern only 8-bit floats, which `to_dtype` refuses."""
    return b.convert(x, to_dtype(to))


@converter("CastLike")
def cast_like(b: FoldingBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return b.convert(x, like.dtype)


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
    if transA and x.type.rank > 1:
        x = b.transpose_matrices(x)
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
