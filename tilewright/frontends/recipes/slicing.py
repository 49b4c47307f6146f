"""Slices whose ends count from the back if they are negative, and are clamped to the tensor."""

from __future__ import annotations

from tilewright.frontends.open_sizes import least, most


def clamped_run(size: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """The first position, the count and the step. Any of the operands but the step may be an open size.

    Unlike in Python, the start of a backward slice is clamped to the first element, and not to before it.
    """
    start, end = (at + size if at < 0 else at for at in (start, end))
    lowest_end, highest = (0, size) if step > 0 else (-1, size - 1)
    start, end = least(most(start, 0), highest), least(most(end, lowest_end), highest)
    count = most(-((start - end) // step), 0)
    if isinstance(count, int) and count <= 1:
        return start * count, count, 1
    return start, count, step
