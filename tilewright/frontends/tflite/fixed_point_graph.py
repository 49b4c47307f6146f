"""Steps of TFLite's fixed-point arithmetic whose operands are known only as the model runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value


def high_product(b: FoldingBuilder, x: Value, y: Any) -> Any:
    """`x * y / 2**31` in int64, with halves rounded up."""
    return rounded_shift(b, b.mul(x, y), 31)


def rounded_shift(b: FoldingBuilder, x: Value, count: Any) -> Any:
    """`x / 2**count`, with halves rounded up."""
    return b.shift_right(b.add(x, _half(b, count, x.dtype)), count)


def halved(b: FoldingBuilder, x: Value, count: Any) -> Any:
    """`x / 2**count`, with halves rounded away from zero."""
    return b.mul(b.sign(x), rounded_shift(b, b.abs(x), count))


def bit_length(b: FoldingBuilder, x: Value) -> Any:
    """Of positive int64 below 2**53, which is the exponent of their float64."""
    return b.sub(b.shift_right(b.bit_cast(b.convert(x, "float64"), dtype="int64"), 52), 1022)


def inverse_root(b: FoldingBuilder, x: Value) -> tuple[Value, Value]:
    """The multiplier and the right shift that divide by the root of positive int64, by Newton's method in Q3."""
    pairs = b.shift_right(b.sub(bit_length(b, x), 28), 1)  # Of bits, which bring it between 2**27 and 2**29.
    half = rounded_shift(b, b.shift_right(b.shift_left(x, 28), b.add(b.mul(pairs, 2), 29)), 1)
    root = b.constant(1 << 28, "int64")
    for _ in range(5):
        cube = b.minimum(b.shift_left(high_product(b, high_product(b, root, root), root), 6), 2**31 - 1)
        root = b.shift_left(b.sub(high_product(b, root, 3 << 27), high_product(b, half, cube)), 3)
    shift, is_one = b.add(pairs, 11), b.less(x, 2)
    factor = b.shift_left(high_product(b, root, round(2**30.5)), b.maximum(b.neg(shift), 0))
    return b.where(is_one, 2**31 - 1, factor), b.where(is_one, 0, b.maximum(shift, 0))


def _half(b: FoldingBuilder, count: Any, dtype: str) -> Any:
    if isinstance(count, Value):
        return b.shift_right(b.shift_left(1, count), 1)
    return np.asarray((1 << count) >> 1, dtype)
