"""The values of a module, with broadcasts put off for as long as possible.

StableHLO spells out every broadcast, even of a number. The graph's elementwise operators broadcast by themselves, and
passes know a bias, a scale or an epsilon by its small shape. So a broadcast is built only for a reader that needs it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.relay_like import Value
from tilewright.relay_like.ops.stages import replaced


@dataclass(frozen=True, eq=False)
class Stretched:
    """`value`, broadcast to `shape` by NumPy's rule."""

    value: Value
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.value.dtype


Operand: TypeAlias = Value | Stretched


def stretched(value: Value, shape: Sequence[int]) -> Operand:
    return value if value.shape == tuple(shape) else Stretched(value, tuple(shape))


def sizes(x: Operand) -> tuple[int, ...]:
    return x.shape if isinstance(x, Stretched) else shape_of(x)


def compact(x: Operand) -> Value:
    return x.value if isinstance(x, Stretched) else x


def whole(b: FoldingBuilder, x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    result: Value = b.call(
        "reshape" if size_of(x.value) == math.prod(x.shape) else "broadcast_to", x.value, shape=x.shape
    )
    return result


def number_in(x: Operand) -> Any:
    """The one number that a constant holds, or None."""
    data = compact(x).data
    return data.item() if data is not None and data.size == 1 else None


def reshaped(b: FoldingBuilder, x: Value, shape: Sequence[int]) -> Value:
    result: Value = x if x.shape == tuple(shape) else b.reshape(x, shape=shape)
    return result


def transposed(b: FoldingBuilder, x: Value, perm: Sequence[int]) -> Value:
    result: Value = x if list(perm) == sorted(perm) else b.transpose(x, perm=perm)
    return result


def in_order(b: FoldingBuilder, x: Value, places: Sequence[Any]) -> Value:
    """`x` with its axes sorted by their `places`."""
    return transposed(b, x, sorted(range(len(places)), key=places.__getitem__))


def part(b: FoldingBuilder, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    """`count` elements along one axis."""
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = (replaced((rest,) * x.type.rank, axis, own) for rest, own in ((0, start), (1, step)))
    result: Value = b.slice(x, starts=starts, sizes=replaced(x.shape, axis, count), steps=steps)
    return result
