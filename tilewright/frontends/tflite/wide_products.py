"""Products of int16 activations and int8 weights, whose sums need int64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.tflite.fixed_point import split_short
from tilewright.frontends.tflite.fixed_point_graph import rounded_shift
from tilewright.frontends.tflite.operands import Grid, Operand, ratio, saturated
from tilewright.relay_like import Value

MAX_DEPTH = 2**31 // (255 * 128)  # So many products of bytes fit int32.
INT32 = 2  # Among the types of the schema.


def check_symmetric(*grids: Grid) -> None:
    if any(grid.zero for grid in grids):
        raise UnsupportedError("on int16 its zero points must be 0")


def wide_sums(b: FoldingBuilder, x: Value, depth: int, product: Callable[[Value, Array], Any]) -> Any:
    """`product` takes bytes and their zero point. The high and the low bytes each go through it, at its speed."""
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"on int16 it sums {depth} products; the limit is {MAX_DEPTH}")
    parts = b.convert(b.shift_right(x, 8), "int8"), b.convert(x, "uint8")
    high, low = (b.convert(product(part, np.zeros((), part.dtype)), "int64") for part in parts)
    return b.add(b.mul(high, 256), low)


def is_narrow(bias: Operand | None, quantized_bias_type: int) -> bool:
    """Whether LiteRT sums in int32 after all."""
    return bias.value.dtype == "int32" if bias else quantized_bias_type == INT32


def wide_requantized(b: FoldingBuilder, sums: Value, scales: Sequence[Any], grid: Grid) -> Any:
    """As `requantized`, for sums in int64. The multiplier has only 16 bits, and the product is rounded once."""
    factors, exponents = np.vectorize(split_short, [np.int64, np.int64])(ratio(scales, grid.scale))
    if (exponents > 14).any():
        raise ModelError("the scales of its operands are over 2**14 times that of its result")
    return saturated(b, rounded_shift(b, b.mul(sums, factors), 15 - exponents), grid)


def nearest(b: FoldingBuilder, steps: Value, margin: float = 0) -> Any:
    """Float64, with halves rounded away from zero. So is what lacks only `margin` to be a half."""
    return b.mul(b.sign(steps), b.floor(b.add(b.abs(steps), 0.5 + margin)))
