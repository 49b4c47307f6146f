"""Elementwise arithmetic. Operands are converted to the dtype that PyTorch gives the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import Operand, as_dtype, aten, countable
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.stopping import divisor
from tilewright.relay_like import Value

Formula = Callable[..., Any]  # Of the builder, and of values that have one dtype.


def _operator(op: str, **attrs: Any) -> Formula:
    return lambda b, *operands: b.call(op, *operands, **attrs)


def _dividing(formula: Formula) -> Formula:
    return lambda b, x, y: formula(b, x, y if x.type.size == 0 else divisor(b, y))


def _promoting(formula: Formula, b: FoldingBuilder, *operands: Operand, result_dtype: str) -> Any:
    return b.convert(formula(b, *[as_dtype(b, x, countable(result_dtype)) for x in operands]), result_dtype)


def _unary(formula: Formula, b: FoldingBuilder, x: Value, *, result_dtype: str) -> Any:
    return _promoting(formula, b, x, result_dtype=result_dtype)


def _binary(formula: Formula, b: FoldingBuilder, x: Operand, y: Operand, *, result_dtype: str) -> Any:
    return _promoting(formula, b, x, y, result_dtype=result_dtype)


def _scaled(formula: Formula, b: FoldingBuilder, x: Operand, y: Operand, alpha: Any = 1, *, result_dtype: str) -> Any:
    if not isinstance(alpha, int | float) or alpha != 1:
        y = _promoting(_operator("mul"), b, y, alpha, result_dtype=result_dtype)
    return _promoting(formula, b, x, y, result_dtype=result_dtype)


def _trunc(b: FoldingBuilder, x: Value) -> Any:
    return b.where(b.less(x, 0), b.ceil(x), b.floor(x)) if dtypes.is_float(x.dtype) else x


def _sign(b: FoldingBuilder, x: Value) -> Any:
    """That of a NaN is 0."""
    return b.sub(b.convert(b.less(0, x), x.dtype), b.convert(b.less(x, 0), x.dtype))


@converter(*aten("signbit"))
def sign_bit(b: FoldingBuilder, x: Value) -> Any:
    is_float = dtypes.is_float(x.dtype)
    return b.less(
        b.bit_cast(x, dtype=f"int{dtypes.BITS[x.dtype]}") if is_float else b.convert(x, countable(x.dtype)), 0
    )


def floor_divide(b: FoldingBuilder, x: Value, y: Value) -> Any:
    quotient, rest = b.div(x, y), b.mod(x, y, fmod=True)
    is_exact = b.logical_or(b.equal(rest, 0), b.equal(b.less(rest, 0), b.less(y, 0)))
    if not dtypes.is_float(x.dtype):
        return b.where(b.logical_or(is_exact, b.equal(y, 0)), quotient, b.sub(quotient, 1))
    # The rounded quotient may be a whole number where the true one is just below it, as for 1 // 0.1.
    whole = b.round(b.div(b.sub(x, rest), y))
    floor = b.where(is_exact, whole, b.sub(whole, 1))
    return b.where(b.equal(y, 0), quotient, b.where(b.equal(floor, 0), b.mul(quotient, 0), floor))


_UNARY: dict[str, Formula] = {
    **{op: _operator(op) for op in ("abs", "neg", "exp", "log", "sqrt", "erf", "tanh", "sigmoid", "sin", "cos")},
    **{op: _operator(op) for op in ("floor", "ceil", "round", "asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "sinh": formulas.sinh,
    "cosh": formulas.cosh,
    "expm1": formulas.expm1,
    "log1p": formulas.log1p,
    "tan": lambda b, x: b.div(b.sin(x), b.cos(x)),
    "log2": lambda b, x: b.div(b.log(x), math.log(2)),
    "log10": lambda b, x: b.div(b.log(x), math.log(10)),
    "exp2": lambda b, x: b.pow(2.0, x),
    "erfc": formulas.erfc,
    "reciprocal": lambda b, x: b.div(1.0, x),
    "rsqrt": lambda b, x: b.div(1.0, b.sqrt(x)),
    "square": lambda b, x: b.mul(x, x),
    "trunc": _trunc,
    "sign": _sign,
}
_BINARY: dict[str, Formula] = {
    "mul.Tensor|Scalar": _operator("mul"),
    "div.Tensor|Scalar": _operator("div"),
    "true_divide.Tensor|Scalar": _operator("div"),
    "floor_divide.default|Scalar": _dividing(floor_divide),
    "remainder.Tensor|Scalar|Scalar_Tensor": _dividing(_operator("mod")),
    "fmod.Tensor|Scalar": _dividing(_operator("mod", fmod=True)),
    "pow.Tensor_Tensor|Scalar": _operator("pow"),
    "atan2": _operator("atan2"),
    "hypot": formulas.hypot,
    "copysign.Tensor|Scalar": lambda b, x, y: b.where(sign_bit(b, y), b.neg(b.abs(x)), b.abs(x)),
    **dict.fromkeys(("maximum", "max.other", "clamp_min.default|Tensor"), _operator("maximum")),
    **dict.fromkeys(("minimum", "min.other", "clamp_max.default|Tensor"), _operator("minimum")),
    "fmax": lambda b, x, y: b.where(b.logical_or(b.less(x, y), b.logical_not(b.equal(x, x))), y, x),
    "fmin": lambda b, x, y: b.where(b.logical_or(b.less(y, x), b.logical_not(b.equal(x, x))), y, x),
}
_POWERS: dict[float, Formula] = {0.5: _UNARY["sqrt"], -0.5: _UNARY["rsqrt"], -1: _UNARY["reciprocal"]}

for _adapter, _table in ((_unary, _UNARY), (_binary, _BINARY)):
    for _name, _formula in _table.items():
        converter(*aten(_name), in_float32=True)(partial(_adapter, _formula))
converter(*aten("add.Tensor|Scalar"), in_float32=True)(partial(_scaled, _operator("add")))
converter(*aten("sub.Tensor|Scalar"), in_float32=True)(partial(_scaled, _operator("sub")))


@converter(*aten("rsub.Tensor|Scalar"), in_float32=True)
def subtract_from(b: FoldingBuilder, x: Value, y: Operand, alpha: Any = 1, *, result_dtype: str) -> Any:
    return _scaled(_operator("sub"), b, y, x, alpha, result_dtype=result_dtype)


@converter(*aten("div.Tensor_mode|Scalar_mode"), in_float32=True)
def divide(b: FoldingBuilder, x: Operand, y: Operand, rounding_mode: str | None, *, result_dtype: str) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ModelError(f"the rounding mode {rounding_mode!r} is not floor or trunc")
    formula = floor_divide if rounding_mode == "floor" else _operator("div")
    quotient = _promoting(_dividing(formula), b, x, y, result_dtype=result_dtype)
    return _trunc(b, quotient) if rounding_mode == "trunc" else quotient


@converter(*aten("pow.Tensor_Scalar"), in_float32=True)
def power(b: FoldingBuilder, x: Value, exponent: Any, *, result_dtype: str) -> Any:
    if dtypes.is_float(result_dtype) and isinstance(exponent, int | float) and exponent in _POWERS:
        return _promoting(_POWERS[exponent], b, x, result_dtype=result_dtype)
    return _promoting(_operator("pow"), b, x, exponent, result_dtype=result_dtype)


@converter(*aten("clamp.default|Tensor", "clip.default|Tensor", "hardtanh"), in_float32=True)
def clamp(b: FoldingBuilder, x: Value, low: Operand | None, high: Operand | None, *, result_dtype: str) -> Any:
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else _promoting(_operator(op), b, x, bound, result_dtype=result_dtype)
    return x


@converter(*aten("round.decimals"), in_float32=True)
def round_to_decimals(b: FoldingBuilder, x: Value, decimals: int) -> Any:
    there, back = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    return back(b.round(there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))
