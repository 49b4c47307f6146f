"""Reading the flatbuffer's tables, through the classes that the `tflite` package generates from its schema."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError

MAX_TEXT = 4096  # Bytes of a name.
MAX_LIST = 4096  # Entries of a shape, an option, or a list of operands.

_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4  # A list of no fields, and a table that points back to it.
_ENUMS = {
    "fused_activation_function": tflite.ActivationFunctionType,
    "mode": tflite.MirrorPadMode,
    "padding": tflite.Padding,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
}


@contextmanager
def reading() -> Iterator[None]:
    """The generated classes verify nothing, so an offset that leads out of the file fails only as it is followed."""
    try:
        yield
    except (struct.error, TypeError, ValueError, OverflowError):
        raise ModelError("the file is truncated or damaged: an offset or a length in it leads outside") from None


@cache
def names_of(enum: type) -> Mapping[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def vector(table: Any, field: str) -> Array:
    """A view of the file. It is empty if the field is absent."""
    found = getattr(table, f"{field}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.empty(0, np.int32)


def numbers(table: Any, field: str) -> tuple[Any, ...]:
    if (found := vector(table, field)).size > MAX_LIST:
        raise ModelError(f"its list of {_snake_case(field)} has {found.size} entries; the limit is {MAX_LIST}")
    return tuple(found.tolist())


def tables(table: Any, field: str, limit: int) -> list[Any]:
    if (count := getattr(table, f"{field}Length")()) > limit:
        raise ModelError(f"it lists {count} {_snake_case(field)}; the limit is {limit}")
    return [getattr(table, field)(index) for index in range(count)]


def entry(table: Any, field: str, index: int) -> Any:
    count = getattr(table, f"{field}Length")()
    if not 0 <= index < count:
        raise ModelError(f"it refers to number {index} of the {_snake_case(field)}, and there are {count}")
    return getattr(table, field)(index)


def member(union: Any, kind: str) -> Any:
    """The table in a union, as the class of this name."""
    if union is None:
        raise ModelError(f"its {kind} is missing")
    table = getattr(tflite, kind)()
    table.Init(union.Bytes, union.Pos)
    return table


def text(raw: bytes | None) -> str:
    if raw and len(raw) > MAX_TEXT:
        raise ModelError(f"a name has {len(raw)} bytes; the limit is {MAX_TEXT}")
    return (raw or b"").decode(errors="replace")


def read_options(operator: Any) -> tuple[dict[str, Any], list[str]]:
    """An operator's options by their names in the schema, and the names of those that differ from their defaults."""
    field = "BuiltinOptions2" if operator.BuiltinOptions2Type() else "BuiltinOptions"  # A union holds only 255 kinds.
    if not (number := getattr(operator, f"{field}Type")()) or (union := getattr(operator, field)()) is None:
        return {}, []
    if (kind := names_of(getattr(tflite, field)).get(number)) is None:
        raise UnsupportedError("its options are newer than the installed tflite package")
    defaults, slots = _description(kind)
    # Reading one field more than the schema has is enough: a writer leaves out trailing fields that are not set.
    if union.Get(flatbuffers.number_types.VOffsetTFlags, union.Pos - _to_fields(union)) > 4 + 2 * slots:
        raise UnsupportedError("it sets an option that is newer than the installed tflite package")
    options = _fields(member(union, kind))
    return options, [name for name, value in options.items() if value != defaults[name]]


def _to_fields(union: Any) -> int:
    return int(union.Get(flatbuffers.number_types.SOffsetTFlags, union.Pos))


@cache
def _description(kind: str) -> tuple[Mapping[str, Any], int]:
    """The defaults of a table of options, and how many fields it has room for."""
    builder = flatbuffers.Builder()
    getattr(tflite, f"{kind}Start")(builder)
    return _fields(member(flatbuffers.Table(*_EMPTY_TABLE), kind)), len(builder.current_vtable)


def _fields(table: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in vars(type(table)):
        # A composite's attributes may be long, and are only for those who do not run its decomposition.
        if re.match("_|Init$|GetRootAs|CompositeAttributes|.*(AsNumpy|Length|IsNone|BufferHasIdentifier)$", field):
            continue
        name = _snake_case(field)
        found[name] = numbers(table, field) if hasattr(table, f"{field}AsNumpy") else getattr(table, field)()
        if name in _ENUMS:
            if found[name] not in names_of(_ENUMS[name]):
                raise UnsupportedError(f"its {name} has the unknown value {found[name]}")
            found[name] = names_of(_ENUMS[name])[found[name]]
    return found


def _snake_case(field: str) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", field).lower()
