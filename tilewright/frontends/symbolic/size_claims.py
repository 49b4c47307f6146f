"""Taking claims about sizes apart, and putting them in words. A claim is an index that must be at least 0."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilewright.te.index import OPERATIONS, ZERO, Compound, Index, as_index

MAX_CHOICES = 4  # Minima and maxima in a claim, whose cases are then told apart.


def describe(index: Index) -> str:
    """`index >= 0`, in words."""
    if cases := cases_of(index := undivided(index)):
        if cases.is_equation:
            return describe(cases.sides[0]).replace(" at least", "").replace(" at most", "")
        sides = [side for side in cases.sides if side.terms] or cases.sides
        return (" and " if cases.both else " or ").join(map(describe, sides))
    for atom in index.atoms():
        if isinstance(atom, Compound) and atom.op == "//":
            rounded, whole = as_index(atom) * atom.right, atom.left - atom.left.const
            if (index, atom.left.const) in ((rounded - whole, 0), (whole - rounded, atom.right - 1)):
                return f"{whole} is a multiple of {atom.right}"
    rising, falling = sides_of(index)
    return f"{rising} is at least {falling}" if rising.terms else f"{falling + index.const} is at most {index.const}"


def sides_of(index: Index) -> tuple[Index, Index]:
    """The terms that are added, and all that is taken from them."""
    rising = Index({term: scale for term, scale in index.terms.items() if scale > 0})
    return rising, rising - index


def undivided(index: Index) -> Index:
    """The same claim, about the dividend if it is one about a quotient: `n // 4 >= 2` is `n >= 8`."""
    index //= index.step or 1
    for (atom, *others), scale in index.terms.items() if len(index.terms) == 1 else ():
        if not others and isinstance(atom, Compound) and atom.op == "//" and (divisor := atom.right.value):
            bound = index.const * divisor
            return undivided(atom.left + bound if scale > 0 else bound + divisor - 1 - atom.left)
    return index


class Cases(NamedTuple):
    """A claim with a minimum or a maximum in it, as two simpler ones of which both or either must hold."""

    both: bool
    sides: tuple[Index, Index]

    @property
    def is_equation(self) -> bool:
        return self.both and self.sides[0] == -self.sides[1]


def cases_of(index: Index) -> Cases | None:
    for (atom, *others), scale in index.sorted_terms() if len(_choices(index)) <= MAX_CHOICES else ():
        if not others and isinstance(atom, Compound) and atom.op in ("min", "max"):
            rest = index - as_index(atom) * scale
            return Cases((atom.op == "min") == (scale > 0), (rest + atom.left * scale, rest + atom.right * scale))
    return None


def _choices(index: Index) -> list[Compound]:
    return list(dict.fromkeys(a for a in index.atoms() if isinstance(a, Compound) and a.op in ("min", "max")))


def ways_to_cancel(index: Index) -> Iterator[list[Index]]:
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
