"""Reading an axis by tables of positions and weights, which are constants or are worked out as the model runs."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.repeating import clamped_gather, repeated
from tilewright.relay_like import Value

MAX_UNROLLED_TAPS = 4


def pick(b: FoldingBuilder, x: Value, axis: int, positions: Value) -> Any:
    """The elements at or nearest to the whole numbers `positions`.

    That is a view, which its readers absorb, if those are evenly spaced and repeated.
    """
    if not (b.is_constant(positions) and isinstance(size := shape_of(x)[axis], int)):
        return clamped_gather(b, x, axis, b.convert(positions, "int64"))
    table = b.array(positions, "the positions").clip(0, size - 1)
    if table.ndim == 1 and table.size:
        repeats = int(np.argmax(table != table[0])) or len(table)
        distinct = table[::repeats]
        first, count = int(table[0]), len(distinct)
        step = int(distinct[1]) - first if count > 1 else 1
        if step and np.array_equal(table, np.repeat(first + step * np.arange(count), repeats)):
            x = x if (first, count) == (0, size) else b.slice_along(x, axis, first, count, step)
            return x if repeats == 1 else repeated(b, x, axis, repeats)
    return b.gather(x, b.constant(table, "uint32"), axis=axis)


def blend(b: FoldingBuilder, x: Value, axis: int, positions: Value, weights: Value, ragged: bool = False) -> Any:
    """Element `i` along the axis becomes the sum over `k` of `weights[i, k]` times the element `positions[i, k]`.

    In `ragged` rows a weight of 0 only fills the table, so a NaN at its position must not count.
    """

    def weighted(at: Value, by: Value) -> Any:
        terms = b.mul(pick(b, x, axis, at), along(b, x, axis, b.convert(by, x.dtype)))
        if not ragged or (b.is_constant(by) and b.array(by, "the weights").all()):
            return terms
        return b.where(along(b, x, axis, b.convert(by, "bool")), terms, 0)

    if b.is_constant(weights) and b.is_constant(positions):
        table = b.array(weights, "the weights")
        used = table.any(axis=0) if table.any() else slice(1)
        positions, weights = b.constant(b.array(positions, "the positions")[:, used]), b.constant(table[:, used])
        if weights.shape[1] == 1 and (table[:, used] == 1).all():
            return pick(b, x, axis, b.take(positions, b.constant(0), 1))
    if isinstance(taps := shape_of(weights)[1], int) and taps <= MAX_UNROLLED_TAPS:
        columns = [[b.take(each, b.constant(tap), 1) for each in (positions, weights)] for tap in range(taps)]
        return reduce(b.add, [weighted(*column) for column in columns])
    return b.reduce_sum(weighted(positions, weights), axes=(axis + 1,))


def along(b: FoldingBuilder, x: Value, axis: int, table: Value) -> Value:
    """So that it broadcasts over the axes of `x` that follow `axis`."""
    table = b.reshaped(table, (*table.shape, *[1] * (x.type.rank - 1 - axis)))
    return b.constant(b.array(table, "a table")) if b.is_constant(table) else table
