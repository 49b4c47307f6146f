"""Which addresses are taken at which steps. No question or entry costs time for each step of a life."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict


class Occupancy:
    """Two lives overlap if one includes the other's first step.

    So a binary tree over the steps keeps, at each node, the addresses of the lives that start under it, and of those
    that last throughout it. Addresses are kept as the sorted bounds of runs, and runs that touch are merged.
    """

    def __init__(self, steps: int) -> None:
        self._first_leaf = 1 << steps.bit_length()
        self._starting: defaultdict[int, list[int]] = defaultdict(list)
        self._lasting: defaultdict[int, list[int]] = defaultdict(list)

    def lowest_free(self, size: int, life: range) -> int:
        """The lowest offset from which `size` addresses are free throughout `life`."""
        taken = list(filter(None, self._lists(life, self._lasting, self._starting)))
        offset, before = 0, -1
        while size and offset != before:
            before = offset
            for bounds in taken:
                at = bisect_right(bounds, offset) & ~1  # The first run that ends after the offset.
                while at < len(bounds) and bounds[at] < offset + size:
                    offset, at = bounds[at + 1], at + 2
        return offset

    def take(self, offset: int, size: int, life: range) -> None:
        for bounds in self._lists(life, self._starting, self._lasting) if size else ():
            low, high = bisect_left(bounds, offset), bisect_right(bounds, offset + size)
            # An odd position lies within a run, whose own bound then stays.
            bounds[low:high] = [bound for bound, at in ((offset, low), (offset + size, high)) if at % 2 == 0]

    def _lists(
        self, life: range, above_start: dict[int, list[int]], over_life: dict[int, list[int]]
    ) -> list[list[int]]:
        """The entries of the nodes above the life's first step, and of the fewest nodes that make up the life."""
        low, high = life.start + self._first_leaf, life.stop + self._first_leaf
        found = [above_start[low >> level] for level in range(low.bit_length())]
        while low < high:
            if low % 2:
                found.append(over_life[low])
            if high % 2:
                found.append(over_life[high - 1])
            low, high = (low + 1) // 2, high // 2
        return found
