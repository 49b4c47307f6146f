"""How a program that serves many shapes finds the numbers for one call.

The sizes that its kernels take, the places of its tensors and the choice among a kernel's buckets are all formulas
of the dynamic dimensions, and of the variables of `flow.py`. They stand in one list,
in which each refers to earlier ones by position.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import InputError

MAX_SIZE = (1 << 31) - 1  # Of one dimension.
MAX_VALUE = 1 << 62  # Of a formula, either side of zero.

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // b if b > 0 else 0,
    "%": lambda a, b: a % b if b > 0 else 0,
    "min": min,
    "max": max,
}


class UnmetRequirement(InputError):
    """The sizes are within their ranges, but not such as the program was compiled for."""


@dataclass(frozen=True)
class Dimension:
    """A dynamic dimension and its range, both ends included."""

    name: str
    least: int = 0
    most: int = MAX_SIZE
    role: str = "length"  # Or "batch", or "history" if it grows from call to call.
    element: tuple[int, int] | None = None  # If it is no input's size but a number in one: which input, and where.

    def check(self, size: int) -> None:
        if not self.least <= size <= self.most:
            raise InputError(f"the dimension {self.name} is {size}, outside its range of {self.least} to {self.most}")


class Formula(NamedTuple):
    """The "number" `left`, the "dimension" or the "variable" at that position, or an operation on earlier formulas."""

    op: str
    left: int
    right: int = 0


class Guard(NamedTuple):
    formula: int  # It must be at least 0.
    text: str
    dimensions: tuple[int, ...]  # Those that it is about.


@dataclass(frozen=True)
class Sizing:
    dimensions: tuple[Dimension, ...]
    formulas: tuple[Formula, ...]  # The first is the number 0.
    guards: tuple[Guard, ...]
    outputs: tuple[tuple[int, ...], ...]  # The shapes. These and `memory` are formulas.
    memory: tuple[int, int, int]  # The bytes of the arena, of scratch memory, and of each thread's.
    variables: int = 0
    samples: tuple[Mapping[str, int], ...] = ()  # Sizes across the ranges, at which it is tuned. A file lacks them.

    def evaluate(self, sizes: Sequence[int]) -> list[int]:
        """Every formula, for a size of each dimension. A variable counts as 0."""
        values: list[int] = []
        for op, left, right in self.formulas:
            if op in OPERATIONS:
                values.append(max(min(OPERATIONS[op](values[left], values[right]), MAX_VALUE), -MAX_VALUE))
            else:
                values.append(left if op == "number" else sizes[left] if op == "dimension" else 0)
        return values

    @property
    def varying(self) -> set[int]:
        """The formulas that read a variable, and so can be worked out only as the program runs."""
        found: set[int] = set()
        for position, (op, left, right) in enumerate(self.formulas):
            if op == "variable" or (op in OPERATIONS and (left in found or right in found)):
                found.add(position)
        return found
