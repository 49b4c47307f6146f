"""From symbolic sizes to the list of formulas that the runtime works through."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce

from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.graph import Value
from tilewright.runtime.sizing import Formula, Guard, Sizing
from tilewright.te.index import Atom, Compound, Index, Var, as_index


class Formulas:
    def __init__(self, sizes: DynamicShapes | None) -> None:
        self._sizes = sizes or DynamicShapes(())
        self._is_needed, self._symbols = sizes is not None, list(self._sizes.dimensions)
        self._formulas: dict[Formula, int] = {Formula("number", 0): 0}
        self._known: dict[Index, int] = {}
        self._variables: dict[Hashable, int] = {}

    def variable(self, holds: Hashable) -> int:
        """The position of the variable for a size, or for the address of a block."""
        return self._variables.setdefault(holds, len(self._variables))

    def number(self, size: Index) -> int:
        """The position of the formula for a size."""
        if size not in self._known:
            terms = [
                self._chain("*", [*map(self._atom, term), *[self._add("number", scale)] * (scale != 1)])
                for term, scale in size.sorted_terms()
            ]
            self._known[size] = self._chain("+", terms + [self._add("number", size.const)] * (size.const != 0) or [0])
        return self._known[size]

    def sizing(self, outputs: Sequence[Value], memory: tuple[Index, Index, Index]) -> Sizing | None:
        if not self._is_needed:
            return None
        guards = tuple(
            Guard(self.number(index), text, tuple(sorted(map(self._symbols.index, index.free))))
            for index, text in self._sizes.guards.items()
        )
        shapes = tuple(tuple(self.number(as_index(dim)) for dim in value.shape) for value in outputs)
        arena, scratch, thread_scratch = map(self.number, memory)
        return Sizing(
            tuple(self._sizes.dimensions.values()),
            tuple(self._formulas),
            guards,
            shapes,
            (arena, scratch, thread_scratch),
            len(self._variables),
            self._sizes.samples(),
        )

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Compound):
            return self._add(atom.op, self.number(atom.left), self.number(atom.right))
        assert isinstance(atom, Var)
        if atom in self._sizes.dimensions:
            return self._add("dimension", self._symbols.index(atom))
        return self._add("variable", self.variable(atom))

    def _chain(self, op: str, operands: list[int]) -> int:
        return reduce(lambda left, right: self._add(op, left, right), operands)

    def _add(self, op: str, left: int, right: int = 0) -> int:
        return self._formulas.setdefault(Formula(op, left, right), len(self._formulas))
