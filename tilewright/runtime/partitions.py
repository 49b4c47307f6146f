"""Models whose shapes or control flow depend on values, and which are therefore partitioned.

A partition is a program and then a question about what it computed. The next is compiled for the answer, when that
is first given. An ordinary model is one partition, with no question.

The arrays of a call stand in a list of *slots*: the model's inputs, and then the results of each partition and loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError

Body: TypeAlias = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class Look:
    """What does this slot hold? The answer is its bytes."""

    origin: str  # Who asks, and why.
    slot: int

    def answer(self, slots: list[Array], body: Body | None) -> Hashable:
        return slots[self.slot].tobytes()


@dataclass(frozen=True)
class Repeat:
    """Run a loop, and add its results to the slots. The answer is their shapes and dtypes.

    The body is a model of its own. It takes the iteration's number, the condition, the carried values and the
    invariant ones. It returns the condition, the carried values, and one element of each stacked result.
    """

    origin: str
    count: int | None  # These four are slots. Without a count or a condition, that one sets no limit.
    condition: int | None
    carried: tuple[int, ...]
    invariant: tuple[int, ...]
    empty: tuple[tuple[tuple[int, ...], str], ...]  # The elements' shapes and dtypes, should the body never run.

    def answer(self, slots: list[Array], body: Body | None) -> Hashable:
        assert body is not None
        count = math.inf if self.count is None else slots[self.count].item()
        going = np.array(True) if self.condition is None else slots[self.condition]
        carried, invariant = ([slots[slot] for slot in group] for group in (self.carried, self.invariant))
        rows: list[list[Array]] = []
        done = 0
        while done < count and (self.condition is None or going.item()):
            going, *results = body([np.array(done, np.int64), going, *carried, *invariant])
            if going.size != 1:
                raise ExecutionError(f"{self.origin}: the condition has shape {going.shape}, and must be one value")
            carried, done = results[: len(carried)], done + 1
            rows += [results[len(carried) :]] if self.empty else []
        stacked = [self._stack([row[n] for row in rows], *kind) for n, kind in enumerate(self.empty)]
        slots += carried + stacked
        return tuple((array.shape, array.dtype.name) for array in carried + stacked)

    def _stack(self, elements: list[Array], shape: tuple[int, ...], dtype: str) -> Array:
        if len(shapes := {element.shape: None for element in elements}) > 1:
            first, second, *_ = shapes
            raise ExecutionError(f"{self.origin}: a stacked result has shape {first} once, and {second} another time")
        return np.stack(elements) if elements else np.empty((0, *shape), dtypes.to_numpy(dtype))


Question: TypeAlias = Look | Repeat
