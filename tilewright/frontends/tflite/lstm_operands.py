"""The 23 operands that follow an LSTM's sequence, by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.errors import ModelError

T = TypeVar("T")
COUNT = 23


@dataclass(frozen=True)
class LstmOperands(Generic[T]):
    """Gates go by the letters i, f, c and o. Where "i" is missing, that gate is one less the forget gate."""

    inputs: dict[str, T]
    recurrent: dict[str, T]
    peepholes: dict[str, T]
    biases: dict[str, T]
    norms: dict[str, T]
    projection: T | None
    projection_bias: T | None
    hidden: T
    cell: T

    @staticmethod
    def of(operands: Sequence[T | None]) -> LstmOperands[T]:
        if len(operands) > COUNT:
            raise ModelError(f"it has {len(operands) + 1} inputs, and takes {COUNT + 1}")
        given = [*operands, *[None] * (COUNT - len(operands))]

        def gates(start: int, names: str = "ifco", *, optional: bool = False) -> dict[str, T]:
            found = {name: x for name, x in zip(names, given[start:]) if x is not None}
            if "".join(found) != names[given[0] is None :] and (found or not optional):
                raise ModelError("some of its weights are missing")
            return found

        projection, bias, hidden, cell = given[15:19]
        if hidden is None or cell is None:
            raise ModelError("its state or its cell is missing")
        groups = gates(0), gates(4), gates(8, "ifo", optional=True), gates(11), gates(19, optional=True)
        return LstmOperands(*groups, projection, bias, hidden, cell)
