"""What the stages of every operator have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright import dtypes, te
from tilewright.dtypes import HALVES
from tilewright.te.expr import Size

FEW_TERMS = 64  # So many can be summed or multiplied one by one in float32, to within 4e-6.


def stage(name: str, shape: Iterable[Size], element: Callable[..., Any]) -> te.Tensor:
    """`te.compute` for exactly one result."""
    result: te.Tensor = te.compute(shape, element, name)
    return result


def widen(value: te.Expr) -> te.Expr:
    """An operator on 16-bit floats works in float32 and rounds once, at the end."""
    return value.astype("float32") if value.dtype in HALVES else value


def running_dtype(dtype: str) -> str:
    """For a sum or a product that takes its terms one by one, however many. Its rounding must not add up."""
    return "float64" if dtypes.is_float(dtype) else dtype


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """A shape or an index with `new` in place of its entry at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])
