"""Sequences and optionals. They exist only while a model is imported: the graph holds just the tensors in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tilewright.relay_like import Value


@dataclass(frozen=True, eq=False)
class SequenceValue:
    dtype: str
    tensors: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class OptionalValue:
    element: Value | SequenceValue | None


class NarrowValue(Value):
    """An initialiser of 4- or 2-bit integers, each widened to a byte. A converter gets one only if it asks for that."""


Operand: TypeAlias = Value | SequenceValue | OptionalValue

KINDS: dict[type, str] = {
    Value: "a tensor",
    NarrowValue: "a tensor of 4- or 2-bit integers",
    SequenceValue: "a sequence",
    OptionalValue: "an optional",
}
