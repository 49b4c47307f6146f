"""Tables that TFLite's reference kernels work out in fixed point, to the bit.

A name such as Q5 is an int32 with 5 bits before the point. The graph's own fixed-point steps work on arrays too.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.relay_like.ops import fixed_point

ONE = 2**31 - 1  # In Q0, as near as it gets.
FRACTION_BITS = 26  # Of Q5, in which softmax holds its exponents.


def split(scale: float) -> tuple[int, int]:
    """The multiplier and the exponent for which `scale` is nearest to `multiplier * 2**(exponent - 31)`."""
    fraction, exponent = math.frexp(scale)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (multiplier, exponent)


def split_short(scale: np.floating[Any]) -> tuple[int, int]:
    """The same with a multiplier of int16."""
    multiplier, exponent = split(min(float(scale), 2.0**30))
    return min(multiplier + 2**15 >> 16, 2**15 - 1), exponent


def power_of_two(scale: np.float32) -> int | None:
    """Its exponent, if it is near enough to one for LiteRT."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def exponentials(step: float) -> Array:
    """`exp(-n * step)` in Q0 for `n` from 0 to 255, and 0 where the exponent would not fit Q5."""
    multiplier, shift = split(min(step * 2**FRACTION_BITS, ONE))
    if shift < 1:
        raise ModelError(f"its input's scale times beta is {step:g}, and must be at least 2**-{FRACTION_BITS}")
    counts = np.arange(256, dtype=np.int64)
    fits = counts <= (31 << FRACTION_BITS) >> shift
    exponents = _times(np.where(fits, -counts, 0) << shift, multiplier)
    return np.where(fits, _exp_of_negative(exponents, FRACTION_BITS, 31), 0).astype(np.int32)


def gate_sigmoid(x: Array, integer_bits: int) -> Array:
    """The sigmoid of an LSTM, from int16 with so many bits before the point to int16 with none."""
    upper = _short(_twice_reciprocal(_exp_of_negative(-np.abs(x.astype(np.int64)), 15 - integer_bits, 15)) << 1)
    return np.select([x > 0, x < 0], [upper, 2**15 - 1 - upper], 2**14).astype(np.int16)


def gate_tanh(x: Array, integer_bits: int) -> Array:
    """The same for tanh. With one bit less after the point, the same integers are twice the number."""
    twice = _twice_reciprocal(_exp_of_negative(-np.abs(x.astype(np.int64)), 14 - integer_bits, 15))
    return np.asarray(np.sign(x) * _short(twice - 2**13 << 2), np.int16)


def hard_swish_steps(steps: Array, scale: np.float32, output_scale: np.float32) -> Any:
    """`x * relu6(x + 3) / 6`, from steps of one scale to steps of another, in int16."""
    fine, fine_scale = steps.astype(np.int64) << 7, scale / 128
    to_output, output_shift = split_short(fine_scale / output_scale)
    to_gate, gate_shift = split_short(fine_scale / np.float32(3 / 2**15))
    if output_shift > 0:
        raise ModelError(f"its input's scale, {scale}, is over 128 times its result's, {output_scale}")

    # The gate takes -3 to 3 to the whole of int16. The last bit of its shift comes after the product, to saturate.
    gate = _times(_short(fine << max(gate_shift - 1, 0)), to_gate << 16)
    gate = _short(gate << 1) if gate_shift > 0 else _halved(gate, -gate_shift)
    product = (gate + 2**15 >> 1) * _times(fine, to_output << 16)
    return _halved(np.sign(product) * (np.abs(product) >> 15), -output_shift)


def _exp_of_negative(x: Array, fraction_bits: int, bits: int) -> Any:
    """The result has `bits` after the point, and none before it."""
    # The exponent is a part from -1/4 up to 0, less some powers of two, each of which gives a constant factor.
    quarter = 1 << fraction_bits - 2
    part = (x & quarter - 1) - quarter
    result = _exp_near_zero(part << bits - fraction_bits, bits)
    for power in range(-2, min(bits - fraction_bits, 5)):
        lower = _times(result, round(math.exp(-(2**power)) * 2**bits), bits)
        result = np.where((part - x) >> fraction_bits + power & 1, lower, result)
    return np.select([x == 0, x < -32 << fraction_bits], [2**bits - 1, 0], result)


def _exp_near_zero(exponent: Array, bits: int) -> Any:
    """Taylor's series around -1/8."""
    x, middle = exponent + 2 ** (bits - 3), round(math.exp(-1 / 8) * 2**bits)
    square = _times(x, x, bits)
    higher = _times(_halved(_times(square, square, bits), 2) + _times(square, x, bits), round(2**bits / 3), bits)
    return np.minimum(middle + _times(x + _halved(higher + square, 1), middle, bits), 2**bits - 1)


def _twice_reciprocal(x: Array) -> Any:
    """`2 / (1 + x)` by Newton's method, from int16 with no bits before the point to int16 with two."""
    half = x + 2**15 >> 1
    guess = round(48 / 17 * 2**13) + _times(half, round(-32 / 17 * 2**13), 15)
    for _ in range(3):
        guess = guess + _short(_times(guess, 2**13 - _times(half, guess, 15), 15) << 2)
    return guess


def _times(x: Any, y: Any, bits: int = 31) -> Any:
    """`x * y / 2**bits`."""
    factor: Any = np.asarray(y) << 31 - bits
    return fixed_point.high_product(x, factor).astype("int64")


def _halved(x: Any, times: Any) -> Any:
    return fixed_point.shift_right(x, times, (1 << times) - 1)


def _short(x: Array) -> Array:
    return np.clip(x, -(2**15), 2**15 - 1)
