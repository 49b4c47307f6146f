"""What a program does between its steps, if values decide its branches, its loops or its sizes.

Such a program has *variables*. One holds a size that has been read from a tensor, or the address of a *block*: memory
for a tensor whose size has no useful bound, which is allocated as the program runs. Formulas can read variables.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

S = TypeVar("S")
T = TypeVar("T")
NewS = TypeVar("NewS")
NewT = TypeVar("NewT")

MAX_BLOCK_BYTES = 1 << 33

# The sizes and the tensors that each takes.
OPERANDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "set": (("variable", "value"), ()),
    "load": (("variable", "offset"), ("source",)),  # The text is the dtype.
    "store": (("value",), ("target",)),  # As an int64.
    "copy": (("offset", "bytes"), ("target", "source")),  # To that offset in the target.
    "swap": ((), ("target", "source")),  # Of two blocks, in place of a copy from one that is not read again.
    "allocate": (("bytes", "kept bytes"), ("target",)),  # The text says what for.
    "reserve": (("scratch bytes", "bytes for each thread"), ()),
    # Unless the first size is at least 0, stop. The message is the text, with any further sizes between its pieces.
    "require": (("claim",), ()),
    "assume": (("claim",), ()),  # As "require", but the source model might have gone on.
    # A block is entered, or repeated, if the claim is at least 0. It lasts until its "else" or its "end".
    "if": (("claim",), ()),
    "else": ((), ()),
    "while": (("claim", "variable that counts the trips"), ()),
    "end": ((), ()),
}


class Control(NamedTuple, Generic[S, T]):
    """While a model is planned, its operands are indices and values.

    In a program a size is the position of a formula, and a tensor is a base and the formula for its offset.
    """

    op: str
    sizes: tuple[S, ...] = ()
    tensors: tuple[T, ...] = ()
    text: tuple[str, ...] = ()
    before: int = 0  # The position of the step that comes next.

    def converted(self, size: Callable[[S], NewS], tensor: Callable[[T], NewT]) -> Control[NewS, NewT]:
        return Control(self.op, tuple(map(size, self.sizes)), tuple(map(tensor, self.tensors)), self.text, self.before)
