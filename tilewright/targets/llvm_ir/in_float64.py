"""sin, cos, pow and the remainder of float32s, on any number of lanes, by way of float64.

The spare bits make the products in each range reduction exact, also without a fused multiply-add. The coefficients are
minimax fits of the relative error. sin and cos are within 1 ulp and pow within 0.6, and the remainder is exact. The
special cases are those of C, whose library gets the rare arguments that even float64 cannot reduce.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.targets.llvm_ir.assembler import PASSING_ODDS, Assembler, Value
from tilewright.targets.llvm_ir.transcendentals import clamp, polynomial, split_exponent, with_log_edges

_ROUNDER = 1.5 * 2**52  # Adding this to a small float leaves the nearest integer in the low bits of the sum.
_LARGE_ANGLE = 2.0**24
# pi in two parts. The first has 29 bits, so its product with the quarter turns of a smaller angle is exact.
_PI_HIGH = math.floor(math.pi * 2**27) / 2**27
_PI_LOW = math.pi - _PI_HIGH + 1.2246467991473532e-16  # The last is what math.pi lacks.
_LARGE_QUOTIENT = 2.0**28  # A smaller one is never rounded up to an integer, and its product with a float32 is exact.
_LARGE_EXPONENT = 200.0  # Of 2. Beyond it on either side, a float32 is 0 or infinity.

# sin(x) / x in x**2, for |x| <= pi / 2.
_SIN = (
    0.99999999997885, -0.1666666660882, 0.0083333307203477, -0.00019840832796892, 2.7523969735876e-06,
    -2.3868322929221e-08,
)  # fmt: skip
# log2(m) / s in s**2, where s = (m - 1) / (m + 1) and sqrt(1/2) <= m <= sqrt(2).
_LOG2 = (2.8853900817901, 0.96179667334344, 0.57708358464099, 0.41167273928292, 0.34072971632817)
# 2**x, for |x| <= 1 / 2.
_EXP2 = (
    1.0, 0.69314718072845, 0.24022651198157, 0.055504103534262, 0.0096180272537362, 0.0013333922581684,
    0.00015469291125885, 1.5201917311121e-05,
)  # fmt: skip


def sin(asm: Assembler, x: Value) -> Value:
    return _sine(asm, "sin", x, 0.0)


def cos(asm: Assembler, x: Value) -> Value:
    return _sine(asm, "cos", x, 0.5)


def _sine(asm: Assembler, name: str, x: Value, phase: float) -> Value:
    """sin(x + phase * pi) = (-1)**n * sin(r), where r = x - (n - phase) * pi is small."""
    wide = _widened(asm, x)
    if phase:
        shifted = asm.binary("fadd", asm.intrinsic("fmuladd", wide, 1 / math.pi, phase), _ROUNDER)
        turns = asm.binary("fsub", asm.binary("fsub", shifted, _ROUNDER), phase)
    else:
        shifted = asm.intrinsic("fmuladd", wide, 1 / math.pi, _ROUNDER)
        turns = asm.binary("fsub", shifted, _ROUNDER)
    r = asm.intrinsic("fmuladd", turns, -_PI_LOW, asm.intrinsic("fmuladd", turns, -_PI_HIGH, wide))
    sine = asm.binary("fmul", r, polynomial(asm, asm.binary("fmul", r, r), _SIN))
    sign = asm.binary("shl", asm.convert("bitcast", shifted, "int64"), 63)
    signed = asm.convert("bitcast", asm.binary("xor", asm.convert("bitcast", sine, "int64"), sign), "float64")
    large = asm.binary("fcmp ogt", asm.intrinsic("fabs", x), _LARGE_ANGLE)
    return _unless(asm, large, lambda: asm.intrinsic(name, x), _narrowed(asm, signed))


def power(asm: Assembler, x: Value, y: Value) -> Value:
    x, y = asm.alike(x, y)
    size = asm.intrinsic("fabs", x)
    result = _exp2(asm, asm.binary("fmul", _log2(asm, size), _widened(asm, y)))
    trivial = asm.binary("or", asm.binary("fcmp oeq", size, 1.0), asm.binary("fcmp oeq", y, 0.0))
    result = asm.select(trivial, 1.0, result)
    fractional = _is_fractional(asm, y)
    odd = asm.binary("xor", fractional, _is_fractional(asm, asm.binary("fmul", y, 0.5)))
    odd = asm.binary("and", odd, asm.binary("fcmp oge", asm.intrinsic("fabs", y), 1.0))  # Half a denormal may be 0.
    negative = asm.binary("and", asm.binary("fcmp olt", x, 0.0), asm.binary("fcmp ogt", x, -math.inf))
    result = asm.select(odd, asm.intrinsic("copysign", result, x), result)
    return asm.select(asm.binary("and", negative, fractional), math.nan, result)


def _log2(asm: Assembler, x: Value) -> Value:
    """Of a float32, as a float64."""
    mantissa, n = split_exponent(asm, x)
    m = _widened(asm, mantissa)
    s = asm.binary("fdiv", asm.binary("fsub", m, 1.0), asm.binary("fadd", m, 1.0))
    series = polynomial(asm, asm.binary("fmul", s, s), _LOG2)
    return asm.intrinsic("fmuladd", s, series, _widened(asm, with_log_edges(asm, x, n)))


def _exp2(asm: Assembler, x: Value) -> Value:
    """Of a float64, as a float32."""
    x, rounder = clamp(asm, x, -_LARGE_EXPONENT, _LARGE_EXPONENT), _ROUNDER + 1023  # With the bias of an exponent.
    shifted = asm.binary("fadd", x, rounder)
    r = asm.binary("fsub", x, asm.binary("fsub", shifted, rounder))
    scale = asm.convert("bitcast", asm.binary("shl", asm.convert("bitcast", shifted, "int64"), 52), "float64")
    return _narrowed(asm, asm.binary("fmul", polynomial(asm, r, _EXP2), scale))


def _is_fractional(asm: Assembler, x: Value) -> Value:
    """True of NaN, and false of the infinities."""
    return asm.binary("fcmp une", asm.intrinsic("trunc", x), x)


def truncmod(asm: Assembler, a: Value, b: Value) -> Value:
    a, b = asm.alike(a, b)
    dividend, divisor = (_widened(asm, asm.intrinsic("fabs", each)) for each in (a, b))
    quotient = asm.intrinsic("trunc", asm.binary("fdiv", dividend, divisor))
    size = _narrowed(asm, asm.binary("fsub", dividend, asm.binary("fmul", quotient, divisor)))
    large = asm.binary(
        "or", asm.binary("fcmp oge", quotient, _LARGE_QUOTIENT), asm.binary("fcmp oeq", divisor, math.inf)
    )
    return _unless(asm, large, lambda: asm.binary("frem", a, b), asm.intrinsic("copysign", size, a))


def _unless(asm: Assembler, rare: Value, from_library: Callable[[], Value], usual: Value) -> Value:
    """The other lanes keep their `usual` value, so that no result depends on its neighbours."""
    none = asm.binary("xor", asm.any_lane(rare), True)
    result: Value = asm.branch(none, lambda: usual, lambda: asm.select(rare, from_library(), usual), PASSING_ODDS)
    return result


def _widened(asm: Assembler, x: Value) -> Value:
    return asm.convert("fpext", x, "float64")


def _narrowed(asm: Assembler, x: Value) -> Value:
    return asm.convert("fptrunc", x, "float32")


FLOAT32: dict[str, Callable[..., Value]] = {"sin": sin, "cos": cos, "pow": power, "truncmod": truncmod}
