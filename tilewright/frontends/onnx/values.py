"""Sequences and optionals. They exist only while a model is imported: the graph holds just the tensors in them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.packed_sequences import Form, PackedSequence, common_form, pack
from tilewright.relay_like import Value
from tilewright.relay_like.types import Dim


@dataclass(frozen=True, eq=False)
class SequenceValue:
    dtype: str
    tensors: tuple[Value, ...] = ()

    @property
    def shapes(self) -> list[tuple[Dim, ...]]:
        return [x.shape for x in self.tensors]

    def packed(self, b: FoldingBuilder, form: Form) -> PackedSequence:
        return pack(b, self.tensors, form)

    def common_form(self, other: Any) -> Callable[[FoldingBuilder, Any], Any]:
        is_alike = isinstance(other, SequenceValue) and len(other.tensors) == len(self.tensors)
        return (lambda b, sequence: sequence) if is_alike else common_form(self, other)


@dataclass(frozen=True, eq=False)
class OptionalValue:
    element: Value | AnySequence | None


class NarrowValue(Value):
    """An initialiser of 4- or 2-bit integers, each widened to a byte. A converter gets one only if it asks for that."""


AnySequence: TypeAlias = SequenceValue | PackedSequence
Operand: TypeAlias = Value | AnySequence | OptionalValue

KINDS: dict[type, str] = {
    Value: "a tensor",
    NarrowValue: "a tensor of 4- or 2-bit integers",
    SequenceValue: "a sequence",
    PackedSequence: "a sequence",
    OptionalValue: "an optional",
}
