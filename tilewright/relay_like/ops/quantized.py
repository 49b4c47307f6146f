"""Operators between real numbers and quantised ones, which stand for `(q - zero) * scale`.

Scales and zero points are operands that broadcast, so one number is per tensor and a vector is per channel. A result
has the dtype of its zero point, and is held between `low` and `high`, by default the ends of that dtype.
docs/reference/quantization.md defines each `rounding`.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops import fixed_point
from tilewright.relay_like.ops.broadcasting import map_elements
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_flag, check_one_of, to_integers
from tilewright.relay_like.registry import Trait, operator

Limit: TypeAlias = int | None

BYTES = ("int8", "uint8")
QUANTIZED = (*BYTES, "int16", "uint16")
ADD_HEADROOM = 20  # Bits by which TFLite lifts the operands of an addition before it scales them.
_ONES = 1.5 * 2**23  # Around this float32, the last bit is worth 1.


@operator(traits=Trait.ELEMENTWISE | Trait.QUANTIZED)
def quantize(
    x: te.Tensor,
    scale: te.Tensor,
    zero: te.Tensor,
    *,
    rounding: str = "half_even",
    low: Limit = None,
    high: Limit = None,
) -> te.Tensor:
    """`round(x / scale) + zero`, in float32. NaN gives `low`."""
    check_choice("rounding", rounding, ("half_even", "half_away"))
    check_one_of(("float32",), x=x, scale=scale)
    steps = map_elements("steps", te.div, x, scale)
    return _rounded("quantize", steps, zero, limits(zero.dtype, low, high), away=rounding == "half_away")


@operator(traits=Trait.ELEMENTWISE | Trait.QUANTIZED)
def dequantize(x: te.Tensor, scale: te.Tensor, zero: te.Tensor) -> te.Tensor:
    """`(x - zero) * scale`, in float32."""
    check_one_of((*QUANTIZED, "int32"), x=x)
    check_one_of(("float32",), scale=scale)
    check_dtypes("integers", x, zero)
    return map_elements("dequantize", lambda q, step: q.astype("float32") * step, _centred(x, zero), scale)


@operator(traits=Trait.ELEMENTWISE | Trait.QUANTIZED)
def requantize(
    x: te.Tensor, scale: te.Tensor, zero: te.Tensor, *, rounding: str, low: Limit = None, high: Limit = None
) -> te.Tensor:
    """`round(x * scale) + zero`, for sums in int32 and a scale in float64."""
    check_choice("rounding", rounding, ("float32", "once", "twice"))
    check_one_of(("int32",), x=x)
    check_one_of(("float64",), scale=scale)
    ends = limits(zero.dtype, low, high)
    if rounding == "twice":
        return _saturated("requantize", fixed_point.scaled(x, scale), zero, ends)
    dtype = "float32" if rounding == "float32" else "float64"
    steps = map_elements("steps", lambda total, by: total.astype(dtype) * by, x, _as(scale, dtype))
    return _rounded("requantize", steps, zero, ends, away=rounding == "once")


@operator(traits=Trait.ELEMENTWISE | Trait.QUANTIZED)
def rescale(x: te.Tensor, scale: te.Tensor) -> te.Tensor:
    """`x * scale` in int32, rounded twice: a step inside TFLite's fixed-point formulas."""
    check_one_of(("int32",), x=x)
    check_one_of(("float64",), scale=scale)
    return fixed_point.scaled(x, scale)


@operator(traits=Trait.ELEMENTWISE | Trait.QUANTIZED)
def quantized_add(
    a: te.Tensor,
    a_scale: te.Tensor,
    a_zero: te.Tensor,
    b: te.Tensor,
    b_scale: te.Tensor,
    b_zero: te.Tensor,
    scale: te.Tensor,
    zero: te.Tensor,
    *,
    rounding: str,
    subtract: bool = False,
    low: Limit = None,
    high: Limit = None,
) -> te.Tensor:
    """The sum or the difference of two quantised tensors, at a third scale. In float32 they may be int32."""
    check_choice("rounding", rounding, ("float32", "twice"))
    check_flag("subtract", subtract)
    check_one_of((*BYTES, "int32") if rounding == "float32" else BYTES, a=a, b=b)
    check_one_of(("float32",), a_scale=a_scale, b_scale=b_scale, scale=scale)
    check_dtypes("integers", a, a_zero)
    check_dtypes("integers", b, b_zero)
    operands, ends = [(_centred(a, a_zero), a_scale), (_centred(b, b_zero), b_scale)], limits(zero.dtype, low, high)

    def combined(first: te.Tensor, second: te.Tensor) -> te.Tensor:
        return map_elements("sum", lambda x, y: x - y if subtract else x + y, first, second)

    if rounding == "float32":
        terms = [
            map_elements("term", lambda q, by: q.astype("float32") * by, x, map_elements("ratio", te.div, own, scale))
            for x, own in operands
        ]
        return _rounded("quantized_add", combined(*terms), zero, ends, away=False)
    # Both operands go to a scale that is fine enough for either, and leaves room for their sum.
    common = map_elements("common", lambda x, y: 2 * te.max(x, y).astype("float64"), a_scale, b_scale)
    terms = [
        fixed_point.scaled(
            map_elements("lifted", lambda q: q << ADD_HEADROOM, x),
            map_elements("ratio", lambda own, to: own.astype("float64") / to, own, common),
            below_one=True,
        )
        for x, own in operands
    ]
    back = map_elements("ratio", lambda own, to: own / (to.astype("float64") * 2.0**ADD_HEADROOM), common, scale)
    return _saturated("quantized_add", fixed_point.scaled(combined(*terms), back), zero, ends)


def limits(dtype: str, low: Limit, high: Limit) -> tuple[int, int]:
    if dtype not in QUANTIZED:
        raise ModelError(f"the zero point is {dtype}, not one of {', '.join(QUANTIZED)}")
    least, most = dtypes.integer_range(dtype)
    low, high = to_integers("the limits", (least if low is None else low, most if high is None else high))
    if not least <= low <= high <= most:
        raise ModelError(f"the limits {low} and {high} are no range of {dtype}")
    return low, high


def _as(x: te.Tensor, dtype: str) -> te.Tensor:
    """A stage of its own, so that a constant is converted at compile time."""
    return x if x.dtype == dtype else map_elements("converted", lambda value: value.astype(dtype), x)


def _centred(x: te.Tensor, zero: te.Tensor) -> te.Tensor:
    return map_elements("centred", lambda q, z: q.astype("int32") - z, x, _as(zero, "int32"))


def _saturated(name: str, steps: te.Tensor, zero: te.Tensor, ends: tuple[int, int]) -> te.Tensor:
    return map_elements(name, lambda value, z: clamp(value, z, *ends).astype(zero.dtype), steps, _as(zero, "int32"))


def _rounded(name: str, steps: te.Tensor, zero: te.Tensor, ends: tuple[int, int], *, away: bool) -> te.Tensor:
    bounds = [map_elements("bound", lambda z, end=end: end - z.astype(steps.dtype), zero) for end in ends]
    operands = steps, *bounds, _as(zero, "int32")
    return map_elements(name, lambda *each: round_between(*each, away=away).astype(zero.dtype), *operands)


def clamp(value: te.Expr, zero: te.Expr, low: Any, high: Any) -> Any:
    return te.min(te.max(value + zero, low), high)


def round_between(value: te.Expr, least: te.Expr, most: te.Expr, zero: te.Expr, *, away: bool) -> Any:
    """Clamping comes first, so that the conversion to an integer needs no checks of its own."""
    value = te.select(value > least, value, least)
    value = te.select(value < most, value, most)
    if away:
        almost_half = float(np.nextafter(*np.array([0.5, 0], value.dtype)))
        value = te.trunc(value + te.select(value < 0, te.const(-almost_half, value.dtype), almost_half))
    # The addition rounds halves to even, and leaves the integer in the low bits.
    return te.reinterpret(value.astype("float32") + _ONES, "int32") + zero
