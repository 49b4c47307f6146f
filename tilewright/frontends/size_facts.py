"""What an import knows of a model's open dimensions, and what it has had to assume.

Each assumption becomes a requirement, which the compiled model checks before it runs. Most are learnt from failure:
when an operator needs two sizes to be equal, `learn` finds what would make them so, and the import starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.relay_like.dimensions import CheckedSize, OpenSizes, typical_value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.te.index import OPERATIONS, ZERO, Compound, Index, Var, as_index, without_divisions

MAX_MULTIPLE = 256  # Of which a dimension may be found to need to be one.
MAX_CHOICES = 4  # Minima and maxima in a claim, whose cases are then told apart.

_NONE: frozenset[Var] = frozenset()


class _Symbol(CheckedSize):
    __slots__ = ("facts",)
    facts: SizeFacts

    def require(self, index: Index) -> bool:
        if not self.facts.proves(index) and self.facts.proves(-1 - index):
            return False
        self.facts.require(index)
        return True


def facts_about(index: Index) -> SizeFacts:
    symbol = next(iter(index.free))
    assert isinstance(symbol, _Symbol)
    return symbol.facts


class SizeFacts:
    """`histories` are the dimensions that only state has. They start empty, and grow from call to call."""

    def __init__(self, ports: Sequence[Port], ranges: Mapping[str, Dimension], histories: Collection[str] = ()) -> None:
        self.ports, self.place = tuple(ports), ""  # `place` is the node that is being imported.
        self._ranges, self._histories = ranges, set(histories)
        self._symbols: dict[str, Var] = {}
        self._dimensions: dict[Var, Dimension] = {}
        self._forms: dict[Var, Index] = {}  # Of the dimensions that follow from others.
        self._requirements: dict[Index, str] = {}
        self._proved: dict[tuple[Index, frozenset[Var]], bool] = {}
        self._known: dict[Var, tuple[int, int]] = {}  # Each range, as requirements have narrowed it.
        shapes = [port.shape or () for port in ports]
        names = dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str))
        inner = {dim for shape in shapes for dim in shape[1:]}
        leading = {shape[0] for shape in shapes if len(shape) > 1} - inner
        for name in names:
            self._add(name, "history" if name in histories else "batch" if name in leading else "length")

    def shape(self, port: Port) -> tuple[Index, ...]:
        return tuple(as_index(dim) if isinstance(dim, int) else self.size(dim) for dim in port.shape or ())

    def size(self, name: str) -> Index:
        return as_index(self._symbols[name]).substitute(self._forms)

    def element(self, position: int, number: int) -> Index:
        """An element of an input as a size, such as the position at which a decoder writes."""
        name = self.ports[position].name + f"[{number}]" * bool(self.ports[position].shape)
        while name in self._symbols and self._dimensions[self._symbols[name]].element != (position, number):
            name += "'"  # An input may have the name of a dimension.
        if name not in self._symbols:
            self._add(name, "history", (position, number))
            # A negative number may mean something to the model, and is then compiled for by itself.
            self._requirements[as_index(self._symbols[name])] = f"{name} must be at least 0"
        return self.size(name)

    def _add(self, name: str, role: str, element: tuple[int, int] | None = None) -> None:
        dimension = replace(self._ranges.get(name, Dimension(name)), role=role, element=element)
        self._symbols[name] = symbol = _Symbol(name, typical=typical_value(dimension))
        symbol.facts, self._dimensions[symbol] = self, dimension
        self._known[symbol] = dimension.least, dimension.most

    def result(self) -> OpenSizes:
        """A dimension of the state that has turned out to be another takes that one's name, and so its first size."""
        same = {
            s: form
            for s, form in self._forms.items()
            if s.name in self._histories and (isinstance(form.atom, Var) or not form.free)
            if not any(self._dimensions[symbol].element for symbol in form.free)  # No shape would be checked by that.
        }
        names = {s.name: form.const if not form.free else str(form) for s, form in same.items() if s not in form.free}
        ports = [replace(p, shape=tuple(names.get(str(dim), dim) for dim in p.shape or ())) for p in self.ports]
        gone = {symbol: form for symbol, form in same.items() if symbol.name in names}
        requirements = {index.substitute(gone): text for index, text in self._requirements.items()}
        return OpenSizes(
            tuple(ports),
            {symbol: dimension for symbol, dimension in self._dimensions.items() if symbol not in gone},
            {index: text for index, text in requirements.items() if index != 0},
            {s: replace(self._dimensions[s], least=low, most=high) for s, (low, high) in self._known.items()},
            dict(self._forms),
        )

    # Proofs.

    def decide(self, index: Index) -> bool | None:
        """Whether `index >= 0`, or None if that depends on the sizes. If need be, tensors are taken not to be empty."""
        fillable = frozenset(symbol for symbol in index.free if self._dimensions[symbol].role != "history")
        for filled, (claim, answer) in itertools.product((_NONE, fillable), ((index, True), (-1 - index, False))):
            if self.proves(claim, filled):
                # Of a sum, one part is enough. What is empty at times, as a decoder's past is, tends to come last.
                for symbol in sorted(filled, key=lambda each: each.order, reverse=True):
                    if self.proves(claim, filled - {symbol}):
                        filled -= {symbol}
                    else:
                        self.require(as_index(symbol) - 1)
                return answer
        return None

    def proves(self, index: Index, filled: frozenset[Var] = _NONE) -> bool:
        """Whether `index >= 0` is certain, given that the dimensions in `filled` are not 0."""
        if (index := _undivided(index), filled) not in self._proved:
            values = {}
            for symbol, (low, high) in self._known.items():
                low = max(low, symbol in filled)
                values[symbol] = as_index(Var(symbol.name, max(high - low, 0) + 1)) + low
            claims = [index, *(index - fact for fact in self._requirements if fact.free & index.free)]
            found = any(
                form.substitute(values).lo >= 0 for claim in claims for form in (claim, without_divisions(claim))
            )
            if not found and (cases := _cases(index)):
                found = (all if cases.both else any)(self.proves(side, filled) for side in cases.sides)
            self._proved[index, filled] = found
        return self._proved[index, filled]

    # Assumptions.

    def require(self, index: Index, claim: str = "") -> None:
        """From here on, `index >= 0`."""
        if self.proves(index := _undivided(index)):
            return
        sides = [side for side in cases.sides if not self.proves(-1 - side)] if (cases := _cases(index)) else []
        if cases and (cases.both or len(sides) == 1):
            claim = claim or (self.describe(index) if cases.is_equation else "")
            for side in cases.sides if cases.both else sides:
                self.require(side, claim)
        else:
            self._requirements[index] = f"{self.place or 'the model'} needs that {claim or self.describe(index)}"
            self._proved.clear()
            for symbol in index.free:
                if (step := index.stride(symbol)) and step.value and (rest := index - step * symbol).value is not None:
                    (low, high), bound = self._known[symbol], rest.const // abs(step.const)
                    self._known[symbol] = (max(low, -bound), high) if step.const > 0 else (low, min(high, bound))

    def describe(self, index: Index) -> str:
        """`index >= 0`, in words."""
        if cases := _cases(index := _undivided(index)):
            if cases.is_equation:
                return self.describe(cases.sides[0]).replace(" at least", "").replace(" at most", "")
            sides = [side for side in cases.sides if side.terms] or cases.sides
            return (" and " if cases.both else " or ").join(map(self.describe, sides))
        for atom in index.atoms():
            if isinstance(atom, Compound) and atom.op == "//":
                rounded, whole = as_index(atom) * atom.right, atom.left - atom.left.const
                if (index, atom.left.const) in ((rounded - whole, 0), (whole - rounded, atom.right - 1)):
                    return f"{whole} is a multiple of {atom.right}"
        rising, falling = _sides(index)
        return (
            f"{rising} is at least {falling}" if rising.terms else f"{falling + index.const} is at most {index.const}"
        )

    def equate(self, name: str, form: Index) -> None:
        """From the next start on, the dimension is `form`."""
        symbol = self._symbols[name]
        claim = f"{name} is a multiple of {form.step}" if symbol in form.free else f"{name} is {form}"
        self.require(form - symbol, claim)
        self.require(symbol - form, claim)
        self._forms = {other: each.substitute({symbol: form}) for other, each in self._forms.items()} | {symbol: form}

    def learn(self, first: Index, second: Index) -> bool:
        """Assume what makes two sizes equal, if there is anything new that does."""
        before = len(self._requirements), self._forms
        for facts in _ways_to_cancel(first - second):
            if not any(self.proves(-1 - fact) for fact in facts):
                for fact in facts:
                    self.require(fact)
                if len(self._requirements) > before[0]:
                    return True
                break
        atoms = [atom for atom in (first - second).atoms() if isinstance(atom, Compound) and atom.op in ("//", "%")]
        divided = sorted({symbol for atom in atoms for symbol in atom.left.free}, key=lambda each: each.order)
        for multiple in range(2, MAX_MULTIPLE + 1) if divided else ():
            forms = {symbol: as_index(symbol) // multiple * multiple for symbol in divided}
            if (first - second).substitute(forms) == 0:
                for symbol in divided:
                    if (first - second).substitute(fewer := {s: f for s, f in forms.items() if s is not symbol}) == 0:
                        forms = fewer
                for symbol, form in forms.items():
                    self.equate(symbol.name, form)
                return (len(self._requirements), self._forms) != before
        pairs = (first, second), (second, first), _sides(first - second), _sides(second - first)
        alone = [(a.atom, b) for a, b in pairs if isinstance(a.atom, Var)]
        # Of two names, the later gives way, or the one that only the state has.
        for symbol, form in sorted(alone, key=lambda pair: (pair[0].name not in self._histories, -pair[0].order[1])):
            if symbol not in form.free and not (self.proves(form - symbol - 1) or self.proves(symbol - form - 1)):
                self.equate(symbol.name, form)
                break
        return (len(self._requirements), self._forms) != before


def _sides(index: Index) -> tuple[Index, Index]:
    """The terms that are added, and all that is taken from them."""
    rising = Index({term: scale for term, scale in index.terms.items() if scale > 0})
    return rising, rising - index


def _undivided(index: Index) -> Index:
    """The same claim, about the dividend if it is one about a quotient: `n // 4 >= 2` is `n >= 8`."""
    index //= index.step or 1
    for (atom, *others), scale in index.terms.items() if len(index.terms) == 1 else ():
        if not others and isinstance(atom, Compound) and atom.op == "//" and (divisor := atom.right.value):
            bound = index.const * divisor
            return _undivided(atom.left + bound if scale > 0 else bound + divisor - 1 - atom.left)
    return index


class _Cases(NamedTuple):
    """A claim with a minimum or a maximum in it, as two simpler ones of which both or either must hold."""

    both: bool
    sides: tuple[Index, Index]

    @property
    def is_equation(self) -> bool:
        return self.both and self.sides[0] == -self.sides[1]


def _cases(index: Index) -> _Cases | None:
    for (atom, *others), scale in index.sorted_terms() if len(_choices(index)) <= MAX_CHOICES else ():
        if not others and isinstance(atom, Compound) and atom.op in ("min", "max"):
            rest = index - as_index(atom) * scale
            return _Cases((atom.op == "min") == (scale > 0), (rest + atom.left * scale, rest + atom.right * scale))
    return None


def _choices(index: Index) -> list[Compound]:
    return list(dict.fromkeys(a for a in index.atoms() if isinstance(a, Compound) and a.op in ("min", "max")))


def _ways_to_cancel(index: Index) -> Iterator[list[Index]]:
    """Each set of facts that settles the minima and maxima in `index` so that it is zero."""
    choices = _choices(index)
    for lefts in itertools.product((True, False), repeat=len(choices)) if 0 < len(choices) <= MAX_CHOICES else ():
        facts: list[Index] = []
        if _settled(index, dict(zip(choices, lefts)), facts) == 0:
            yield facts


def _settled(index: Index, takes_left: Mapping[Compound, bool], facts: list[Index]) -> Index:
    total = ZERO + index.const
    for term, scale in index.terms.items():
        value = as_index(scale)
        for atom in term:
            if not isinstance(atom, Compound):
                value *= as_index(atom)
                continue
            left, right = (_settled(side, takes_left, facts) for side in (atom.left, atom.right))
            if atom in takes_left:
                taken, other = (left, right) if takes_left[atom] else (right, left)
                facts.append(other - taken if atom.op == "min" else taken - other)
            value *= taken if atom in takes_left else OPERATIONS[atom.op](left, right)
        total += value
    return total
