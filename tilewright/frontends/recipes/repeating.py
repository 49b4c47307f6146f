"""Reading the elements along an axis more than once: each in turn, or the outermost for whatever lies beyond."""

from __future__ import annotations

from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced


def clamped_gather(b: FoldingBuilder, x: Value, axis: int, positions: Value) -> Any:
    return b.gather(x, b.minimum(b.maximum(positions, 0), shape_of(x)[axis] - 1), axis=axis)


def repeated(b: FoldingBuilder, x: Value, axis: int, count: int) -> Any:
    """Each element `count` times, as a view."""
    shape = shape_of(x)
    x = b.reshape(x, shape=replaced(shape, axis, shape[axis], 1))
    x = b.broadcast_to(x, shape=replaced(shape, axis, shape[axis], count))
    return b.reshape(x, shape=replaced(shape, axis, shape[axis] * count))
