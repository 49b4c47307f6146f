"""What an import knows of a model's dynamic dimensions, and what it has had to assume.

Each assumption becomes a guard, which the compiled model checks before it runs. Most are learnt from failure:
when an operator needs two sizes to be equal, `learn` finds what would make them so, and the import starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.frontends.symbolic.size_claims import cases_of, describe, sides_of, undivided, ways_to_cancel
from tilewright.relay_like.dimensions import CheckedSize, DynamicShapes, typical_value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.te.index import Compound, Index, Var, as_index, without_divisions

MAX_MULTIPLE = 256  # Of which a dimension may be found to need to be one.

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


@dataclass(frozen=True)
class _Guess:
    """That `index >= 0`, and what was known before."""

    index: Index
    place: str
    guards: dict[Index, str]
    forms: dict[Var, Index]
    known: dict[Var, tuple[int, int]]


class SizeFacts:
    """`histories` are the dimensions that only state has. They start empty, and grow from call to call."""

    def __init__(self, ports: Sequence[Port], ranges: Mapping[str, Dimension], histories: Collection[str] = ()) -> None:
        self.ports, self.place = tuple(ports), ""  # `place` is the node that is being imported.
        self._ranges, self._histories = ranges, set(histories)
        self._symbols: dict[str, Var] = {}
        self._dimensions: dict[Var, Dimension] = {}
        self._forms: dict[Var, Index] = {}  # Of the dimensions that follow from others.
        self._guards: dict[Index, str] = {}
        self._proved: dict[tuple[Index, frozenset[Var]], bool] = {}
        self._known: dict[Var, tuple[int, int]] = {}  # Each range, as guards have narrowed it.
        self._known_at_start: tuple[set[Index], dict[Var, Index]] = set(), {}  # Of the present import.
        self._guesses: list[_Guess] = []
        shapes = [port.shape or () for port in ports]
        names = dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str))
        inner = {dim for shape in shapes for dim in shape[1:]}
        leading = {shape[0] for shape in shapes if len(shape) > 1} - inner
        leading |= {name for name, dimension in ranges.items() if dimension.role == "batch"}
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
            self._guards[as_index(self._symbols[name])] = f"{name} must be at least 0"
        return self.size(name)

    def _add(self, name: str, role: str, element: tuple[int, int] | None = None) -> None:
        dimension = replace(self._ranges.get(name, Dimension(name)), role=role, element=element)
        self._symbols[name] = symbol = _Symbol(name, typical=typical_value(dimension))
        symbol.facts, self._dimensions[symbol] = self, dimension
        self._known[symbol] = dimension.least, dimension.most

    def result(self) -> DynamicShapes:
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
        guards = {index.substitute(gone): text for index, text in self._guards.items()}
        return DynamicShapes(
            tuple(ports),
            {symbol: dimension for symbol, dimension in self._dimensions.items() if symbol not in gone},
            {index: text for index, text in guards.items() if index != 0},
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
        if (index := undivided(index), filled) not in self._proved:
            values = {}
            for symbol, (low, high) in self._known.items():
                low = max(low, symbol in filled)
                values[symbol] = as_index(Var(symbol.name, max(high - low, 0) + 1)) + low
            claims = [index, *(index - fact for fact in self._guards if fact.free & index.free)]
            found = any(
                form.substitute(values).lo >= 0 for claim in claims for form in (claim, without_divisions(claim))
            )
            if not found and (cases := cases_of(index)):
                found = (all if cases.both else any)(self.proves(side, filled) for side in cases.sides)
            self._proved[index, filled] = found
        return self._proved[index, filled]

    # Assumptions.

    def require(self, index: Index, claim: str = "", message: str = "") -> None:
        """From here on, `index >= 0`. A call that breaks this is told the `message`, or else what is claimed."""
        if self.proves(index := undivided(index)):
            return
        sides = [side for side in cases.sides if not self.proves(-1 - side)] if (cases := cases_of(index)) else []
        if cases and (cases.both or len(sides) == 1):
            claim = claim or (describe(index) if cases.is_equation else "")
            for side in cases.sides if cases.both else sides:
                self.require(side, claim, message)
        else:
            # A message should give the bound that counts, and not a lower one that was found before.
            self._guards = {old: text for old, text in self._guards.items() if (old - index).terms}
            self._guards[index] = message or f"{self.place or 'the model'} needs that {claim or describe(index)}"
            self._proved.clear()
            for symbol in index.free:
                if (step := index.stride(symbol)) and step.value and (rest := index - step * symbol).value is not None:
                    (low, high), bound = self._known[symbol], rest.const // abs(step.const)
                    self._known[symbol] = (max(low, -bound), high) if step.const > 0 else (low, min(high, bound))

    def guess(self, index: Index) -> None:
        """As `require`, where the import could have gone on with the opposite too."""
        self._guesses.append(_Guess(index, self.place, dict(self._guards), self._forms, dict(self._known)))
        self.require(index)

    def reconsider(self, symbols: Collection[Var]) -> bool:
        """Forget all since the last guess about these dimensions, and require its opposite. False if there is none."""
        while self._guesses:
            if not (guess := self._guesses.pop()).index.free.isdisjoint(symbols):
                self.place, self._guards, self._forms = guess.place, guess.guards, guess.forms
                self._known = guess.known
                self._symbols = {name: symbol for name, symbol in self._symbols.items() if symbol in guess.known}
                self._dimensions = {symbol: self._dimensions[symbol] for symbol in guess.known}
                self._proved.clear()
                self.require(-1 - guess.index)
                return True
        return False

    def equate(self, name: str, form: Index) -> None:
        """From the next start on, the dimension is `form`."""
        symbol = self._symbols[name]
        claim = f"{name} is a multiple of {form.step}" if symbol in form.free else f"{name} is {form}"
        self.require(form - symbol, claim)
        self.require(symbol - form, claim)
        self._forms = {other: each.substitute({symbol: form}) for other, each in self._forms.items()} | {symbol: form}

    def learn(self, first: Index, second: Index) -> bool:
        """Assume what makes two sizes equal. False if an import that starts again would know no more than this one."""
        for way in (self._settle_choices, self._find_multiple, self._identify):
            if way(first, second) and (known := (set(self._guards), self._forms)) != self._known_at_start:
                self._known_at_start = known
                return True
        return False

    def _settle_choices(self, first: Index, second: Index) -> bool:
        for facts in ways_to_cancel(first - second):
            if not any(self.proves(-1 - fact) for fact in facts):
                for fact in facts:
                    self.require(fact)
                return True
        return False

    def _find_multiple(self, first: Index, second: Index) -> bool:
        """Where a product of dimensions is divided, there is no telling which of them is the multiple."""
        difference = first - second
        dividends = [atom.left for atom in difference.atoms() if isinstance(atom, Compound) and atom.op in ("//", "%")]
        divided = sorted({s for x in dividends if len(x.free) == 1 for s in x.free}, key=lambda each: each.order)
        for multiple in range(2, MAX_MULTIPLE + 1) if divided else ():
            forms = {symbol: as_index(symbol) // multiple * multiple for symbol in divided}
            if difference.substitute(forms) == 0:
                for symbol in divided:
                    if difference.substitute(fewer := {s: form for s, form in forms.items() if s is not symbol}) == 0:
                        forms = fewer
                for symbol, form in forms.items():
                    self.equate(symbol.name, form)
                return True
        return False

    def _identify(self, first: Index, second: Index) -> bool:
        pairs = (first, second), (second, first), sides_of(first - second), sides_of(second - first)
        alone = [(a.atom, b) for a, b in pairs if isinstance(a.atom, Var)]
        # Of two names, the later gives way, or the one that only the state has.
        for symbol, form in sorted(alone, key=lambda pair: (pair[0].name not in self._histories, -pair[0].order[1])):
            if symbol not in form.free and not (self.proves(form - symbol - 1) or self.proves(symbol - form - 1)):
                self.equate(symbol.name, form)
                return True
        return False
