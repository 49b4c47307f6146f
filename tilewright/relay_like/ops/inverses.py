"""The inverse trigonometric and hyperbolic functions of one float32 or float64, in forms that nowhere cancel.

They are within a few units in the last place, and treat zeros, infinities and NaN as C does.
"""

from __future__ import annotations

import math

from tilewright import dtypes, te

_TAN_EIGHTH = math.tan(math.pi / 8)
_SERIES_TERMS = {"float32": 9, "float64": 20}  # Of atan's, for an argument of at most tan(pi / 8).
_LARGE = 2.0**28  # Beyond this, x * x + 1 is x * x even in float64.


def atan2(y: te.Expr, x: te.Expr) -> te.Expr:
    low, high = te.min(abs(x), abs(y)), te.max(abs(x), abs(y))
    angle = _atan_to_one(te.select(high == 0, 0, te.select(low == math.inf, 1, low / high)))
    angle = te.select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _signed(te.select(_has_sign(x), math.pi - angle, angle), y)


def atan(x: te.Expr) -> te.Expr:
    size = abs(x)
    angle = _atan_to_one(te.select(size > 1, 1 / size, size))
    return _signed(te.select(size > 1, math.pi / 2 - angle, angle), x)


def asin(x: te.Expr) -> te.Expr:
    return atan2(x, te.sqrt((1 - x) * (1 + x)))


def acos(x: te.Expr) -> te.Expr:
    return atan2(te.sqrt((1 - x) * (1 + x)), x)


def asinh(x: te.Expr) -> te.Expr:
    size = abs(x)
    return _signed(_log1p_or_doubled(size + size * size / (1 + te.sqrt(1 + size * size)), size), x)


def acosh(x: te.Expr) -> te.Expr:
    return te.select(x < 1, math.nan, _log1p_or_doubled(x - 1 + te.sqrt((x - 1) * (x + 1)), x))


def atanh(x: te.Expr) -> te.Expr:
    return _signed(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


def _atan_to_one(x: te.Expr) -> te.Expr:
    """For `x` from 0 to 1. Turning the larger angles back by pi / 4 makes the series converge quickly."""
    turned = x > _TAN_EIGHTH
    x = te.select(turned, (x - 1) / (x + 1), x)
    rest = te.const(0, x.dtype)
    for n in reversed(range(1, _SERIES_TERMS[x.dtype])):
        rest = (rest + (-1) ** n / (2 * n + 1)) * (x * x)
    angle = x + x * rest
    return te.select(turned, angle + math.pi / 4, angle)


def _log1p(x: te.Expr) -> te.Expr:
    # Kahan's correction: x / (rounded - 1) undoes the error of rounding 1 + x.
    rounded = 1 + x
    return te.select((rounded == 1) | (x == math.inf), x, te.log(rounded) * (x / (rounded - 1)))


def _log1p_or_doubled(excess: te.Expr, x: te.Expr) -> te.Expr:
    """log(1 + excess), or for a large `x`, whose square would overflow in the excess, log(2 x)."""
    return te.select(x > _LARGE, te.log(x) + math.log(2), _log1p(excess))


def _has_sign(x: te.Expr) -> te.Expr:
    """Unlike `x < 0`, this is true of -0.0."""
    return te.reinterpret(x, f"int{dtypes.BITS[x.dtype]}") < 0


def _signed(size: te.Expr, x: te.Expr) -> te.Expr:
    return te.select(_has_sign(x), -size, size)
