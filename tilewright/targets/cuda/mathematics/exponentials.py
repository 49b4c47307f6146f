"""exp, log, pow, tanh and erf for float64, with the special cases of C."""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction

from tilewright.targets.cuda.mathematics.numbers import (
    FRACTION_BITS,
    Number,
    Pair,
    parts,
    polynomial,
    two_to_the,
    where,
)

_LN2 = Fraction(Context(prec=40).ln(2))
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_LIMIT = 750.0  # Beyond it on either side, exp is 0 or infinity.
_TANH_LIMIT, _ERF_LIMIT = 20.0, 6.0  # Here the functions have rounded to 1.

# Taylor series, without the first terms, which are added in pairs.
_EXP = [1 / math.factorial(n) for n in range(2, 15)]
_ATANH = [1 / n for n in range(5, 27, 2)]
_ERF_SLOPE = Fraction("1.128379167095512573896158903")  # 2 / sqrt(pi)
_ERF = [float((-1) ** n * _ERF_SLOPE / (math.factorial(n) * (2 * n + 1)) - (n == 0)) for n in range(19)]
# A Chebyshev fit of erfc(x) * exp(x**2) in (x - 3) / (x + 3), for 0.75 <= x <= 6.
_ERFC = (
    0.17900115118138996, -0.3262335600430372, 0.245603801712332, -0.15011593650078014, 0.07166583719784277,
    -0.024392499318562477, 0.004269136339094823, 0.0007077464410175722, -0.0005970620880930369, 4.525512796022144e-05,
    6.405813402781729e-05, -1.285727508287555e-05, -7.98615711227755e-06, 2.0943042836658166e-06, 1.25808120149777e-06,
    -2.1476388667435354e-07, -1.6765221805840914e-07,
)  # fmt: skip


def exp(x: Number) -> Number:
    return _exp_of_pair(Pair(x, x.like(0)))


def _exp_of_pair(x: Pair) -> Number:
    inside = abs(x.high) < _EXP_LIMIT
    near_one, n = _reduced_exp(x)
    half = n >> 1  # Near either end 2**n is not a normal float, but its two halves are.
    beyond = where(x.high < 0, x.high.like(0), x.high * math.inf)
    return where(inside, near_one.high * two_to_the(half) * two_to_the(n - half), beyond)


def _reduced_exp(x: Pair) -> tuple[Pair, Number]:
    """exp(r) and n, where x = n ln 2 + r and r is small."""
    high, low = parts(_LN2)
    n = (x.high * (1 / high)).apply("round")
    r = Pair.sum(n.fma(-high, x.high), n.fma(-low, x.low))
    rest = (r.high * r.high).fma(polynomial(r.high, _EXP), r.low.fma(r.high, r.low))
    return Pair.sum(r.high, 1.0) + rest, n.cast("int64")


def log(x: Number) -> Number:
    return _log_at_edges(x, _precise_log(x).high)


def _log_at_edges(x: Number, usual: Number) -> Number:
    return where(x > 0, where(x < math.inf, usual, x), where(x.equals(0), x.like(-math.inf), math.nan))


def _precise_log(x: Number) -> Pair:
    """log(2**n * m) = n ln 2 + 2 atanh(s), where s = (m - 1) / (m + 1) is small. pow needs its 64 good bits."""
    denormal = x < 2.0**-1022
    bits = where(denormal, x * 2.0**64, x).view("int64")
    n = bits - _SQRT_HALF_BITS >> FRACTION_BITS
    m = (bits - (n << FRACTION_BITS)).view("float64")
    s = Pair(m - 1.0, m.like(0)) / Pair.sum(m, 1.0)
    square = s * s
    series = s.constant(Fraction(1, 3)) + square.high * polynomial(square.high, _ATANH)
    return s.constant(_LN2) * where(denormal, n - 64, n).cast("float64") + (s + s * square * series) * m.like(2)


def power(x: Number, y: Number) -> Number:
    logarithm = _precise_log(abs(x))
    exponent = Pair(_log_at_edges(abs(x), logarithm.high), logarithm.low) * y
    size = where(abs(x).equals(1) | y.equals(0), 1.0, _exp_of_pair(exponent))
    odd = _is_whole(y) & ~_is_whole(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~_is_whole(y)
    return where(undefined, math.nan, where(odd, size.apply("copysign", x), size))


def _is_whole(x: Number) -> Number:
    return x.apply("trunc").equals(x)


def tanh(x: Number) -> Number:
    """(e - 1) / (e + 1), where e = exp(2 |x|). As a pair, e keeps the bits of a small x."""
    near_one, n = _reduced_exp(Pair(abs(x) * 2.0, x.like(0)))
    e = near_one * two_to_the(n)
    ratio = where(abs(x) > _TANH_LIMIT, 1.0, ((e + -1.0) / (e + 1.0)).rounded())
    return where(abs(x) < 2.0**-27, x, ratio.apply("copysign", x))


def erf(x: Number) -> Number:
    size, square = abs(x), Pair.product(x, x)
    near_zero = x.fma(polynomial(square.high, _ERF), x)
    falling = _exp_of_pair(Pair(-square.high, -square.low))
    further = (-falling).fma(polynomial((size - 3.0) / (size + 3.0), _ERFC), 1.0)
    return where(size < 1, near_zero, where(size > _ERF_LIMIT, 1.0, further).apply("copysign", x))
