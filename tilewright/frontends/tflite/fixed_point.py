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


def exponentials(step: float) -> Array:
    """`exp(-n * step)` in Q0 for `n` from 0 to 255, and 0 where the exponent would not fit Q5."""
    multiplier, shift = split(min(step * 2**FRACTION_BITS, ONE))
    if shift < 1:
        raise ModelError(f"its input's scale times beta is {step:g}, and must be at least 2**-{FRACTION_BITS}")
    counts = np.arange(256, dtype=np.int64)
    fits = counts <= (31 << FRACTION_BITS) >> shift
    exponents = _times(np.where(fits, -counts, 0) << shift, multiplier)

    # The exponent is a part from -1/4 up to 0, less some powers of two, each of which gives a constant factor.
    quarter = 1 << FRACTION_BITS - 2
    part = (exponents & quarter - 1) - quarter
    result = _exp_near_zero(part << 31 - FRACTION_BITS)
    for power in range(-2, 5):
        result = np.where((part - exponents) >> FRACTION_BITS + power & 1, _times(result, _exp(-(2**power))), result)
    return np.where(fits, np.where(exponents == 0, ONE, result), 0).astype(np.int32)


def hard_swish_steps(steps: Array, scale: np.float32, output_scale: np.float32) -> Any:
    """`x * relu6(x + 3) / 6`, from steps of one scale to steps of another, in int16."""
    fine, fine_scale = steps.astype(np.int64) << 7, scale / 128
    to_output, output_shift = _split_short(fine_scale / output_scale)
    to_gate, gate_shift = _split_short(fine_scale / np.float32(3 / 2**15))
    if output_shift > 0:
        raise ModelError(f"its input's scale, {scale}, is over 128 times its result's, {output_scale}")

    # The gate takes -3 to 3 to the whole of int16. The last bit of its shift comes after the product, to saturate.
    gate = _times(_short(fine << max(gate_shift - 1, 0)), to_gate << 16)
    gate = _short(gate << 1) if gate_shift > 0 else _halved(gate, -gate_shift)
    product = (gate + 2**15 >> 1) * _times(fine, to_output << 16)
    return _halved(np.sign(product) * (np.abs(product) >> 15), -output_shift)


def _exp(x: float) -> int:
    return round(math.exp(x) * 2**31)


def _exp_near_zero(exponent: Array) -> Any:
    """Taylor's series around -1/8, in Q0."""
    x = exponent + 2**28
    square = _times(x, x)
    higher = _times(_halved(_times(square, square), 2) + _times(square, x), round(2**31 / 3))
    return _exp(-1 / 8) + _times(x + _halved(higher + square, 1), _exp(-1 / 8))


def _times(x: Any, y: Any) -> Any:
    factor: Any = np.asarray(y)
    return fixed_point.high_product(x, factor).astype("int64")


def _halved(x: Any, times: Any) -> Any:
    return fixed_point.shift_right(x, times, (1 << times) - 1)


def _short(x: Array) -> Array:
    return np.clip(x, -(2**15), 2**15 - 1)


def _split_short(scale: np.float32) -> tuple[int, int]:
    multiplier, exponent = split(min(float(scale), 2.0**30))
    return min(multiplier + 2**15 >> 16, 2**15 - 1), exponent
