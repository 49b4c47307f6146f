"""Sizes that are worked out in floating point, such as `floor(height * 0.5)`, where rounding cannot change them.

A float is exact while it is a small enough integer over a power of two. The quotient of two such floats is rounded, but
never as far as the next integer, so its floor and its ceiling are still those of the fraction.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright.frontends.symbolic.integers import NeedsFixedSizes, assume, is_symbolic, most

LIMITS = {"float32": 1 << 23, "float64": 1 << 52}  # Of a numerator and a denominator. Their sum is still exact.
MAX_CONSTANT_DENOMINATOR = 1 << 10  # With more digits, as 0.1 has, only the smallest sizes would be within the limit.


@dataclass(frozen=True, eq=False)
class Ratio:
    numerator: Any
    denominator: Any = 1  # Positive.

    def __bool__(self) -> NoReturn:
        raise NeedsFixedSizes("it tests a float that follows from a dynamic dimension")

    def __eq__(self, other: object) -> bool:
        return bool(self)


def truncated(a: Any, b: Any) -> Any:
    """`a / b`, rounded towards zero."""
    return truncated(-a, -b) if not assume(b > 0) and b else most(a, 0) // b - most(-a, 0) // b


def on_floats(op: str, operands: list[Any], dtype: str) -> Any:
    """A `Ratio`, or an integer if `op` rounds to one. The operands are those, dynamic sizes and floats."""
    ratios = [(each.numerator, each.denominator) for each in (_ratio(x, dtype) for x in operands)]
    match op, ratios:
        case "floor", [(a, b)]:
            return a // b
        case "ceil", [(a, b)]:
            return -(-a // b)
        case "trunc", [(a, b)]:
            return truncated(a, b)
    if all(isinstance(b, int) and b.bit_count() == 1 for _, b in ratios):
        match op, ratios:
            case "cast", [(a, b)]:
                return Ratio(a, b)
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


def on_numbers(op: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Python's `function`, which is `op`, on numbers among which may be dynamic sizes and ratios."""
    has_ratio = any(isinstance(x, Ratio) for x in operands)
    makes_float = op in ("div", "cast") or any(isinstance(x, float) for x in operands)
    is_open = has_ratio or (makes_float and is_symbolic(operands))
    return on_floats(op, list(operands), "float64") if is_open else function(*operands)


def _ratio(x: Any, dtype: str) -> Ratio:
    ratio = x if isinstance(x, Ratio) else Ratio(*x.as_integer_ratio()) if isinstance(x, float) else Ratio(x)
    if dtype not in LIMITS or (isinstance(x, float) and ratio.denominator > MAX_CONSTANT_DENOMINATOR):
        raise NeedsFixedSizes(f"it computes a size from {x} in {dtype}, which rounds")
    if not all(
        assume(part <= LIMITS[dtype]) and assume(part >= -LIMITS[dtype])
        for part in (ratio.numerator, ratio.denominator)
    ):
        raise NeedsFixedSizes(f"it computes a size that is too large for {dtype}")
    return ratio
