"""Reading the elements along an axis more than once: each in turn, or the outermost for whatever lies beyond."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.te.index import as_index


def clamped_gather(b: FoldingBuilder, x: Value, axis: int, positions: Value) -> Any:
    return b.gather(x, b.clamp(positions, 0, shape_of(x)[axis] - 1), axis=axis)


def repeated(b: FoldingBuilder, x: Value, axis: int, count: int, *, as_a_whole: bool = False) -> Any:
    """Each element `count` times, or else the whole axis, as a view."""
    shape, copies = shape_of(x), axis if as_a_whole else axis + 1
    x = b.broadcast_to(b.unsqueeze(x, copies), shape=(*shape[:copies], count, *shape[copies:]))
    return b.reshape(x, shape=replaced(shape, axis, shape[axis] * count))


def tiled(b: FoldingBuilder, x: Value, counts: Sequence[int]) -> Any:
    """As `numpy.tile`."""
    if not all(assume(count >= 0) for count in counts):
        raise ModelError(f"the multiples {list(counts)} must not be negative")
    pairs = list(zip(counts, (1,) * (len(counts) - x.type.rank) + shape_of(x)))
    if any(as_index(count) != 1 for count in counts):
        x = b.reshape(x, shape=[n for _, size in pairs for n in (1, size)])
        x = b.broadcast_to(x, shape=[n for pair in pairs for n in pair])
    return b.reshaped(x, [count * size for count, size in pairs])
