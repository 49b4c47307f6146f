"""Functions of int16, for each of its values. LiteRT interpolates them between a few hundred points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.frontends.tflite.fixed_point import power_of_two
from tilewright.frontends.tflite.operands import all_values

ENDS = -(2**15), 2**15 - 1
SEGMENT_BITS = 7  # So 512 segments cover int16.


def interpolated(function: Callable[[Array], Array], scale: Any, zero: int, output_scale: Any) -> Array:
    """In the dtype of the scales. Each point is moved by half the error in the middle of its segment."""
    low, high = (scale * (end - zero) for end in ENDS)
    gain, step = 2**16 / (output_scale * ENDS[1] - output_scale * ENDS[0]), (high - low) / 512
    places = low + np.arange(513, dtype=low.dtype) * step
    values, middles = function(places) * gain, function(places[:-1] + step / 2) * gain
    starts = _round(values[:-1])
    errors = _round((values[1:] + starts) / 2) - _round(middles)
    points = np.append(starts - _round(errors / 2), _round(function(np.array([high])) * gain))
    points = np.clip(np.nan_to_num(points, nan=0), *ENDS).astype(np.int32)
    segment, part = np.divmod(all_values("int16") + 2**15, 1 << SEGMENT_BITS)
    slopes = np.diff(points).astype(np.int16)
    return np.asarray(points[segment] + (slopes[segment] * part + 2 ** (SEGMENT_BITS - 1) >> SEGMENT_BITS)).astype(
        np.int16
    )


def sigmoid(scale: np.float32) -> Array:
    """The result has 15 bits after the point."""
    x = _argument(scale, (-12,))
    upper = _upper_half(np.abs(x), 9, 0x7FFF << 10)
    return np.asarray(np.where(x >= 0, upper, 2**25 - upper - 1) + 2**9 >> 10).astype(np.int16)


def tanh(scale: np.float32) -> Array:
    """As `2 * sigmoid(2 * x) - 1`."""
    x = _argument(scale, (-12, -11))
    upper = _upper_half(np.abs(x), 8, 0xFFFF << 8) - 2**23
    return np.asarray(np.where(x >= 0, upper, -upper - 1) + 2**7 >> 8).astype(np.int16)


def _argument(scale: np.float32, exact_powers: tuple[int, ...]) -> Any:
    """In steps of 1 / (3 * 4096), by a multiplier of 15 bits."""
    power = power_of_two(scale)
    factor, shift = 3 * 4096 * (2.0**power if power in exact_powers and power else float(scale)), 0
    while factor <= ENDS[1] / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return all_values("int16").astype(np.int64) * int(min(factor, 2**31)) + (1 << shift >> 1) >> shift


def _upper_half(x: Array, bits: int, top: int) -> Any:
    """The sigmoid with `16 + bits` after the point, where `2**bits` of `x` make 1/24."""
    exact = 2**16 / (1 + np.exp(-np.arange(513) / 48))
    starts, middles, ends = exact[:-1:2], exact[1::2], exact[2::2]
    points = np.round(starts + (middles - (starts + ends) / 2) / 2).astype(np.int64)
    points[-1] = 2**16 - 1
    segment = np.minimum(x >> bits, 254)
    between = (points[segment] << bits) + (x & (1 << bits) - 1) * np.diff(points)[segment]
    return np.where(x >> bits > 254, top, between)


def _round(x: Array) -> Any:
    return np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(x.dtype)
