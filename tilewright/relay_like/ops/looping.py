"""What the operators with hand-written loops have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright import te
from tilewright.te.expr import Operand, to_node
from tilewright.te.index import Index, product

MIN_SHARED_STEPS = 8192  # Waking the other threads takes about as long as this many scalar steps.


class Variable:
    """A scalar that the loops can change. A Python `int` makes an int64."""

    def __init__(self, builder: te.LoopBuilder, value: Operand, name: str) -> None:
        self._cell = builder.allocate("int64" if type(value) is int else to_node(value).dtype, (), name)
        self.set(value)

    @property
    def now(self) -> te.Expr:
        """It is read anew by each statement that uses it."""
        value: te.Expr = self._cell[()]
        return value

    def set(self, value: Operand) -> None:
        self._cell[()] = value


def sharing(steps: Index) -> str:
    """The kind for independent loops that take so many steps in all."""
    return "parallel" if steps.hi >= MIN_SHARED_STEPS else "serial"


@contextmanager
def each_index(builder: te.LoopBuilder, dims: Sequence[Index], kind: str = "serial") -> Iterator[tuple[Any, ...]]:
    """Loops over a shape in row-major order."""
    with ExitStack() as loops:
        yield tuple(loops.enter_context(builder.for_range(0, dim, kind=kind)) for dim in dims)


@contextmanager
def in_vectors(builder: te.LoopBuilder, dims: Sequence[Index]) -> Iterator[tuple[Any, ...]]:
    """One vector loop over all of a shape, so that a short last axis still fills the vectors."""
    with builder.for_range(0, product(dims), kind="vectorize") as flat:
        if product(dims) == 0:
            yield (flat,) * len(dims)
        else:
            yield tuple(flat // product(dims[axis + 1 :]) % dim for axis, dim in enumerate(dims))
