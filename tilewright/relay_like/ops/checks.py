"""Checks on operands and attributes. Each raises `ModelError`, to which the registry adds the operator's call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from tilewright import dtypes, te
from tilewright.errors import ModelError, SizeMismatch
from tilewright.relay_like.dimensions import CheckedSize
from tilewright.relay_like.types import Dim
from tilewright.te.expr import to_size
from tilewright.te.index import Index

Kind: TypeAlias = Literal["anything", "numbers", "floats", "integers", "bools"]

_KINDS: dict[Kind, Callable[[str], bool]] = {
    "anything": lambda dtype: True,
    "numbers": lambda dtype: dtype != "bool",
    "floats": dtypes.is_float,
    "integers": dtypes.is_integer,
    "bools": lambda dtype: dtype == "bool",
}


def check_dtypes(kind: Kind, *tensors: te.Tensor) -> None:
    """The tensors must share one dtype of this kind. Formats differ in how they promote, so importers do that."""
    found = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(found) > 1:
        raise ModelError(f"the operands mix {' and '.join(found)}; cast them to one dtype")
    if not _KINDS[kind](found[0]):
        raise ModelError(f"expected {kind}, not {found[0]}")


def check_one_of(allowed: Sequence[str], **tensors: te.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in allowed:
            raise ModelError(f"{name} is {tensor.dtype}, not {' or '.join(allowed)}")


def check_same(first: Sequence[Dim], second: Sequence[Dim], complaint: str) -> None:
    """Two shapes must be equal."""
    if len(first) != len(second):
        raise ModelError(complaint)
    if unequal := [pair for pair in zip(first, second) if pair[0] != pair[1]]:
        raise SizeMismatch(complaint, unequal[0])


def check_at_least(size: Index, least: Dim, complaint: str) -> None:
    """If that depends on dynamic dimensions, it becomes a guard. Other symbols are checked once they have values."""
    slack = size - least
    symbols = [symbol for symbol in slack.free if isinstance(symbol, CheckedSize)]
    if slack.hi < 0 or (slack.lo < 0 and len(symbols) == len(slack.free) and not symbols[0].require(slack)):
        raise ModelError(complaint)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, not one of {', '.join(map(repr, choices))}")


def check_flag(name: str, value: Any) -> None:
    check_choice(name, value, (False, True))


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, int | float):
        raise ModelError(f"{name} is {value!r}, not a number")


def to_tuple(name: str, values: Any, length: int | None = None) -> tuple[Any, ...]:
    if not isinstance(values, tuple):
        raise ModelError(f"{name} is {values!r}, not a tuple")
    if length is not None and len(values) != length:
        raise ModelError(f"{name} has {len(values)} entries, and needs {length}")
    return values


def to_integers(name: str, values: Any, length: int | None = None, *, least: int | None = None) -> tuple[int, ...]:
    for value in to_tuple(name, values, length):
        if type(value) is not int:
            raise ModelError(f"{name} holds {value!r}, which is not an integer")
        if least is not None and value < least:
            raise ModelError(f"{name} holds {value}, which is less than {least}")
    return tuple(values)


def to_steps(name: str, values: Any, length: int) -> tuple[int, ...]:
    """Strides or dilations, which are ones by default."""
    return to_integers(name, (1,) * length if values is None else values, length, least=1)


def to_sizes(name: str, values: Any, length: int | None = None) -> tuple[Index, ...]:
    """Non-negative integers or symbolic sizes."""
    return tuple(to_size(value, name) for value in to_tuple(name, values, length))


def to_pads(pads: Any, length: int) -> tuple[tuple[Index, ...], ...]:
    """A pair (before, after) for each of `length` dimensions."""
    return tuple(to_sizes("an entry of pads", pair, 2) for pair in to_tuple("pads", pads, length))


def to_axis(axis: Any, rank: int) -> int:
    """The axis as counted from the front. A negative one counts from the back."""
    if type(axis) is not int or not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis!r} in a tensor of {rank} dimensions")
    return axis % rank


def to_axes(axes: Any, rank: int) -> tuple[int, ...]:
    found = tuple(to_axis(axis, rank) for axis in to_tuple("axes", axes))
    if len(set(found)) < len(found):
        raise ModelError(f"the axes {axes} name one axis twice")
    return found
