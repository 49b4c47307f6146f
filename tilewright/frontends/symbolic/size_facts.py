"""What an import knows of a model's dynamic dimensions, and what it has had to assume.

Each assumption becomes a guard, which the compiled model checks before it runs. Most are learnt from failure:
when an operator needs two sizes to be equal, `learn` finds what would make them so, and the import starts again.

That is not so of sizes that values decide, nor inside a branch or a loop. There the import is *exact*: it assumes only
what the source model needs too, and that is checked at its place in the graph.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

from tilewright.errors import ModelError, SizeMismatch
from tilewright.frontends.symbolic.size_claims import cases_of, describe, sides_of, undivided, ways_to_cancel
from tilewright.relay_like.control import as_signed
from tilewright.relay_like.dimensions import CheckedSize, DynamicShapes, typical_value
from tilewright.relay_like.registry import forget_samples
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_VALUE, Dimension
from tilewright.te.index import Compound, Index, Var, as_index, without_divisions

MAX_MULTIPLE = 256  # Of which a dimension may be found to need to be one.

_NONE: frozenset[Var] = frozenset()


class _Symbol(CheckedSize):
    __slots__ = ("facts",)
    facts: SizeFacts

    def require(self, index: Index) -> bool:
        if self.facts.is_finished:  # A pass is building an operator again.
            return True
        if not self.facts.proves(index) and self.facts.proves(-1 - index):
            return False
        self.facts.require(index)
        return True


def facts_about(index: Index) -> SizeFacts:
    symbol = next(iter(index.free))
    assert isinstance(symbol, _Symbol)
    return symbol.facts


@dataclass(frozen=True)
class Claims:
    """What holds from one place in the graph on, to the end of its region."""

    facts: dict[Index, None] = field(default_factory=dict)
    ranges: dict[Var, tuple[int, int]] = field(default_factory=dict)  # Also of each decided size that is defined there.
    depth: int = 0  # Of regions.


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

    def __init__(
        self,
        ports: Sequence[Port],
        ranges: Mapping[str, Dimension],
        histories: Collection[str] = (),
        *,
        exact: bool = False,
        in_kernels: bool = True,
    ) -> None:
        """With `exact`, the whole import is. Without `in_kernels`, only control can use a symbol."""
        self.in_kernels = in_kernels
        self._exact, self.is_finished, self._is_narrowed = exact, False, False
        self._claims = Claims()
        self._check: Callable[[Index, str, bool], None] = lambda index, message, assumed: None
        self._names: Counter[str] = Counter()
        self._choices: list[tuple[bool, bool]] = []  # Each, and whether the other has been tried.
        self.choices_made = 0
        self._before_choices: tuple[dict[Index, str], dict[Var, tuple[int, int]]] | None = None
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
            self._guards[as_index(self._symbols[name])], self._is_narrowed = f"{name} must be at least 0", True
        return self.size(name)

    def begin(self, check: Callable[[Index, str, bool], None]) -> Claims:
        """An import starts. `check` puts a claim into its graph, with a message and whether it is only assumed."""
        self._check, self._names, self.choices_made = check, Counter(self._symbols.keys()), 0
        self.enter(claims := Claims())
        self.forget_guards()
        return claims

    def enter(self, claims: Claims) -> None:
        self._claims = claims
        self._proved.clear()

    def forget_guards(self) -> None:
        """Operators must ask for theirs again."""
        if self._names:
            forget_samples()

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block fails, nothing that it has assumed stays."""
        before = [dict(each) for each in (self._symbols, self._dimensions, self._guards, self._known)]
        try:
            yield
        except ModelError as error:
            if not isinstance(error, SizeMismatch):  # The import learns from that, given what it knew.
                self._symbols, self._dimensions, self._guards, self._known = cast(Any, before)
            raise

    def decided(self, name: str, typical: int, low: int = 0, high: int = MAX_VALUE) -> Index:
        """A new size that the graph defines."""
        self._names[name] += 1
        symbol = _Symbol(name + str(self._names[name] - 1) * (self._names[name] > 1 or name == "size"), typical=typical)
        symbol.facts, self._claims.ranges[symbol] = self, (low, high)
        return as_index(as_signed(symbol) if low < 0 else symbol)

    def is_decided(self, index: Index) -> bool:
        return not index.free <= self._dimensions.keys()

    def is_visible(self, index: Index) -> bool:
        return all(symbol in self._dimensions or symbol in self._claims.ranges for symbol in index.free)

    def is_exact(self, index: Index) -> bool:
        return self._exact or self._claims.depth > 0 or self.is_decided(index)

    def limits(self, index: Index) -> dict[Var, int]:
        return {symbol: min(self._range(symbol)[1], MAX_VALUE) for symbol in index.free - self._dimensions.keys()}

    def _range(self, symbol: Var) -> tuple[int, int]:
        anything = (-MAX_VALUE * 2 if symbol.lo < 0 else 0), MAX_VALUE * 2
        return self._claims.ranges.get(symbol) or self._known.get(symbol, anything)

    def _add(self, name: str, role: str, element: tuple[int, int] | None = None) -> None:
        dimension = replace(self._ranges.get(name, Dimension(name)), role=role, element=element)
        self._symbols[name] = symbol = _Symbol(name, typical=typical_value(dimension))
        symbol.facts, self._dimensions[symbol] = self, dimension
        self._known[symbol] = dimension.least, dimension.most

    def result(self) -> DynamicShapes:
        """A dimension of the state that has turned out to be another takes that one's name, and so its first size."""
        self.is_finished, self._check = True, lambda index, message, assumed: None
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
            is_narrowed=self._is_narrowed,
        )

    # Proofs.

    def decide(self, index: Index) -> bool | None:
        """Whether `index >= 0`, or None if that depends on the sizes. If need be, tensors are taken not to be empty."""
        fillable = _NONE if self.is_exact(index) else index.free
        fillable = frozenset(symbol for symbol in fillable if self._dimensions[symbol].role != "history")
        for filled, (claim, answer) in itertools.product((_NONE, fillable), ((index, True), (-1 - index, False))):
            if self.proves(claim, filled):
                # Of a sum, one part is enough. What is empty at times, as a decoder's past is, tends to come last.
                for symbol in sorted(filled, key=lambda each: each.order, reverse=True):
                    if self.proves(claim, filled - {symbol}):
                        filled -= {symbol}
                    else:
                        self.narrow(as_index(symbol) - 1)
                return answer
        return None

    def proves(self, index: Index, filled: frozenset[Var] = _NONE) -> bool:
        """Whether `index >= 0` is certain, given that the dimensions in `filled` are not 0."""
        if (index := undivided(index), filled) not in self._proved:
            facts = [fact for fact in (*self._guards, *self._claims.facts) if fact.free & index.free]
            claims, values = [index, *(index - fact for fact in facts)], {}
            for symbol in index.free.union(*(fact.free for fact in facts)):
                low, high = self._range(symbol)
                low = max(low, 1) if symbol in filled else low
                values[symbol] = as_index(Var(symbol.name, max(high - low, 0) + 1)) + low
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
        if self._claims.depth or self.is_decided(index):
            self._check(index, message or f"{self.place or 'the model'} needs that {claim or describe(index)}", False)
            self.note(index)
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
            self._tighten(self._known, index)

    def narrow(self, index: Index, message: str = "") -> None:
        """As `require`, where the source model may not need that."""
        if self._claims.depth or self.is_decided(index):
            self._check(index, message or f"{self.place or 'the model'} needs that {describe(index)}", True)
            self.note(index)
        else:
            self._is_narrowed = True
            self.require(index, message=message)

    def note(self, *indices: Index) -> None:
        """These are at least 0 here, with no need to check."""
        for index in map(undivided, indices):
            if index.terms:
                self._claims.facts[index] = None
                self._tighten(self._claims.ranges, index)
            sides = [side for side in cases.sides if not self.proves(-1 - side)] if (cases := cases_of(index)) else []
            if cases and (cases.both or len(sides) == 1):
                self.note(*sides)

    def _tighten(self, ranges: dict[Var, tuple[int, int]], index: Index) -> None:
        self._proved.clear()
        for symbol in index.free:
            if (step := index.stride(symbol)) and step.value and (rest := index - step * symbol).value is not None:
                (low, high), bound = ranges.get(symbol) or self._range(symbol), rest.const // abs(step.const)
                ranges[symbol] = (max(low, -bound), high) if step.const > 0 else (low, min(high, bound))

    def choose(self, preferred: bool) -> bool:
        """One of two ways to go on. If the import then fails, `turn_back` lets it try the other."""
        self._choices += [(preferred, False)] * (self.choices_made == len(self._choices))
        if not self._claims.depth:
            self._before_choices = self._before_choices or (dict(self._guards), dict(self._known))
        self.choices_made += 1
        return self._choices[self.choices_made - 1][0]

    def turn_back(self, kept: int = 0) -> bool:
        """Change the last choice that has an alternative left, but none of the first `kept`. False if there is none."""
        self.choices_made = kept
        while len(self._choices) > kept:
            choice, is_second = self._choices.pop()
            if not is_second:
                self._choices.append((not choice, True))
                if self._before_choices and not self._claims.depth and not kept:
                    self._guards, self._known = dict(self._before_choices[0]), dict(self._before_choices[1])
                return True
        return False

    def guess(self, index: Index) -> None:
        """As `require`, where the import could have gone on with the opposite too."""
        self._guesses.append(_Guess(index, self.place, dict(self._guards), self._forms, dict(self._known)))
        self.narrow(index)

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
        self.enter(Claims())
        if self.is_exact(first * second + first + second):
            return False
        self._is_narrowed = True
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
