"""The fixed-point arithmetic of TFLite's reference kernels, on int32, to the bit."""

from __future__ import annotations

from typing import Any

from tilewright import te
from tilewright.relay_like.ops.broadcasting import map_elements

MAX_LEFT_SHIFT = 30


def high_product(a: te.Expr, b: te.Expr) -> te.Expr:
    """`a * b / 2**31`, with halves rounded up. The two must not both be the lowest int32."""
    return ((a.astype("int64") * b.astype("int64") + (1 << 30)) >> 31).astype("int32")


def shift_right(x: te.Expr, count: te.Expr, mask: te.Expr) -> te.Expr:
    """`x / 2**count`, with halves rounded away from zero. `mask` is `2**count - 1`."""
    return (x >> count) + ((x & mask) > (mask >> 1) - (x >> 31)).astype("int32")


def scaled(x: te.Tensor, scale: te.Tensor, *, below_one: bool = False) -> te.Tensor:
    """`x * scale`, for a positive float64 scale, which is first rounded to `multiplier * 2**(exponent - 31)`.

    The parts of the scale are stages of their own, and so are worked out at compile time if it is constant.
    """
    multiplier, exponent = (map_elements("part", lambda value, n=n: _split(value)[n], scale) for n in (0, 1))
    right = map_elements("right", lambda e: te.max(-e, 0), exponent)
    mask = map_elements("mask", lambda count: (te.const(1, "int32") << count) - 1, right)
    if not below_one:
        x = map_elements("lifted", te.Expr.__mul__, x, map_elements("left", _power_of_two, exponent))
    return map_elements(
        "scaled", lambda value, by, *rest: shift_right(high_product(value, by), *rest), x, multiplier, right, mask
    )


def _power_of_two(exponent: te.Expr) -> Any:
    return te.const(1, "int32") << te.min(te.max(exponent, 0), MAX_LEFT_SHIFT)


def _split(scale: te.Expr) -> tuple[te.Expr, te.Expr]:
    """A multiplier from 2**30 up to 2**31, and an exponent. A scale too small to leave any bit gives zeros."""
    # Rounding the bits as one number carries from the fraction into the exponent.
    bits = (te.reinterpret(scale, "int64") + (1 << 21)) >> 22
    multiplier, exponent = (bits & (1 << 30) - 1) | 1 << 30, (bits >> 30) - 1022
    vanishes = exponent < -31
    return te.select(vanishes, 0, multiplier).astype("int32"), te.select(vanishes, 0, exponent).astype("int32")
