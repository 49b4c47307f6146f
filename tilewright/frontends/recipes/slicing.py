"""Slices whose ends count from the back if they are negative, and are clamped to the tensor."""

from __future__ import annotations

from tilewright.frontends.symbolic.integers import least, likely, most


def clamped(size: int, at: int, step: int) -> int:
    """An end of a slice as Python takes it."""
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    position: int = least(most(at + size if likely(at < 0) else at, lowest), highest)
    return position


def clamped_run(size: int, start: int, end: int, step: int, *, like_python: bool = False) -> tuple[int, int, int]:
    """The first position, the count and the step. Any of the operands but the step may be a dynamic size.

    The start of a backward slice is clamped to the first element, or if `like_python` to before it.
    """
    start, end = clamped(size, start, step), clamped(size, end, step)
    if step < 0 and not like_python:
        start = least(most(start, 0), size - 1)
    count = most(-((start - end) // step), 0)
    if isinstance(count, int) and count <= 1:
        return start * count, count, 1
    return start, count, step
