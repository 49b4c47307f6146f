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


def _unary(name: str, kind: Kind, function: Callable[[te.Expr], Any], traits: Trait = Trait.NONE) -> None:
    def define(x: te.Tensor) -> te.Tensor:
        return _apply(name, kind, function, x)

    define.__name__ = name
    operator(traits=Trait.ELEMENTWISE | traits)(define)


def _binary(name: str, kind: Kind, function: Callable[[te.Expr, te.Expr], Any], traits: Trait = Trait.NONE) -> None:
    def define(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return _apply(name, kind, function, a, b)

    define.__name__ = name
    operator(traits=Trait.ELEMENTWISE | traits)(define)


def _in_float32(function: Callable[..., te.Expr]) -> Callable[..., te.Expr]:
    return lambda *values: function(*map(widen, values)).astype(values[0].dtype)


def _sign(x: te.Expr) -> te.Expr:
    """-1, 0 or 1. A NaN stays one."""
    return te.select(x > 0, 1, x if x.dtype.startswith("uint") else te.select(x < 0, -1, x))


# The operators without attributes: each with the dtypes that it takes, and its formula for one element.
_unary("neg", "numbers", lambda x: -x)
_unary("abs", "numbers", te.abs)
_unary("relu", "numbers", lambda x: te.max(x, 0))
_unary("exp", "floats", te.exp)
_unary("log", "floats", te.log)
_unary("sqrt", "floats", te.sqrt)
_unary("erf", "floats", te.erf)
_unary("tanh", "floats", te.tanh)
_unary("sin", "floats", te.sin)
_unary("cos", "floats", te.cos)
_unary("sigmoid", "floats", _in_float32(te.sigmoid))
_unary("asin", "floats", _in_float32(inverses.asin))
_unary("acos", "floats", _in_float32(inverses.acos))
_unary("atan", "floats", _in_float32(inverses.atan))
_unary("asinh", "floats", _in_float32(inverses.asinh))
_unary("acosh", "floats", _in_float32(inverses.acosh))
_unary("atanh", "floats", _in_float32(inverses.atanh))
_unary("floor", "numbers", te.floor, Trait.DISCONTINUOUS)
_unary("ceil", "numbers", te.ceil, Trait.DISCONTINUOUS)
_unary("round", "numbers", te.round, Trait.DISCONTINUOUS)  # To the nearest integer, and halves to the even one.
_unary("sign", "numbers", _sign, Trait.DISCONTINUOUS)
_unary("is_nan", "floats", te.isnan, Trait.IGNORES_ROUNDING)
_unary("is_inf", "floats", te.isinf, Trait.IGNORES_ROUNDING)
_unary("logical_not", "bools", lambda x: ~x)

_binary("add", "numbers", lambda a, b: a + b)
_binary("sub", "numbers", lambda a, b: a - b)
_binary("mul", "numbers", lambda a, b: a * b)
_binary("div", "numbers", te.div)  # The quotient of integers is rounded towards zero.
_binary("minimum", "numbers", te.min)  # NaN if either is, as for the maximum.
_binary("maximum", "numbers", te.max)
_binary("equal", "anything", lambda a, b: a == b, Trait.COMPARISON)
_binary("less", "numbers", lambda a, b: a < b, Trait.COMPARISON)
_binary("less_equal", "numbers", lambda a, b: a <= b, Trait.COMPARISON)
_binary("logical_and", "bools", lambda a, b: a & b)
_binary("logical_or", "bools", lambda a, b: a | b)
_binary("logical_xor", "bools", lambda a, b: a ^ b)


@operator(traits=Trait.ELEMENTWISE)
def atan2(y: te.Tensor, x: te.Tensor) -> te.Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return _apply("atan2", "floats", _in_float32(inverses.atan2), y, x)


@operator(traits=Trait.ELEMENTWISE)
def gelu(x: te.Tensor, *, approximate: str = "none") -> te.Tensor:
    check_choice("approximate", approximate, ("none", "tanh"))

    def element(value: te.Expr) -> te.Expr:
        if approximate == "tanh":
            curve = te.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3))
        else:
            curve = te.erf(value * math.sqrt(0.5))
        return 0.5 * value * (1 + curve)

    return _apply("gelu", "floats", _in_float32(element), x)


@operator(traits=Trait.ELEMENTWISE)
def cast(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """Floats become integers by rounding towards zero and saturating; integers wrap; all but zero is true."""
    return map_elements("cast", lambda value: value.astype(dtype), x)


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
def where(condition: te.Tensor, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    check_dtypes("anything", a, b)
    return map_elements("where", te.select, condition, a, b)
