"""The values of a module, with broadcasts put off for as long as possible.

StableHLO spells out every broadcast, even of a number. The graph's elementwise operators broadcast by themselves, and
passes know a bias, a scale or an epsilon by its small shape. So a broadcast is built only for a reader that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.types import Dim


@dataclass(frozen=True, eq=False)
class Stretched:
    """`value`, broadcast to `shape` by NumPy's rule."""

    value: Value
    shape: tuple[Dim, ...]

    @property
    def dtype(self) -> str:
        return self.value.dtype


Operand: TypeAlias = Value | Stretched


def as_dims(shape: Sequence[Any]) -> tuple[Dim, ...]:
    """The shape as a value has it. Dynamic sizes are then equal only if they always are, so any two can be compared."""
    return TensorType(tuple(shape), "bool").shape


def is_always(size: Any, other: Any) -> bool:
    return as_dims([size]) == as_dims([other])


def stretched(value: Value, shape: Sequence[Any]) -> Operand:
    return value if value.shape == (dims := as_dims(shape)) else Stretched(value, dims)


def sizes(x: Operand) -> tuple[int, ...]:
    return shape_of(Value("", TensorType(x.shape, x.dtype)))


def compact(x: Operand) -> Value:
    return x.value if isinstance(x, Stretched) else x


def is_all_of(x: Value, shape: Sequence[Any]) -> bool:
    """Whether `x` has as many elements as `shape`."""
    return x.type.size == TensorType(tuple(shape), x.dtype).size


def whole(b: FoldingBuilder, x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    return b.reshaped(x.value, x.shape) if is_all_of(x.value, x.shape) else b.expanded(x.value, x.shape)


def number_in(x: Operand) -> Any:
    """The one number that a constant holds, or None."""
    data = compact(x).data
    return data.item() if data is not None and data.size == 1 else None


def part(b: FoldingBuilder, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    """`count` elements along one axis."""
    if step == 1 and is_always(start, 0) and is_always(count, x.shape[axis]):
        return x
    return cast(Value, b.slice_along(x, axis, start, count, step))
