"""The values of the resource variables at one point of a graph. A handle is a variable's number, as a constant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.errors import UnsupportedError
from tilewright.relay_like import Value


@dataclass(frozen=True)
class Resources:
    """Branches and loops carry those that are `changing`, and only read the others."""

    changing: Mapping[int, Value] = field(default_factory=dict)
    fixed: Mapping[int, Value] = field(default_factory=dict)

    @property
    def values(self) -> list[Value]:
        return list(self.changing.values())

    def frozen(self) -> Resources:
        return Resources({}, {**self.fixed, **self.changing})

    def split(self, results: Sequence[Value]) -> tuple[list[Value], Resources]:
        """Take the new values of these off the end of some results."""
        count = len(results) - len(self.changing)
        return list(results[:count]), Resources(dict(zip(self.changing, results[count:])), self.fixed)

    def find(self, handle: Value) -> tuple[int, Value]:
        """The number of a variable, and its value."""
        known = {**self.fixed, **self.changing}
        if handle.data is None or handle.data.size != 1 or (number := handle.data.item()) not in known:
            raise UnsupportedError("which variable it means is known only when the model runs")
        return number, known[number]
