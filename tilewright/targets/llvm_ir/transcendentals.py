"""exp, log, tanh and erf for float32, as branch-free polynomials that work on any number of lanes.

The coefficients are minimax fits of the relative error. Against float64, exp and log are within 2 ulp, and tanh
and erf within 8. NaN gives NaN, and infinities give the function's limits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.targets.llvm_ir.assembler import Assembler, Operand, Value, literal

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this to a small float leaves the nearest integer in the low bits of the sum, with the bias of two exponents.
_ROUNDER = 1.5 * 2**23 + 2 * 127
_EXPONENT_BITS, _SQRT_HALF_BITS = 0x7F800000, 0x3F3504F3

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.0013814559)  # |x| <= ln(2) / 2
# (log(1 + x) - x) / x**2, for sqrt(1/2) <= 1 + x <= sqrt(2).
_LOG = (-0.49999988, 0.33333325, -0.25001585, 0.20001987, -0.16609, 0.1418151, -0.13243394, 0.12906761, -0.076236926)
# tanh(x) / x as a ratio of polynomials in x**2, up to the x at which tanh rounds to 1.
_TANH = (
    (1.0, 0.13374476, 0.0034878128, 2.0481215e-05, 1.3177559e-08),
    (1.0, 0.4670779, 0.025847396, 0.0003272923, 7.7040613e-07),
    9.1,
)
# (erfc(x) ** (-1 / 16) - 1) / x, for 0 <= x <= 4. At _ERF_LIMIT the result has rounded to 1.
_ERF = (0.0705237, 0.04227533, 0.009290422, 0.00013676834, 0.00025897875, 7.6654935e-05, -1.782372e-05, 3.1263855e-06)
_ERF_LIMIT = 4.25


def exp(asm: Assembler, x: Value) -> Value:
    """exp(x) = 2**n * exp(r), where r = x - n ln 2 is small."""
    # From -104 down the result is 0. The scores that attention masks should not get there by underflow, which takes
    # some processors a hundred times as long. At -176 the halves of 2**n below are exactly 0.
    scales = x.lanes == 16 and "avx512f" in asm.features
    x = asm.select(asm.binary("fcmp ogt", x, 89.0), 89.0, x) if scales else clamp(asm, x, -176.0, 89.0)
    shifted = asm.intrinsic("fmuladd", x, 1 / math.log(2), _ROUNDER)
    n = asm.binary("fsub", shifted, _ROUNDER)
    r = asm.intrinsic("fmuladd", n, -_LN2_LOW, asm.intrinsic("fmuladd", n, -_LN2_HIGH, x))
    result = polynomial(asm, r, _EXP)
    if scales:  # One instruction multiplies by 2**n, with the same rounding.
        wanted = asm.emit(f"bitcast {asm.binary('fcmp uge', x, -104.0)} to i16", "int16")
        zeros, as_usual = Value("zeroinitializer", x.dtype, x.lanes), literal(4, "int32")
        return asm.call("llvm.x86.avx512.mask.scalef.ps.512", x, result, n, zeros, wanted, as_usual)
    # Near either end 2**n is not a normal float, but its two halves are.
    middle = asm.binary("shl", asm.convert("bitcast", shifted, "int32"), 22)  # n / 2, in the place of an exponent.
    lower = asm.binary("and", middle, _EXPONENT_BITS)
    for half in (lower, asm.binary("add", middle, asm.binary("sub", middle, lower))):
        result = asm.binary("fmul", result, asm.convert("bitcast", half, "float32"))
    return result


def log(asm: Assembler, x: Value) -> Value:
    """log(x) = n ln 2 + log(1 + f), where x = 2**n * (1 + f) and f is small."""
    mantissa, n = split_exponent(asm, x)
    f = asm.binary("fsub", mantissa, 1.0)
    result = asm.intrinsic(
        "fmuladd", asm.binary("fmul", f, f), polynomial(asm, f, _LOG), asm.binary("fmul", n, _LN2_LOW)
    )
    return with_log_edges(asm, x, asm.intrinsic("fmuladd", n, _LN2_HIGH, asm.binary("fadd", result, f)))


def split_exponent(asm: Assembler, x: Value) -> tuple[Value, Value]:
    """The floats m and n for which a positive x is 2**n * m, and sqrt(1/2) <= m <= sqrt(2)."""
    denormal = asm.binary("fcmp olt", x, 2.0**-126)
    bits = asm.convert("bitcast", asm.select(denormal, asm.binary("fmul", x, 2.0**24), x), "int32")
    exponent = asm.binary("ashr", asm.binary("sub", bits, _SQRT_HALF_BITS), 23)
    mantissa = asm.convert("bitcast", asm.binary("sub", bits, asm.binary("shl", exponent, 23)), "float32")
    n = asm.convert("sitofp", exponent, "float32")
    return mantissa, asm.select(denormal, asm.binary("fsub", n, 24.0), n)


def with_log_edges(asm: Assembler, x: Value, result: Value) -> Value:
    """`result` where x is positive and finite, and elsewhere the logarithm of x."""
    for test, edge, value in (("oeq", math.inf, math.inf), ("oeq", 0.0, -math.inf), ("ult", 0.0, math.nan)):
        result = asm.select(asm.binary(f"fcmp {test}", x, edge), value, result)
    return result


def tanh(asm: Assembler, x: Value) -> Value:
    numerator, denominator, limit = _TANH
    square = asm.binary("fmul", x, x)
    square = asm.select(asm.binary("fcmp ogt", square, limit**2), limit**2, square)
    # Past the limit the ratio stands still while x grows, so the product passes 1, and is clamped to exactly that.
    ratio = asm.binary("fdiv", polynomial(asm, square, numerator), polynomial(asm, square, denominator))
    return clamp(asm, asm.binary("fmul", x, ratio), -1.0, 1.0)


def erf(asm: Assembler, x: Value) -> Value:
    """erf(x) = q / (q + 1), where q + 1 = 1 / erfc(x) is the 16th power of a polynomial.

    Near 1 only the division's rounding shows. That matters to the tail of GELU, which takes 1 + erf(x) at negative x.
    """
    size = asm.intrinsic("fabs", x)
    size = asm.select(asm.binary("fcmp ogt", size, _ERF_LIMIT), _ERF_LIMIT, size)
    # Each step squares 1 + q, in a form that keeps the bits of a small q. The first takes 2q, which underflows later.
    q = asm.binary("fmul", size, polynomial(asm, size, [2 * each for each in _ERF]))
    q = asm.intrinsic("fmuladd", asm.binary("fmul", q, 0.25), q, q)
    for _ in range(3):
        q = asm.intrinsic("fmuladd", q, q, asm.binary("fadd", q, q))
    return asm.intrinsic("copysign", asm.binary("fdiv", q, asm.binary("fadd", q, 1.0)), x)


def polynomial(asm: Assembler, x: Value, coefficients: Sequence[float]) -> Value:
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = asm.intrinsic("fmuladd", result, x, coefficient)
    assert isinstance(result, Value)
    return result


def clamp(asm: Assembler, x: Value, lo: float, hi: float) -> Value:
    x = asm.select(asm.binary("fcmp olt", x, lo), lo, x)
    return asm.select(asm.binary("fcmp ogt", x, hi), hi, x)


FLOAT32 = {"exp": exp, "log": log, "tanh": tanh, "erf": erf}
