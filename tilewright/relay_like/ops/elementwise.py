"""Operators whose result at an index depends only on their operands at that index. Operands broadcast as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops import inverses
from tilewright.relay_like.ops.broadcasting import map_elements
from tilewright.relay_like.ops.checks import Kind, check_choice, check_dtypes, check_flag
from tilewright.relay_like.ops.stages import widen
from tilewright.relay_like.registry import Trait, operator


def _apply(name: str, kind: Kind, function: Callable[..., Any], *operands: te.Tensor) -> te.Tensor:
    check_dtypes(kind, *operands)
    return map_elements(name, function, *operands)


@operator(traits=Trait.ELEMENTWISE)
def neg(x: te.Tensor) -> te.Tensor:
    return _apply("neg", "numbers", lambda value: -value, x)


@operator(traits=Trait.ELEMENTWISE)
def abs_(x: te.Tensor) -> te.Tensor:
    return _apply("abs", "numbers", te.abs, x)


@operator(traits=Trait.ELEMENTWISE)
def exp(x: te.Tensor) -> te.Tensor:
    return _apply("exp", "floats", te.exp, x)


@operator(traits=Trait.ELEMENTWISE)
def log(x: te.Tensor) -> te.Tensor:
    return _apply("log", "floats", te.log, x)


@operator(traits=Trait.ELEMENTWISE)
def sqrt(x: te.Tensor) -> te.Tensor:
    return _apply("sqrt", "floats", te.sqrt, x)


@operator(traits=Trait.ELEMENTWISE)
def erf(x: te.Tensor) -> te.Tensor:
    return _apply("erf", "floats", te.erf, x)


@operator(traits=Trait.ELEMENTWISE)
def tanh(x: te.Tensor) -> te.Tensor:
    return _apply("tanh", "floats", te.tanh, x)


@operator(traits=Trait.ELEMENTWISE)
def sin(x: te.Tensor) -> te.Tensor:
    return _apply("sin", "floats", te.sin, x)


@operator(traits=Trait.ELEMENTWISE)
def cos(x: te.Tensor) -> te.Tensor:
    return _apply("cos", "floats", te.cos, x)


def _in_float32(function: Callable[..., te.Expr], *operands: te.Tensor) -> te.Tensor:
    dtype = operands[0].dtype
    return _apply(function.__name__, "floats", lambda *x: function(*map(widen, x)).astype(dtype), *operands)


@operator(traits=Trait.ELEMENTWISE)
def asin(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.asin, x)


@operator(traits=Trait.ELEMENTWISE)
def acos(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.acos, x)


@operator(traits=Trait.ELEMENTWISE)
def atan(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.atan, x)


@operator(traits=Trait.ELEMENTWISE)
def asinh(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.asinh, x)


@operator(traits=Trait.ELEMENTWISE)
def acosh(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.acosh, x)


@operator(traits=Trait.ELEMENTWISE)
def atanh(x: te.Tensor) -> te.Tensor:
    return _in_float32(inverses.atanh, x)


@operator(traits=Trait.ELEMENTWISE)
def atan2(y: te.Tensor, x: te.Tensor) -> te.Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return _in_float32(inverses.atan2, y, x)


@operator(traits=Trait.ELEMENTWISE)
def sigmoid(x: te.Tensor) -> te.Tensor:
    return _apply("sigmoid", "floats", lambda value: te.sigmoid(widen(value)).astype(x.dtype), x)


@operator(traits=Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def floor(x: te.Tensor) -> te.Tensor:
    return _apply("floor", "numbers", te.floor, x)


@operator(traits=Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def ceil(x: te.Tensor) -> te.Tensor:
    return _apply("ceil", "numbers", te.ceil, x)


@operator(traits=Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def round_(x: te.Tensor) -> te.Tensor:
    """To the nearest integer, and halves to the even one."""
    return _apply("round", "numbers", te.round, x)


@operator(traits=Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def sign(x: te.Tensor) -> te.Tensor:
    """-1, 0 or 1. A NaN stays one."""

    def element(value: te.Expr) -> te.Expr:
        otherwise = value if x.dtype.startswith("uint") else te.select(value < 0, -1, value)
        return te.select(value > 0, 1, otherwise)

    return _apply("sign", "numbers", element, x)


@operator(traits=Trait.ELEMENTWISE | Trait.IGNORES_ROUNDING)
def is_nan(x: te.Tensor) -> te.Tensor:
    return _apply("is_nan", "floats", te.isnan, x)


@operator(traits=Trait.ELEMENTWISE | Trait.IGNORES_ROUNDING)
def is_inf(x: te.Tensor) -> te.Tensor:
    return _apply("is_inf", "floats", te.isinf, x)


@operator(traits=Trait.ELEMENTWISE)
def relu(x: te.Tensor) -> te.Tensor:
    return _apply("relu", "numbers", lambda value: te.max(value, 0), x)


@operator(traits=Trait.ELEMENTWISE)
def logical_not(x: te.Tensor) -> te.Tensor:
    return _apply("logical_not", "bools", lambda value: ~value, x)


@operator(traits=Trait.ELEMENTWISE)
def gelu(x: te.Tensor, *, approximate: str = "none") -> te.Tensor:
    check_choice("approximate", approximate, ("none", "tanh"))

    def element(value: te.Expr) -> te.Expr:
        value = widen(value)
        if approximate == "tanh":
            curve = te.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3))
        else:
            curve = te.erf(value * math.sqrt(0.5))
        return (0.5 * value * (1 + curve)).astype(x.dtype)

    return _apply("gelu", "floats", element, x)


@operator(traits=Trait.ELEMENTWISE)
def cast(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """Floats become integers by rounding towards zero and saturating; integers wrap; all but zero is true."""
    return map_elements("cast", lambda value: value.astype(dtype), x)


@operator(traits=Trait.ELEMENTWISE)
def add(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("add", "numbers", lambda x, y: x + y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def sub(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("sub", "numbers", lambda x, y: x - y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def mul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("mul", "numbers", lambda x, y: x * y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def div(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The quotient of integers is rounded towards zero."""
    return _apply("div", "numbers", te.div, a, b)


@operator(traits=Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def mod(a: te.Tensor, b: te.Tensor, *, fmod: bool = False) -> te.Tensor:
    """The remainder with the sign of `b`, as in Python, or with `fmod` that of `a`, as in C."""
    check_flag("fmod", fmod)
    return _apply("mod", "numbers", te.truncmod if fmod else te.floormod, a, b)


@operator(traits=Trait.ELEMENTWISE)
def pow_(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """For integers the power is exact unless it overflows, and a negative one is rounded towards zero."""
    return _apply("pow", "numbers", te.power if dtypes.is_float(a.dtype) else _integer_power, a, b)


def _integer_power(base: te.Expr, exponent: te.Expr) -> te.Expr:
    # A trip through float64 would lose the low bits of an int64. Past as many factors as the dtype has bits, only
    # the powers of -1, 0 and 1 still fit, and those depend on nothing but the exponent's parity.
    bits = dtypes.BITS[base.dtype]
    factors = te.select((exponent < 0) | (exponent > bits), bits + (exponent & 1), exponent)
    k = te.reduce_axis((0, bits + 1), "k")
    power = te.prod(te.select(k.astype(base.dtype) < factors, base, 1), axis=k)
    return te.select((exponent < 0) & (te.abs(base) != 1), 0, power)


@operator(traits=Trait.ELEMENTWISE)
def minimum(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """NaN if either is."""
    return _apply("minimum", "numbers", te.min, a, b)


@operator(traits=Trait.ELEMENTWISE)
def maximum(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """NaN if either is."""
    return _apply("maximum", "numbers", te.max, a, b)


@operator(traits=Trait.ELEMENTWISE | Trait.COMPARISON)
def equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("equal", "anything", lambda x, y: x == y, a, b)


@operator(traits=Trait.ELEMENTWISE | Trait.COMPARISON)
def less(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("less", "numbers", lambda x, y: x < y, a, b)


@operator(traits=Trait.ELEMENTWISE | Trait.COMPARISON)
def less_equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("less_equal", "numbers", lambda x, y: x <= y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def logical_and(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("logical_and", "bools", lambda x, y: x & y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def logical_or(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("logical_or", "bools", lambda x, y: x | y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def logical_xor(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return _apply("logical_xor", "bools", lambda x, y: x ^ y, a, b)


@operator(traits=Trait.ELEMENTWISE)
def where(condition: te.Tensor, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    check_dtypes("anything", a, b)
    return map_elements("where", te.select, condition, a, b)
