"""Sizes that are worked out in floating point, such as `floor(height * 0.5)`, where rounding cannot change them.

A float is exact while it is a small enough integer over a power of two. The quotient of two such floats is rounded, but
never as far as the next integer, so its floor and its ceiling are still those of the fraction.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.frontends.open_sizes import NeedsFixedSizes, assume, most

LIMITS = {"float32": 1 << 23, "float64": 1 << 52}  # Of a numerator and a denominator. Their sum is still exact.
MAX_CONSTANT_DENOMINATOR = 1 << 10  # With more digits, as 0.1 has, only the smallest sizes would be within the limit.


class Ratio(NamedTuple):
    numerator: Any
    denominator: Any = 1  # Positive.


def truncated(a: Any, b: Any) -> Any:
    """`a / b`, rounded towards zero."""
    return truncated(-a, -b) if not assume(b > 0) and b else most(a, 0) // b - most(-a, 0) // b


def on_floats(op: str, operands: list[Any], dtype: str) -> Any:
    """A `Ratio`, or an integer if `op` rounds to one. The operands are those, open sizes and floats."""
    ratios = [_ratio(x, dtype) for x in operands]
    match op, ratios:
        case "floor", [(a, b)]:
            return a // b
        case "ceil", [(a, b)]:
            return -(-a // b)
        case "trunc", [(a, b)]:
            return truncated(a, b)
    if all(isinstance(b, int) and b.bit_count() == 1 for _, b in ratios):
        match op, ratios:
            case "cast", [ratio]:
                return ratio
            case "neg", [(a, b)]:
                return Ratio(-a, b)
            case "add" | "sub", [(a, b), (c, d)]:
                common = max(b, d)
                return _ratio(Ratio(a * (common // b) + c * (common // d) * (1 if op == "add" else -1), common), dtype)
            case "mul", [(a, b), (c, d)]:
                return _ratio(Ratio(a * c, b * d), dtype)
            case "div", [(a, b), (c, d)] if assume(c > 0):
                return _ratio(Ratio(a * d, b * c), dtype)
    raise NeedsFixedSizes(f"it computes a size in floating point, with {op}")


def _ratio(x: Any, dtype: str) -> Ratio:
    ratio = x if isinstance(x, Ratio) else Ratio(*x.as_integer_ratio()) if isinstance(x, float) else Ratio(x)
    if dtype not in LIMITS or (isinstance(x, float) and ratio.denominator > MAX_CONSTANT_DENOMINATOR):
        raise NeedsFixedSizes(f"it computes a size from {x} in {dtype}, which rounds")
    if not all(assume(part <= LIMITS[dtype]) and assume(part >= -LIMITS[dtype]) for part in ratio):
        raise NeedsFixedSizes(f"it computes a size that is too large for {dtype}")
    return ratio
