"""Operators on the bits of numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.bits import reinterpreted
from tilewright.frontends.stablehlo.table import converter, elementwise
from tilewright.relay_like import Value
from tilewright.relay_like.passes.rewrite import SIGNIFICANT_BITS


def _viewed(b: FoldingBuilder, x: Value, dtype: str) -> Any:
    return x if x.dtype == dtype else b.bit_cast(x, dtype=dtype)


def _integers(b: FoldingBuilder, x: Value, kind: str = "uint") -> Any:
    return _viewed(b, x, f"{kind}{dtypes.BITS[x.dtype]}")


def in_total_order(b: FoldingBuilder, x: Value) -> Any:
    """Integers that are ordered as IEEE 754 orders floats: -NaN, -infinity, ..., -0, 0, ..., infinity, NaN."""
    if not dtypes.is_float(x.dtype):
        return x
    bits = _integers(b, x, "int")
    return b.where(b.less(bits, 0), b.bit_xor(bits, dtypes.integer_range(bits.dtype)[1]), bits)


def _bitwise(op: str, b: FoldingBuilder, *operands: Value) -> Any:
    return b.call(f"{'logical' if operands[0].dtype == 'bool' else 'bit'}_{op}", *operands)


def _shift(op: str, kind: str, b: FoldingBuilder, x: Value, count: Value) -> Any:
    return _viewed(b, b.call(op, _integers(b, x, kind), _integers(b, count, kind)), x.dtype)


for _op in ("and", "or", "xor", "not"):
    elementwise(_op)(partial(_bitwise, _op))
elementwise("shift_left")(partial(_shift, "shift_left", "uint"))
elementwise("shift_right_logical")(partial(_shift, "shift_right", "uint"))
elementwise("shift_right_arithmetic")(partial(_shift, "shift_right", "int"))
elementwise("bitcast_convert")(lambda b, x, *, dtype: _viewed(b, x, dtype))


def _doublings(dtype: str) -> list[int]:
    return [1 << n for n in range(dtypes.BITS[dtype].bit_length() - 1)]


@elementwise("popcnt")
def count_ones(b: FoldingBuilder, x: Value) -> Any:
    """Neighbouring fields of 1, 2, 4, ... bits are added."""
    counts = _integers(b, x)
    for width in _doublings(x.dtype):
        lower = dtypes.integer_range(counts.dtype)[1] // ((1 << width) + 1)
        counts = b.add(b.bit_and(counts, lower), b.bit_and(b.shift_right(counts, width), lower))
    return _viewed(b, counts, x.dtype)


@elementwise("count_leading_zeros")
def count_leading_zeros(b: FoldingBuilder, x: Value) -> Any:
    filled = _integers(b, x)
    for width in _doublings(x.dtype):
        filled = b.bit_or(filled, b.shift_right(filled, width))
    return _viewed(b, count_ones(b, b.bit_not(filled)), x.dtype)


@converter("bitcast_convert to another width")
def bitcast_to_another_width(b: FoldingBuilder, x: Value, *, dtype: str) -> Any:
    if "bool" in (x.dtype, dtype):
        raise UnsupportedError("bools cannot be packed into numbers, or unpacked from them")
    return reinterpreted(b, x, dtype)


@elementwise("reduce_precision")
def reduce_precision(b: FoldingBuilder, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Any:
    """Rounds to even. What the fewer exponents cannot hold becomes infinity or zero."""
    width, mantissa = dtypes.BITS[x.dtype], SIGNIFICANT_BITS[x.dtype] - 1
    bits, sign_bit, exponent = _integers(b, x), 1 << width - 1, width - 1 - mantissa
    sign, size = b.bit_and(bits, sign_bit), b.bit_and(bits, sign_bit - 1)
    if (dropped := mantissa - mantissa_bits) > 0:
        half = b.add(b.bit_and(b.shift_right(size, dropped), 1), (1 << dropped - 1) - 1)
        size = b.bit_and(b.add(size, half), sign_bit - (1 << dropped))
    if exponent_bits < exponent:
        bias, reach = (1 << exponent - 1) - 1, (1 << exponent_bits - 1) - 1
        power, infinity = b.shift_right(size, mantissa), sign_bit - (1 << mantissa)
        size = b.where(b.less(bias + reach, power), infinity, b.where(b.less_equal(power, bias - reach), 0, size))
    return b.where(b.is_nan(x), x, _viewed(b, b.bit_or(sign, size), x.dtype))
