"""The exact remainder of two float64s: C's fmod."""

from __future__ import annotations

import math

from tilewright.targets.cuda.mathematics.numbers import Number, decompose, where

_STEP = 11  # The bits that a 64-bit word has to spare above a mantissa.


def truncmod(a: Number, b: Number) -> Number:
    """Long division of the mantissas, bringing down the zeros by which the exponents differ."""
    asm = a.asm
    (dividend, above), (divisor, below) = decompose(abs(a)), decompose(abs(b))
    defined = (abs(a) < math.inf) & (abs(b) > 0)
    zeros, slot = where(defined, above - below, 0), asm.stack_slot(8)

    def so_far() -> Number:
        return Number(asm, asm.emit(f"load i64, {slot}", "uint64"))

    asm.line(f"store {dividend.value}, {slot}")
    with asm.loop(zeros.like(0).value, (zeros // _STEP + 1).value, trips=1) as step:
        count = (zeros - Number(asm, step) * _STEP).apply("min", _STEP)
        asm.line(f"store {((so_far() << count) % divisor).value}, {slot}")
    unit = abs(b) / divisor.cast("float64")  # A power of two, which may be denormal.
    size = where(abs(a) < abs(b), a, so_far().cast("float64") * unit)
    return where(defined, size.apply("copysign", a), math.nan)
