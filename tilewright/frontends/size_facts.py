"""What an import knows of a model's open dimensions, and what it has had to assume.

Each assumption becomes a requirement, which the compiled model checks before it runs. Most are learnt from failure:
when an operator needs two sizes to be equal, `learn` finds what would make them so, and the import starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.relay_like.dimensions import OpenSizes, typical_value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.te.index import OPERATIONS, ZERO, Compound, Index, Var, as_index

MAX_MULTIPLE = 256  # Of which a dimension may be found to need to be one.
MAX_CHOICES = 4  # Minima and maxima in two sizes that are to be made equal.


class _Symbol(Var):
    __slots__ = ("facts",)
    facts: SizeFacts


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
        self._proved: dict[tuple[Index, bool], bool] = {}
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
        for unless_empty, (claim, answer) in itertools.product((False, True), ((index, True), (-1 - index, False))):
            if self._proves(claim, unless_empty):
                for symbol in sorted(claim.free, key=lambda each: each.order) if unless_empty else ():
                    if self._dimensions[symbol].role != "history":
                        self.require(as_index(symbol) - 1)
                return answer
        return None

    def _proves(self, index: Index, unless_empty: bool = False) -> bool:
        if (index, unless_empty) not in self._proved:
            values = {}
            for symbol, (low, high) in self._known.items():
                low = max(low, unless_empty and self._dimensions[symbol].role != "history")
                values[symbol] = as_index(Var(symbol.name, max(high - low, 0) + 1)) + low
            claims = [index, *(index - fact for fact in self._requirements if fact.free & index.free)]
            self._proved[index, unless_empty] = any(
                form.substitute(values).lo >= 0 for claim in claims for form in (claim, _without_divisions(claim))
            )
        return self._proved[index, unless_empty]

    # Assumptions.

    def require(self, index: Index, claim: str = "") -> None:
        """From here on, `index >= 0`."""
        if isinstance(both := index.atom, Compound) and both.op == "min":
            claim = claim or self.describe(index)
            self.require(both.left, claim)
            self.require(both.right, claim)
        elif not self._proves(index):
            self._requirements[index] = f"{self.place or 'the model'} needs that {claim or self.describe(index)}"
            self._proved.clear()
            for symbol in index.free:
                if (step := index.stride(symbol)) and step.value and (rest := index - step * symbol).value is not None:
                    (low, high), bound = self._known[symbol], rest.const // abs(step.const)
                    self._known[symbol] = (max(low, -bound), high) if step.const > 0 else (low, min(high, bound))

    def describe(self, index: Index) -> str:
        """`index >= 0`, in words."""
        if isinstance(both := index.atom, Compound) and both.op in ("min", "max"):
            if both.op == "min" and both.left == -both.right:
                return self.describe(both.left).replace(" at least", "").replace(" at most", "")
            return (" and " if both.op == "min" else " or ").join(map(self.describe, (both.left, both.right)))
        rising = Index({term: scale for term, scale in index.terms.items() if scale > 0})
        falling = rising - index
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
        before = len(self._requirements)
        for facts in _ways_to_cancel(first - second):
            if not any(self._proves(-1 - fact) for fact in facts):
                for fact in facts:
                    self.require(fact)
                return len(self._requirements) > before
        atoms = [atom for atom in (first - second).atoms() if isinstance(atom, Compound) and atom.op in ("//", "%")]
        divided = sorted({symbol for atom in atoms for symbol in atom.left.free}, key=lambda each: each.order)
        for multiple in range(2, MAX_MULTIPLE + 1) if divided else ():
            forms = {symbol: as_index(symbol) // multiple * multiple for symbol in divided}
            if (first - second).substitute(forms) == 0:
                for symbol, form in forms.items():
                    self.equate(symbol.name, form)
                return len(self._requirements) > before
        alone = [(a.atom, b) for a, b in ((first, second), (second, first)) if isinstance(a.atom, Var)]
        # The later of two names gives way, and a dimension of the state last of all.
        for symbol, form in sorted(alone, key=lambda pair: (pair[0].name in self._histories, -pair[0].order[1])):
            if symbol not in form.free and not (self._proves(form - symbol - 1) or self._proves(symbol - form - 1)):
                self.equate(symbol.name, form)
                break
        return len(self._requirements) > before


def _without_divisions(index: Index) -> Index:
    """A positive multiple of a lower bound of `index`, in which divisions by numbers are no longer rounded."""
    for (atom, *others), scale in index.terms.items():
        if not others and isinstance(atom, Compound) and atom.op == "//" and (divisor := atom.right.value):
            rest, lowest = index - as_index(atom) * scale, atom.left - (divisor - 1) * (scale > 0)
            return _without_divisions(rest * divisor + lowest * scale)
    return index


def _ways_to_cancel(index: Index) -> Iterator[list[Index]]:
    """Each set of facts that settles the minima and maxima in `index` so that it is zero."""
    choices = dict.fromkeys(a for a in index.atoms() if isinstance(a, Compound) and a.op in ("min", "max"))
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
