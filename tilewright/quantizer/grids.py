"""Scales and zero points for activations, and the integers that stand for weights and biases."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.dtypes import Array
from tilewright.quantizer.ranges import STEPS

ACTIVATION_TYPES = ("int8", "uint8")
WEIGHT_PEAK = 127  # Without -128, weights are symmetric.
SMALLEST_SCALE = 2.0**-60  # The product of two, which is the scale of a bias, is still a normal float32.
# Rounding at most doubles a number, so a sum that is bounded by this before rounding fits in int32 after it.
LARGEST_SUM = 2**30 - 2**10


@dataclass(frozen=True, eq=False)
class Grid:
    """The integer `q` stands for `(q - zero) * scale`. Both are scalars, or broadcast along the channels."""

    scale: Array
    zero: Array


def activation_grid(low: float, high: float, dtype: str) -> Grid:
    """A tensor that was always zero gets the range from 0 to 1."""
    scale = np.float32(max(((high - low) or 1.0) / STEPS, SMALLEST_SCALE))
    zero = np.iinfo(dtype).min + min(round(-low / float(scale)), STEPS)
    return Grid(np.array(scale), np.array(zero, dtype))


def row_grid(is_signed: bool, dtype: str) -> Grid:
    """For rows that have been divided by their largest magnitude."""
    return activation_grid(-128 / 127 if is_signed else 0.0, 1.0, dtype)


def quantize_weights(
    weights: Array, axis: int | None, bias: Array | None, operand: Grid, *, per_channel: bool
) -> tuple[Array, Grid]:
    """The scale is wider than the weights need if a sum, bias included, could otherwise leave int32."""
    others = tuple(n for n in range(weights.ndim) if n != axis)
    sizes = np.abs(weights)
    scale = sizes.max(others, initial=0).astype(np.float64) / WEIGHT_PEAK
    if axis is not None:
        reach = STEPS * sizes.sum(others, np.float64)
        if bias is not None:
            reach += np.abs(bias.reshape(-1), dtype=np.float64) / float(operand.scale)
        scale = np.maximum(scale, reach / LARGEST_SUM)
    scale = np.expand_dims(scale, others) if per_channel and axis is not None else scale.max()
    scale = np.array(np.where(scale, np.maximum(scale, SMALLEST_SCALE), 1 / WEIGHT_PEAK), np.float32)
    return np.rint(weights / scale).astype(np.int8), Grid(scale, np.zeros(scale.shape, np.int8))


def quantize_bias(bias: Array, operand: Grid, weights: Grid) -> tuple[Array, Grid]:
    """At the scale of the products, so that an integer kernel can start its sum from it."""
    scale = np.array(operand.scale * weights.scale).reshape(bias.shape if weights.scale.ndim else ())
    steps = np.rint(bias.astype(np.float64) / scale).astype(np.int32)
    return steps, Grid(scale, np.zeros(scale.shape, np.int32))
