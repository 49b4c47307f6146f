"""What a graph's symbolic integers stand for, and the values that its kernels are scheduled for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_SIZE, Dimension
from tilewright.te.index import Index, Var, as_index

USUAL_MOST = {"batch": 16, "length": 512, "history": 512}  # Where a dimension is given no range.
USUAL_COUNT = 256
POSITIONS = (0.5, 0.9)  # In the ranges, for the buckets of a kernel: see `typical_value`.
MIDDLE = 0.7


class CheckedSize(Var):
    """A symbolic integer of a model that checks guards at each call. Operators add theirs through it."""

    __slots__ = ()

    def require(self, index: Index) -> bool:
        """From here on, `index >= 0`. False if that cannot be."""
        raise NotImplementedError


@dataclass(frozen=True)
class DynamicShapes:
    ports: tuple[Port, ...]  # The graph's inputs, with each dynamic dimension by its name.
    dimensions: Mapping[Var, Dimension] = field(default_factory=dict)
    guards: Mapping[Index, str] = field(default_factory=dict)  # Each must be at least 0, and says why.
    usual: Mapping[Var, Dimension] = field(default_factory=dict)  # The ranges, as far as the guards allow.
    forms: Mapping[Var, Index] = field(default_factory=dict)  # Of the dimensions that follow from others.
    points: tuple[Mapping[str, int], ...] = ()  # Sizes by name that a user's samples have, for the shape buckets.
    is_narrowed: bool = False  # Whether some guards rule out sizes that the source model takes.

    @property
    def is_unconstrained(self) -> bool:
        """Whether every symbol is a dimension of an input, and may have any value."""
        free = all((d.least, d.most, d.element) == (0, MAX_SIZE, None) for d in self.dimensions.values())
        return free and not (self.guards or self.forms)

    def samples(self) -> tuple[dict[str, int], ...]:
        """Sizes by name, from small to large, that meet the guards."""
        found: list[dict[str, int]] = []
        for position in (0, *POSITIONS):
            free = {s: as_index(0 if d.element else typical_value(d, position)) for s, d in self.usual.items()}
            values = {symbol: self.forms.get(symbol, as_index(symbol)).substitute(free) for symbol in self.dimensions}
            sizes = {symbol.name: value.const for symbol, value in values.items()}
            in_range = all(each.least <= sizes[each.name] <= each.most for each in self.dimensions.values())
            if in_range and sizes not in found and all(x.substitute(values).const >= 0 for x in self.guards):
                found.append(sizes)
        return tuple(found)


def typical_count(limit: int) -> int:
    """For a size that values decide."""
    return min(limit // 4 + 1, USUAL_COUNT)


def typical_value(dimension: Dimension, position: float = MIDDLE) -> int:
    """A value in the dimension's range, from its start at `position` 0 to its end at 1, by equal factors."""
    low = min(max(dimension.least, 1), dimension.most)
    high = dimension.most if dimension.most < MAX_SIZE else max(USUAL_MOST[dimension.role], 4 * low)
    # Large batches of long inputs are rare, and a history is mostly long.
    position = {"batch": position**8, "length": position, "history": 0.85}[dimension.role]
    return round(float(low * (high / max(low, 1)) ** position))
