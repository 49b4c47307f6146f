"""Parsing what a statement is made of: sizes, types and attributes."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.relay_like.text.numbers import from_bits, parse_bits
from tilewright.relay_like.text.tokens import MAX_NESTING, Label, Line, unquote
from tilewright.relay_like.types import Blocked, Dim, TensorType
from tilewright.te.index import ONE, OPERATIONS, Compound, Index, Var, as_index
from tilewright.te.sizes import evaluate_size

# Sizes are multiplied out, so without limits a short line could take hours to read.
MAX_SIZE_ATOMS = 256
MAX_SIZE_OPERATIONS = 512

_OPERATIONS = {"+": Index.__add__, "-": Index.__sub__, "*": Index.__mul__, **OPERATIONS}
_WORDS = {"none": None, "true": True, "false": False}


class TermParser:
    """Reads from `line`, with the symbolic integers that have been declared."""

    def __init__(self, line: Line, symbols: Mapping[Label, Var]) -> None:
        self._line, self._symbols = line, symbols
        self._operations = 0

    def type(self) -> TensorType:
        line = self._line
        dtype = dtypes.dtype_name(line.take("word", "a type such as float32[2, 3]"))
        shape = line.enclosed("[]", self.size)
        check_product(shape)
        layout = None
        if line.accept("{"):
            axis = line.integer("the axis that is blocked")
            line.expect(":")
            layout = Blocked(axis, line.integer("the size of a block"))
            line.expect("}")
        return TensorType(tuple(shape), dtype, layout)

    def attribute(self) -> Any:
        line = self._line
        if line.next.text == "[":
            items = tuple(line.enclosed("[]", self.attribute))
            check_product(items)
            return items
        if line.next.kind == "string":
            return unquote(line.advance())
        if line.next.text in _WORDS:
            return _WORDS[line.advance()]
        negative = line.accept("-")
        if line.next.kind == "float" or line.next.text in ("inf", "nan"):
            return from_bits([parse_bits(line, "float64", negative=negative)], "float64").item()
        size = self.size(negative=negative)
        return size if size.value is None else size.const

    def size(self, *, negative: bool = False) -> Index:
        self._operations = 0
        return self._sum(negative=negative)

    def _sum(self, *, negative: bool = False) -> Index:
        size = self._product(negative=negative)
        while self._line.next.text in ("+", "-"):
            size = self._apply(self._line.advance(), size, self._product())
        return size

    def _product(self, *, negative: bool = False) -> Index:
        size = self._factor(negative=negative)
        while self._line.next.text in ("*", "//", "%"):
            size = self._apply(self._line.advance(), size, self._factor())
        return size

    def _factor(self, *, negative: bool = False) -> Index:
        line = self._line
        sign = -1 if negative or line.accept("-") else 1
        if line.next.text in ("min", "max"):
            return self._apply(line.advance(), *self._operands(2)) * sign
        if line.next.text == "(":
            return self._operands(1)[0] * sign
        if line.next.kind != "word":
            return as_index(line.integer("an integer or a size") * sign)
        label = Label.read(line.advance())
        if label not in self._symbols:
            name = label.as_size()
            raise ModelError(f"there is no size {name}; declare it with `size {name}`, or put a string in quotes")
        return as_index(self._symbols[label]) * sign

    def _operands(self, count: int) -> list[Index]:
        operands = self._line.enclosed("()", self._sum)
        if len(operands) != count:
            raise ModelError(f"expected {count} in these parentheses, found {len(operands)} sizes; a list is in []")
        return operands

    def _apply(self, op: str, left: Index, right: Index) -> Index:
        self._operations += 1
        if self._operations > MAX_SIZE_OPERATIONS:
            raise ModelError(f"a size has more than {MAX_SIZE_OPERATIONS} operations")
        if op in ("//", "%") and (right.lo < 0 or right.hi <= 0):
            raise ModelError(f"the divisor {right} is not known to be positive")
        return _checked(_OPERATIONS[op](left, right))


def agrees(declared: TensorType, inferred: TensorType) -> bool:
    """Whether two types are the same but for their layouts and the spelling of their sizes."""
    alike = (declared.dtype, declared.rank) == (inferred.dtype, inferred.rank)
    return alike and all(map(_same_size, declared.shape, inferred.shape))


def _same_size(first: Dim, second: Dim) -> bool:
    # How far a size simplifies depends on the release that wrote it, so two forms are compared by their values.
    # Trying some is enough: the inferred size is the one that is kept.
    if first == second:
        return True
    sizes = as_index(first), as_index(second)
    symbols = sorted(sizes[0].free | sizes[1].free, key=lambda var: var.order)
    rng = random.Random(0)
    for bits in range(1, 49):
        point = {symbol: rng.randint(1, 1 << rng.randint(1, bits)) for symbol in symbols}
        with suppress(ZeroDivisionError):
            if len({evaluate_size(size, point) for size in sizes}) > 1:
                return False
    return True


def check_product(items: Iterable[Any]) -> None:
    """Refuse a shape whose number of elements is too long a formula."""
    count = ONE
    for item in items:
        if isinstance(item, Index) and item.value is None:
            count = _checked(count * item)


def _checked(size: Index) -> Index:
    for count, _ in enumerate(size.atoms()):
        if count >= MAX_SIZE_ATOMS:
            raise ModelError(f"multiplied out, a size has more than {MAX_SIZE_ATOMS} factors")
    if any(abs(number) >> 64 for number in (size.const, *size.terms.values())):
        raise ModelError("a number in a size does not fit in 64 bits")
    if _depth(size) > MAX_NESTING:
        raise ModelError(f"the operations of a size nest deeper than {MAX_NESTING}")
    return size


def _depth(size: Index) -> int:
    compounds = [atom for term in size.terms for atom in term if isinstance(atom, Compound)]
    return max((1 + max(_depth(atom.left), _depth(atom.right)) for atom in compounds), default=0)
