"""What the operators with hand-written loops have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright import te
from tilewright.te.builder import Emitter, ExternOp, View, write_loops
from tilewright.te.expr import Operand, to_node
from tilewright.te.index import Index, product

MIN_SHARED_STEPS = 8192  # Waking the other threads takes about as long as this many scalar steps.
COPIED_AT_ONCE = 16384  # Elements that one thread takes of a copy.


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


def written_whole(
    name: str, inputs: Sequence[te.Tensor], types: Sequence[tuple[Sequence[Index], str]], loops: Emitter
) -> tuple[te.Tensor, ...]:
    """`te.extern` for loops that write every element of their results, which so need no zeros first."""
    op = ExternOp(name, inputs, types)
    op.body = write_loops(loops, name, inputs, op.outputs)
    return op.outputs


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
        yield _unflattened(flat, dims)


def copy_all(builder: te.LoopBuilder, source: View, target: View) -> None:
    dims = source.storage.dims
    size = product(dims)
    parts = (size.value or 0) // COPIED_AT_ONCE  # Only a fixed size shows that the parts are contiguous.

    def copy(start: te.Expr | int, count: Index | int) -> None:
        with builder.for_range(0, count, kind="vectorize") as step:
            at = _unflattened(step + start, dims)
            target[at] = source[at]

    if parts:
        with builder.for_range(0, parts, "part", "parallel" if parts > 2 else "serial") as part:
            copy(part * COPIED_AT_ONCE, COPIED_AT_ONCE)
    copy(parts * COPIED_AT_ONCE, size - parts * COPIED_AT_ONCE)


def any_in_vectors(builder: te.LoopBuilder, count: Index | int, test: Callable[[te.Expr], Operand]) -> te.Expr:
    """Whether `test` holds for some number below `count`."""
    found = Variable(builder, False, "found")
    with builder.for_range(0, count, kind="vectorize") as at, builder.if_scope(test(at)):
        found.set(True)
    return found.now


def _unflattened(flat: te.Expr, dims: Sequence[Index]) -> tuple[Any, ...]:
    if product(dims) == 0:
        return (flat,) * len(dims)
    return tuple(flat // product(dims[axis + 1 :]) % dim for axis, dim in enumerate(dims))
