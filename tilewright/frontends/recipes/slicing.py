"""Slices whose ends count from the back if they are negative, and are clamped to the tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import MAX_ELEMENTS, FoldingBuilder, shape_of
from tilewright.frontends.symbolic.integers import assume, from_the_front, indicator, is_exact, is_symbolic, least, most
from tilewright.relay_like import Value
from tilewright.te.index import as_index


def clamped(size: int, at: int, step: int) -> int:
    """An end of a slice as Python takes it."""
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    if is_exact(at) and as_index(at).lo < 0:  # It may be the largest or the smallest integer.
        at = least(most(at, -size - 1), size)
    position: int = least(most(from_the_front(at, size), lowest), highest)
    return position


def clamped_run(size: int, start: int, end: int, step: int, *, like_python: bool = False) -> tuple[int, int, int]:
    """The first position, the count and the step. Any of the operands but the step may be a dynamic size.

    The start of a backward slice is clamped to the first element, or if `like_python` to before it.
    """
    start, end = clamped(size, start, step), clamped(size, end, step)
    if step < 0 and not like_python:
        start = least(most(start, 0), size - 1)
    if abs(step) > MAX_ELEMENTS:  # It leads out of any tensor, and would overflow.
        count = least(most(end - start if step > 0 else start - end, 0), 1)
        return most(start, 0) if is_symbolic(count) else start * count, count, 1
    count = most(-((start - end) // step), 0)
    if isinstance(count, int) and count <= 1:
        return start * count, count, 1
    return most(start, 0) if is_exact(start) else start, count, step


def or_the_rest(count: Any, rest: Any) -> Any:
    """A count of -1 stands for what is left."""
    return count + indicator(count == -1) * (rest + 1) if is_exact(count) else rest if as_index(count) == -1 else count


def pieces(b: FoldingBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    """One of the sizes may be -1."""
    whole, complaint = shape_of(x)[axis], f"axis {axis} of {x.type} cannot be cut into pieces of {list(sizes)}"
    counts = [or_the_rest(size, whole - sum(sizes) - 1) for size in sizes]
    if not (all(assume(count >= 0, complaint) for count in counts) and assume(sum(counts) == whole, complaint)):
        raise ModelError(complaint)
    return b.split(x, axis, counts)
