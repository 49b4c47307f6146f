"""Elementwise arithmetic. Operands are converted to the dtype that PyTorch gives the result."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import Operand, as_dtype, aten, countable
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.formulas import UNARY, Formula, binary
from tilewright.frontends.recipes.stopping import divisor
from tilewright.relay_like import Value


def _dividing(formula: Formula) -> Formula:
    return lambda b, x, y: formula(b, x, y if x.type.size == 0 else divisor(b, y))


def _promoting(formula: Formula, b: FoldingBuilder, *operands: Operand, result_dtype: str) -> Any:
    return b.convert(formula(b, *[as_dtype(b, x, countable(result_dtype)) for x in operands]), result_dtype)


def _scaled(formula: Formula, b: FoldingBuilder, x: Operand, y: Operand, alpha: Any = 1, *, result_dtype: str) -> Any:
    if not isinstance(alpha, int | float) or alpha != 1:
        y = _promoting(binary("mul"), b, y, alpha, result_dtype=result_dtype)
    return _promoting(formula, b, x, y, result_dtype=result_dtype)


@converter(*aten("signbit"))
def sign_bit(b: FoldingBuilder, x: Value) -> Any:
    is_float, integers = dtypes.is_float(x.dtype), f"int{dtypes.BITS[x.dtype]}"
    return b.less(b.bit_cast(x, dtype=integers) if is_float else b.convert(x, countable(x.dtype)), 0)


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
    **UNARY,
    "log2": lambda b, x: b.div(b.log(x), math.log(2)),
    "log10": lambda b, x: b.div(b.log(x), math.log(10)),
    "exp2": lambda b, x: b.pow(2.0, x),
    "sign": lambda b, x: b.sub(b.convert(b.less(0, x), x.dtype), b.convert(b.less(x, 0), x.dtype)),  # 0 for a NaN.
}
_BINARY: dict[str, Formula] = {
    "mul.Tensor|Scalar": binary("mul"),
    "div.Tensor|Scalar": binary("div"),
    "true_divide.Tensor|Scalar": binary("div"),
    "floor_divide.default|Scalar": _dividing(floor_divide),
    "remainder.Tensor|Scalar|Scalar_Tensor": _dividing(binary("mod")),
    "fmod.Tensor|Scalar": _dividing(binary("mod", fmod=True)),
    "pow.Tensor_Tensor|Scalar": binary("pow"),
    "atan2": binary("atan2"),
    "hypot": formulas.hypot,
    "copysign.Tensor|Scalar": lambda b, x, y: b.where(sign_bit(b, y), b.neg(b.abs(x)), b.abs(x)),
    **dict.fromkeys(("maximum", "max.other", "clamp_min.default|Tensor"), binary("maximum")),
    **dict.fromkeys(("minimum", "min.other", "clamp_max.default|Tensor"), binary("minimum")),
    "fmax": lambda b, x, y: b.where(b.logical_or(b.less(x, y), b.logical_not(b.equal(x, x))), y, x),
    "fmin": lambda b, x, y: b.where(b.logical_or(b.less(y, x), b.logical_not(b.equal(x, x))), y, x),
}
_POWERS: dict[float, Formula] = {0.5: _UNARY["sqrt"], -0.5: _UNARY["rsqrt"], -1: _UNARY["reciprocal"]}

for _name, _formula in (_UNARY | _BINARY).items():
    converter(*aten(_name), in_float32=True)(partial(_promoting, _formula))
converter(*aten("add.Tensor|Scalar"), in_float32=True)(partial(_scaled, binary("add")))
converter(*aten("sub.Tensor|Scalar"), in_float32=True)(partial(_scaled, binary("sub")))


@converter(*aten("rsub.Tensor|Scalar"), in_float32=True)
def subtract_from(b: FoldingBuilder, x: Value, y: Operand, alpha: Any = 1, *, result_dtype: str) -> Any:
    return _scaled(binary("sub"), b, y, x, alpha, result_dtype=result_dtype)


@converter(*aten("div.Tensor_mode|Scalar_mode"), in_float32=True)
def divide(b: FoldingBuilder, x: Operand, y: Operand, rounding_mode: str | None, *, result_dtype: str) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ModelError(f"the rounding mode {rounding_mode!r} is not floor or trunc")
    formula = floor_divide if rounding_mode == "floor" else binary("div")
    quotient = _promoting(_dividing(formula), b, x, y, result_dtype=result_dtype)
    return UNARY["trunc"](b, quotient) if rounding_mode == "trunc" else quotient


@converter(*aten("pow.Tensor_Scalar"), in_float32=True)
def power(b: FoldingBuilder, x: Value, exponent: Any, *, result_dtype: str) -> Any:
    if dtypes.is_float(result_dtype) and isinstance(exponent, int | float) and exponent in _POWERS:
        return _promoting(_POWERS[exponent], b, x, result_dtype=result_dtype)
    return _promoting(binary("pow"), b, x, exponent, result_dtype=result_dtype)


@converter(*aten("clamp.default|Tensor", "clip.default|Tensor", "hardtanh"), in_float32=True)
def clamp(b: FoldingBuilder, x: Value, low: Operand | None, high: Operand | None, *, result_dtype: str) -> Any:
    for op, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else _promoting(binary(op), b, x, bound, result_dtype=result_dtype)
    return x


@converter(*aten("round.decimals"), in_float32=True)
def round_to_decimals(b: FoldingBuilder, x: Value, decimals: int) -> Any:
    there, back = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    return back(b.round(there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))
