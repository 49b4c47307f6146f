"""Choosing elements by their positions."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.symbolic.integers import is_exact, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis, to_integers
from tilewright.relay_like.ops.stages import replaced


def diagonal_numbers(b: FoldingBuilder, rows: Any, columns: Any) -> Any:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return b.sub(b.positions(columns), b.positions(rows, trailing_axes=1))


def triangle(b: FoldingBuilder, x: Value, diagonal: Value | int, *, upper: bool) -> Any:
    """The elements on one side of a diagonal, and on it, among zeros."""
    numbers = diagonal_numbers(b, *shape_of(x)[-2:])
    return b.where(b.less_equal(diagonal, numbers) if upper else b.less_equal(numbers, diagonal), x, 0)


def one_hot(b: FoldingBuilder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Any:
    """As in TensorFlow, where a negative index leaves its row cold."""
    axis = to_axis(axis, indices.type.rank + 1)
    (count,) = to_integers("the depth", (b.number(depth, "the depth"),), least=0)
    indices = b.unsqueeze(b.convert(indices, "int64"), axis)
    hot = b.equal(indices, b.positions(count, trailing_axes=indices.type.rank - 1 - axis))
    return b.where(hot, b.reshape(on, shape=()), b.reshape(off, shape=()))


def gather_in_batches(b: FoldingBuilder, x: Value, indices: Value, axis: int, shared: int) -> Any:
    """As `tf.gather`, where `x` and the indices have their first `shared` axes in common."""
    if not shared:
        return b.take(x, indices, axis)
    sizes, own = shape_of(x), shape_of(indices)[shared:]
    row = b.reshape(indices, shape=replaced((*sizes[:shared], *[1] * (len(sizes) - shared)), axis, math.prod(own)))
    picked = b.gather_elements(x, b.broadcast_to(row, shape=replaced(sizes, axis, math.prod(own))), axis=axis)
    return b.reshape(picked, shape=replaced(sizes, axis, *own))


def select_rows(b: FoldingBuilder, condition: Value, x: Value, y: Value) -> Any:
    """As TensorFlow's first `where`, in which a vector of conditions chooses along the first axis."""
    if condition.type.rank == 1 < x.type.rank:
        condition = b.reshape(condition, shape=(*condition.shape, *[1] * (x.type.rank - 1)))
    return b.where(condition, x, y)


def flipped(b: FoldingBuilder, x: Value, axes: Collection[int]) -> Any:
    steps = [-1 if axis in axes and size else 1 for axis, size in enumerate(x.shape)]
    starts = [
        (most(size - 1, 0) if is_exact(size) else size - 1) if step < 0 else 0 for step, size in zip(steps, shape_of(x))
    ]
    return b.slice(x, starts=starts, sizes=x.shape, steps=steps)


def padded_with(b: FoldingBuilder, x: Value, margins: Sequence[Sequence[int]], fill: Value | None) -> Any:
    """By default with zeros."""
    if fill is None or b.is_constant(fill):
        return b.pad(x, pads=margins, value=0 if fill is None else b.number(fill, "the padding"))
    inside = b.pad(b.broadcast_to(True, shape=x.shape), pads=margins, value=0)
    return b.where(inside, b.pad(x, pads=margins, value=0), b.reshape(fill, shape=()))
