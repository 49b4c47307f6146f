"""sin and cos for float64, of any argument."""

from __future__ import annotations

import math
from fractions import Fraction

from tilewright.targets.cuda.mathematics.numbers import Number, Pair, decompose, parts, polynomial, where
from tilewright.targets.llvm_ir.assembler import Value

_LARGE = 2.0**30  # Below it, three floats hold enough of pi.
_TABLE_BITS = 1168  # Of 2 / pi: enough for the largest exponent, and a window after it.
_WINDOW = 192
_PIECE = 48  # So many bits convert to a float exactly.

# Taylor series, from the terms in x**3 and x**4 on.
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(2, 9)]


def _half_pi() -> Fraction:
    """Machin's formula, in fixed point."""
    one = 1 << _TABLE_BITS + 64

    def arccot(x: int) -> int:
        return sum((-1) ** (n // 2) * (one // (n * x**n)) for n in range(1, int(math.log(one, x)), 2))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


_HALF_PI = _half_pi()


def sin(x: Number) -> Number:
    return _sine(abs(x), 0) * x.like(1).apply("copysign", x)


def cos(x: Number) -> Number:
    return _sine(abs(x), 1)


def _sine(size: Number, quarter_turns: int) -> Number:
    r, quadrant = _reduce(size)
    quadrant += quarter_turns
    square = r * r
    z = square.high
    sine = (r + r * square * polynomial(z, _SIN)).high
    cosine = (square * z.like(-0.5) + 1.0 + z * z * polynomial(z, _COS)).high
    result = where((quadrant & 1).equals(0), sine, cosine)
    return where(size < math.inf, where((quadrant & 2).equals(0), result, -result), math.nan)


def _reduce(size: Number) -> tuple[Pair, Number]:
    """r and the low bits of n, where size = n pi / 2 + r and |r| <= pi / 4."""
    asm, dtypes = size.asm, ("float64", "float64", "int64")
    slots = [asm.stack_slot(8) for _ in dtypes]

    def keep(r: Pair, n: Number) -> None:
        for number, slot in zip((r.high, r.low, n), slots):
            asm.line(f"store {number.value}, {slot}")

    asm.branch((size < _LARGE).value, lambda: keep(*_reduce_small(size)), lambda: keep(*_reduce_large(size)))
    high, low, n = (Number(asm, asm.emit(f"load {Value('', d).type}, {slot}", d)) for d, slot in zip(dtypes, slots))
    return Pair(high, low), n


def _reduce_small(size: Number) -> tuple[Pair, Number]:
    first, second, third = parts(-_HALF_PI, 3)
    n = (size * float(1 / _HALF_PI)).apply("round")
    return Pair.product(n, second) + n.fma(first, size) + n * third, n.cast("int64")


def _reduce_large(size: Number) -> tuple[Pair, Number]:
    """Payne and Hanek's method. Of the bits of 2 / pi, the early ones make whole turns and the late ones nothing.

    Those between, times the mantissa, are quarter turns in fixed point, with two bits before the point.
    """
    asm, wide = size.asm, f"i{_WINDOW}"
    table = int((1 << _TABLE_BITS) / _HALF_PI).to_bytes((_TABLE_BITS + _WINDOW) // 8, "little")
    content = "".join(f"\\{byte:02X}" for byte in table)
    asm.declarations["tw_two_over_pi"] = f'@tw_two_over_pi = internal constant [{len(table)} x i8] c"{content}"'
    mantissa, exponent = decompose(size)
    late = _TABLE_BITS - (_WINDOW - 2) - exponent
    skipped = late + 7 >> 3
    asm.line(f"%at = getelementptr i8, ptr @tw_two_over_pi, {skipped.value}")
    asm.line(f"%window = load {wide}, ptr %at, align 1")
    asm.line(f"%mantissa = zext {(mantissa << 8 * skipped - late).value} to {wide}")
    asm.line(f"%turns = mul {wide} %window, %mantissa")

    def bits_from(lowest: int) -> Number:
        asm.line(f"%from{lowest} = lshr {wide} %turns, {lowest}")
        return Number(asm, asm.emit(f"trunc {wide} %from{lowest} to i64", "int64"))

    top, middle, bottom = (bits_from(_WINDOW - 2 - n * _PIECE) for n in (1, 2, 3))
    n = top + (1 << _PIECE - 1) >> _PIECE
    a, b, c = (
        piece.cast("float64") * 2.0 ** (-place * _PIECE)
        for place, piece in enumerate([top - (n << _PIECE), middle & (1 << _PIECE) - 1, bottom & (1 << _PIECE) - 1], 1)
    )
    fraction = Pair.sum(a, b) + c
    return fraction * fraction.constant(_HALF_PI), n
