"""Sliding windows: a stage that is stored outside the loop in which it is computed keeps what it has computed.

If its region moves along one dimension by a fixed step, each iteration but the first computes only what is new. The
memory for that dimension is then *folded*: it holds one window, and the index wraps around.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.schedule.lowering.nest import Loop
from tilewright.schedule.lowering.regions import Range, Region
from tilewright.schedule.relations import Guard
from tilewright.te.index import ONE, ZERO, Index, as_index, is_nonnegative, minimum, total


@dataclass(frozen=True)
class Slide:
    dimension: int
    step: int
    has_moved: Index  # 0 in the first iteration, and then 1.
    loops: Sequence[Loop]

    def first_new(self, window: Range, at_first: Index) -> Index:
        """The first index to compute. In the first iteration it is `at_first`."""
        return at_first + self.has_moved * (window.last - self.step + 1 - at_first)


def find_slide(region: Region, between: Sequence[Loop], guards: Iterable[Guard]) -> Slide | None:
    """`between` are the loops inside the storage, and `guards` those of the stages that they belong to."""
    between, guards = [loop for loop in between if loop.extent != 1], list(guards)
    for n in reversed(range(len(between))):
        # Loops that a split made count on together, so the window need not start again in each outer iteration.
        for first in range(n + 1):
            if slide := _along(region, between[first : n + 1], between[n + 1 :], guards):
                return slide
    return None


def _along(region: Region, chain: Sequence[Loop], inside: Sequence[Loop], guards: Sequence[Guard]) -> Slide | None:
    variables, count = {loop.var for loop in chain}, ZERO
    for loop in chain:
        count = count * loop.extent + loop.var

    def rate(index: Index) -> int | None:
        """How much it grows in each iteration, if that is always the same."""
        moving = index.partition(variables)[0]
        stride = moving.stride(chain[-1].var)
        return stride.const if stride is not None and stride.value is not None and moving == count * stride else None

    moving = [n for n, part in enumerate(region) if not variables.isdisjoint(part.start.free)]
    if len(moving) != 1 or (window := region[moving[0]]).extent.value is None or (rate(window.start) or 0) <= 0:
        return None
    # No iteration may be left out before one that runs, and those of the inner loops must be the same each time.
    is_cut = any(loop.start != 0 for loop in chain) or any(loop.stop is not None for loop in chain[1:])
    if is_cut or any((found := rate(guard.index)) is None or found > 0 for guard in guards):
        return None
    if any(loop.var in window.start.free or any(variables & end.free for end in loop.bounds) for loop in inside):
        return None
    return Slide(moving[0], rate(window.start) or 0, minimum(total(as_index(var) for var in variables), ONE), chain)


def folded(held: Range, window: Index) -> Range:
    """Room for a window. A power of two makes wrapping around cheap."""
    if window.value is None:
        return held
    size = as_index(1 << max(window.const - 1, 0).bit_length())
    return held if is_nonnegative(size - held.extent) else Range(held.start, size, folded=True)
