"""Resizing an axis whose size is dynamic. The model works out its positions and weights as it runs, in integers."""

from __future__ import annotations

from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.repeating import clamped_gather, repeated
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, assume, is_symbolic, least, most
from tilewright.relay_like import Value
from tilewright.te.index import as_index

MAX_DENOMINATOR = 4096  # Of the fraction that a scale is taken for.


class _Line(NamedTuple):
    """Element `i` of the result lies at `(slope * i + offset) / divisor` in the input."""

    slope: int
    offset: int
    divisor: int


def resize_dynamic_axis(
    b: FoldingBuilder, x: Value, axis: int, new: Any, by: float | None, transformation: str, method: str | float | None
) -> Any:
    """To the size `new`, or else by a scale. The `method` is a rounding, a cubic's coefficient, or None for linear."""
    old, scale = shape_of(x)[axis], None if by is None else Fraction(by).limit_denominator(MAX_DENOMINATOR)
    if scale is not None and float(scale) != by:
        raise NeedsFixedSizes(f"the scale {by} is not a simple fraction")
    new = old * scale.numerator // scale.denominator if new is None and scale else new
    line = _line(transformation, old, new, scale)
    if isinstance(method, str):
        return _nearest(b, x, axis, new, line, method)
    return _interpolated(b, x, axis, new, line, method)


def _line(transformation: str, old: int, new: int, scale: Fraction | None) -> _Line:
    if not (assume(old > 0) and assume(new >= 0)):
        raise NeedsFixedSizes(f"{old} elements cannot be resized to {new}")
    factor = (as_index(new) // as_index(old)).value
    whole = factor and as_index(new - factor * old) == 0
    up, down = scale.as_integer_ratio() if scale else (factor or 1, 1) if whole else (most(new, 1), old)
    match transformation:
        case "half_pixel":
            return _Line(2 * down, down - up, 2 * up)
        case "half_pixel_symmetric":
            return _Line(2 * down, down - up + old * up - new * down, 2 * up)
        case "pytorch_half_pixel":
            return _Line(2 * down, (down - up) * least(most(new - 1, 0), 1), 2 * up)
        case "align_corners":
            return _Line(old - 1, 0, most(new - 1, 1))
        case "asymmetric":
            return _Line(down, 0, up)
        case "tf_half_pixel_for_nn":
            return _Line(2 * down, down, 2 * up)
    raise NeedsFixedSizes(f"it resizes a dynamic dimension by {transformation}")


def _nearest(b: FoldingBuilder, x: Value, axis: int, new: int, line: _Line, rounding: str) -> Any:
    slope, offset, divisor = (2 * each for each in line)
    if rounding == "floor_unless_shrinking":
        rounding = "ceil" if slope > divisor else "floor"
    half = line.divisor
    offset += {"floor": 0, "ceil": divisor - 1, "round_prefer_ceil": half, "round_prefer_floor": half - 1}[rounding]
    repeats = not is_symbolic((slope, offset, divisor)) and 0 <= offset < slope and divisor % slope == 0
    if repeats and as_index(new) == as_index(shape_of(x)[axis] * (divisor // slope)):
        return repeated(b, x, axis, divisor // slope)
    # Division rounds a negative position up, but that is clamped to 0 either way.
    return clamped_gather(b, x, axis, b.div(b.add(b.mul(b.positions(new), slope), offset), divisor))


def _interpolated(
    b: FoldingBuilder, x: Value, axis: int, new: int, line: _Line, cubic_coefficient: float | None
) -> Any:
    # No position lies before -1, so these are not negative, and their quotient is a floor.
    shifted = b.add(b.mul(b.positions(new), line.slope), line.offset + line.divisor)
    after = b.div(shifted, line.divisor)
    part = b.div(b.convert(b.sub(shifted, b.mul(after, line.divisor)), x.dtype), line.divisor)
    part = b.reshape(part, shape=(new, *[1] * (x.type.rank - 1 - axis)))
    rest = b.sub(1.0, part)
    if (a := cubic_coefficient) is None:
        weights = {-1: rest, 0: part}
    else:

        def near(distance: Value) -> Any:
            return b.add(b.mul(b.sub(b.mul(distance, a + 2), a + 3), b.mul(distance, distance)), 1.0)

        far = b.mul(b.mul(part, rest), float(a))
        weights = {-2: b.mul(far, rest), -1: near(part), 0: near(rest), 1: b.mul(far, part)}
    return reduce(b.add, [b.mul(clamped_gather(b, x, axis, b.add(after, tap)), by) for tap, by in weights.items()])
