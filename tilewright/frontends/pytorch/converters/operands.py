"""PyTorch's conventions for operands: type promotion, Python numbers beside tensors, and axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, SymInt
from tilewright.frontends.symbolic.size_fractions import Ratio
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis

Operand: TypeAlias = Value | bool | int | float
Integers: TypeAlias = Sequence[int]


@dataclass(frozen=True, eq=False)
class OpenFloat:
    """A Python float that follows from dynamic sizes. It can be an operand, and a size again if `ratio` is known."""

    value: Value  # A float64.
    ratio: Ratio | None

    def __bool__(self) -> NoReturn:
        raise NeedsFixedSizes("it needs the value of a float that follows from a dynamic dimension")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = None  # type: ignore[assignment]


_OF_NUMBERS = {bool: "bool", int: "int64", float: "float32", SymInt: "int64", OpenFloat: "float32"}


def aten(*names: str) -> list[str]:
    """Full names. "add.Tensor|Scalar" is two overloads, and "relu" the default one."""
    pairs = [name.partition(".")[::2] for name in names]
    return [f"aten.{op}.{overload}" for op, overloads in pairs for overload in (overloads or "default").split("|")]


def as_dtype(b: FoldingBuilder, x: Operand, dtype: str) -> Value:
    """A Python integer that does not fit wraps, as a tensor would."""
    if isinstance(x, Value):
        return b.convert(x, dtype)
    if isinstance(x, OpenFloat):
        return b.convert(x.value, dtype)
    if isinstance(x, SymInt):
        return b.constant(x, dtype)
    with np.errstate(all="ignore"):
        return b.constant(dtypes.convert(x, dtype))


def common_dtype(*operands: Operand) -> str:
    """As `torch.result_type`: tensors without axes, and then Python numbers, count only if of a higher kind."""
    tensors = [x for x in operands if isinstance(x, Value)]
    ranks = [
        [x.dtype for x in tensors if x.shape],
        [x.dtype for x in tensors if not x.shape],
        [_OF_NUMBERS[type(x)] for x in operands if not isinstance(x, Value)],
    ]
    return max((reduce(_promoted, found) for found in ranks if found), key=_kind)


def _kind(dtype: str) -> int:
    return 2 if dtypes.is_float(dtype) else int(dtype != "bool")


def _promoted(first: str, second: str) -> str:
    if first == second or _kind(first) != _kind(second):
        return max(first, second, key=_kind)
    if dtypes.BITS[first] != dtypes.BITS[second]:
        return max(first, second, key=dtypes.BITS.__getitem__)
    return "float32" if dtypes.is_float(first) else f"int{min(2 * dtypes.BITS[first], 64)}"


def countable(dtype: str) -> str:
    """The graph has no arithmetic on bools, and PyTorch's is that of 0 and 1."""
    return "uint8" if dtype == "bool" else dtype


def axis_of(x: Value, dim: int) -> int:
    """A tensor without axes answers to 0 and -1."""
    return to_axis(dim, max(x.type.rank, 1))


def axes_of(x: Value, dims: Integers | int | None) -> tuple[int, ...]:
    """The axes of a reduction. To name none is to name all."""
    named = [dims] if isinstance(dims, int) else dims
    return tuple(sorted({axis_of(x, dim) for dim in named}) if named and x.shape else range(x.type.rank))


def per_axis(values: Integers | int, rank: int) -> tuple[int, ...]:
    """One number stands for all spatial axes."""
    found = (values,) if isinstance(values, int) else tuple(values)
    return found * rank if len(found) == 1 else found


def with_an_axis(b: FoldingBuilder, x: Value) -> Any:
    return b.reshaped(x, x.shape or (1,))
