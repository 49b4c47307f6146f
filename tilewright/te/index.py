"""The index algebra: integer expressions in a normal form that makes loop analysis a look-up.

An `Index` is a constant plus integer multiples of *terms*. A term is a product of atoms: usually one atom, or
an atom and the symbolic integers that make its stride. An atom is a variable, a floor division, modulo, minimum or
maximum of indices, or an opaque value that was loaded from memory. Everything knows its lowest and highest
value, and the constructors use that: `(16 * i + j) // 16` is `i` when `j` is below 16.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

Bound: TypeAlias = "int | float"  # A float only when infinite.
Term: TypeAlias = "tuple[Atom, ...]"
IndexLike: TypeAlias = "Index | Var | int"

TYPICAL_SIZE = 1024  # What a symbol is taken for where nothing better is known.
ON_INTEGERS: dict[str, Callable[..., int]] = {
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}

_serials = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()


class Atom:
    """A factor of a term. Equal atoms are the same object."""

    __slots__ = ("__weakref__", "free", "hi", "lo", "opaque", "order")
    lo: Bound
    hi: Bound
    free: frozenset[Var]
    opaque: bool  # Whether its value depends on memory.
    order: tuple[Any, ...]  # Sorts atoms the same way in every process.


class Var(Atom):
    """A loop variable that runs from 0 to `extent - 1`, or, without an extent, a symbolic integer.

    Schedules are chosen for a symbol's `typical` value, and are right for every value.
    """

    __slots__ = ("extent", "name", "typical")

    def __init__(self, name: str, extent: IndexLike | None = None, typical: int = TYPICAL_SIZE) -> None:
        self.name, self.typical = name, typical
        self.extent = None if extent is None else as_index(extent)
        self.lo = 0
        self.hi = math.inf if self.extent is None else max(self.extent.hi - 1, 0)
        self.free = frozenset((self,))
        self.opaque = False
        self.order = (0, next(_serials))

    @property
    def is_size(self) -> bool:
        return self.extent is None

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`. Divisors are positive."""

    __slots__ = ("_quotient", "left", "op", "right")
    _interned: ClassVar[WeakValueDictionary[tuple[str, Index, Index], Compound]] = WeakValueDictionary()
    op: str
    left: Index
    right: Index
    _quotient: Index | None

    @classmethod
    def make(cls, op: str, left: Index, right: Index, lo: Bound, hi: Bound) -> Index:
        atom = cls._interned.get((op, left, right))
        if atom is None:
            atom = cls._interned[op, left, right] = cls()
            atom.op, atom.left, atom.right, atom.lo, atom.hi, atom._quotient = op, left, right, lo, hi, None
            atom.free = left.free | right.free
            atom.opaque = left.opaque or right.opaque
            atom.order = (1, left.order(), op, right.order())
        return as_index(atom)

    def quotient(self) -> Index:
        """The division that goes with this modulo."""
        if self._quotient is None:
            self._quotient = self.left // self.right
        return self._quotient


class Opaque(Atom):
    """An integer that the algebra cannot look into. `value` is the node that computes it."""

    __slots__ = ("value",)

    def __init__(self, value: Any, lo: Bound, hi: Bound) -> None:
        self.value, self.lo, self.hi = value, lo, hi
        self.free = value.free
        self.opaque = True
        self.order = (2, next(_serials))

    def __repr__(self) -> str:
        return repr(self.value)


class Index:
    """An immutable integer expression in normal form. `==` compares forms."""

    __slots__ = ("_hash", "const", "free", "hi", "lo", "opaque", "terms")

    def __init__(self, terms: Mapping[Term, int], const: int = 0) -> None:
        self.terms, self.const = terms, const
        self._hash: int | None = None
        lo: Bound = const
        hi: Bound = const
        free, opaque = _NO_VARS, False
        for term, scale in terms.items():
            low, high = (term[0].lo, term[0].hi) if len(term) == 1 else _product_bounds(term)
            lo += scale * (low if scale > 0 else high)
            hi += scale * (high if scale > 0 else low)
            for atom in term:
                free |= atom.free
                opaque |= atom.opaque
        self.lo, self.hi, self.free, self.opaque = lo, hi, free, opaque

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.const == other.const and self.terms == other.terms
        if isinstance(other, int):
            return not self.terms and self.const == other
        return NotImplemented

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.const, frozenset(self.terms.items())) if self.terms else self.const)
        return self._hash

    def __repr__(self) -> str:
        from tilewright.te.printer import format_index

        return format_index(self, repr)

    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        other = as_index(other)
        if not (self.terms and other.terms):
            return self + other.const if self.terms else other + self.const
        return _combine(((self, 1), (other, 1)))

    __radd__ = __add__

    def _shifted(self, amount: int) -> Index:
        """Unrolling makes many indices that differ only by a constant, and what is known of the terms carries over."""
        other = Index.__new__(Index)
        other.terms, other.const, other._hash = self.terms, self.const + amount, None
        other.lo, other.hi, other.free, other.opaque = self.lo + amount, self.hi + amount, self.free, self.opaque
        return other

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        other = as_index(other)
        return _combine(((self, 1), (other, -1))) if other.terms else self + -other.const

    def __rsub__(self, other: IndexLike) -> Index:
        return as_index(other) - self

    def __mul__(self, other: IndexLike) -> Index:
        if not isinstance(other, int):
            other = as_index(other)
            if other.terms:
                return _multiply(self, other)
            other = other.const
        if other in (0, 1):
            return self if other else ZERO
        return Index({term: scale * other for term, scale in self.terms.items()}, self.const * other)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: IndexLike) -> Index:
        return _divide(self, as_index(divisor))

    def __mod__(self, divisor: IndexLike) -> Index:
        return _modulo(self, as_index(divisor))

    @property
    def value(self) -> int | None:
        """The constant that this is, if it is one."""
        return None if self.terms else self.const

    @property
    def typical(self) -> int:
        """A size, with each symbol in it at its typical value."""
        return int(self.evaluate(operator.attrgetter("typical"), ON_INTEGERS)) if self.terms else self.const

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if self.const == 0 and len(self.terms) == 1:
            [(term, scale)] = self.terms.items()
            if scale == 1 and len(term) == 1:
                return term[0]
        return None

    @property
    def step(self) -> int:
        """Any two values of this index differ by a multiple of its step."""
        return math.gcd(*self.terms.values())

    def atoms(self) -> Iterable[Atom]:
        """Every atom, also those inside others."""
        for term in self.terms:
            for atom in term:
                yield atom
                if isinstance(atom, Compound):
                    yield from atom.left.atoms()
                    yield from atom.right.atoms()

    def sorted_terms(self) -> list[tuple[Term, int]]:
        return sorted(self.terms.items(), key=lambda item: [atom.order for atom in item[0]])

    def order(self) -> tuple[Any, ...]:
        return tuple((tuple(atom.order for atom in term), scale) for term, scale in self.sorted_terms()), self.const

    def partition(self, variables: frozenset[Var] | set[Var]) -> tuple[Index, Index]:
        """The terms that mention one of `variables`, and the rest with the constant."""
        inside = {t: s for t, s in self.terms.items() if any(not variables.isdisjoint(a.free) for a in t)}
        return Index(inside), Index({t: s for t, s in self.terms.items() if t not in inside}, self.const)

    def stride(self, var: Var) -> Index | None:
        """How much this grows when `var` grows by one, or None if it is not linear in `var`."""
        if var not in self.free:
            return ZERO
        terms, const = {}, 0
        for term, scale in self.terms.items():
            others = tuple(atom for atom in term if var not in atom.free)
            if len(others) == len(term):
                continue
            if len(others) < len(term) - 1 or var not in term:
                return None
            if others:
                terms[others] = scale
            else:
                const = scale
        return Index(terms, const)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        # An opaque value may hold a reduction, whose axes are replaced although they are not free.
        if self.free.isdisjoint(values) and not self.opaque:
            return self
        if all(len(term) == 1 and isinstance(term[0], Var) for term in self.terms):
            parts = [(values[var], self.terms[var,]) for var in self.free if var in values]
            return _combine(parts, {t: s for t, s in self.terms.items() if t[0] not in values}, self.const)
        return self.replace(
            lambda atom: values[atom] if isinstance(atom, Var) else atom.value.substitute(values).as_index(),
            lambda atom: atom.opaque or not atom.free.isdisjoint(values),
        )

    def replace(self, leaf: Callable[[Var | Opaque], Index], affected: Callable[[Atom], bool]) -> Index:
        """Rebuild this index with `leaf(atom)` in place of each affected variable and opaque value."""

        def rebuild(atom: Atom) -> Index:
            if not affected(atom):
                return as_index(atom)
            if isinstance(atom, Compound):
                return OPERATIONS[atom.op](atom.left.replace(leaf, affected), atom.right.replace(leaf, affected))
            assert isinstance(atom, Var | Opaque)
            return leaf(atom)

        kept, parts = {}, []
        for term, scale in self.terms.items():
            if any(map(affected, term)):
                parts.append((rebuild(term[0]) if len(term) == 1 else product(map(rebuild, term)), scale))
            else:
                kept[term] = scale
        return _combine(parts, kept, self.const) if parts else self

    def evaluate(self, leaf: Callable[[Var | Opaque], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
        """Compute this in another arithmetic, which `functions` completes with the four compound operations."""

        def compute(atom: Atom) -> Any:
            if isinstance(atom, Compound):
                return functions[atom.op](atom.left.evaluate(leaf, functions), atom.right.evaluate(leaf, functions))
            assert isinstance(atom, Var | Opaque)
            return leaf(atom)

        return sum((math.prod(map(compute, term), start=scale) for term, scale in self.terms.items()), self.const)


ZERO = Index({})
ONE = Index({}, 1)


def as_index(value: IndexLike | Atom) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Atom):
        return Index({}, int(value.lo)) if value.lo == value.hi else Index({(value,): 1})
    if type(value) is not int and hasattr(value, "as_index"):  # An importer's dynamic sizes stand in for integers.
        return as_index(value.as_index())
    return ZERO._shifted(value)


def total(indices: Iterable[Index]) -> Index:
    return _combine([(index, 1) for index in indices])


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices, start=ONE)


def ceil_div(index: Index, divisor: IndexLike) -> Index:
    return (index + divisor - 1) // divisor


def number_of(digits: Sequence[Index], bases: Sequence[Index]) -> Index:
    """The row-major position of an element, given its indices."""
    return total(digit * product(bases[n + 1 :]) for n, digit in enumerate(digits))


def digits_of(number: Index, bases: Sequence[Index]) -> list[Index]:
    """The reverse of `number_of`. The first digit is not limited to its base."""
    digits = []
    for base in reversed(bases[1:]):
        number, digit = number // base, number % base
        digits.append(digit)
    return [number, *reversed(digits)]


def minimum(a: Index, b: Index) -> Index:
    if is_nonnegative(b - a):
        return a
    if is_nonnegative(a - b):
        return b
    a, b = sorted((a, b), key=Index.order, reverse=True)
    return Compound.make("min", a, b, min(a.lo, b.lo), min(a.hi, b.hi))


def maximum(a: Index, b: Index) -> Index:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    a, b = sorted((a, b), key=Index.order, reverse=True)
    return Compound.make("max", a, b, max(a.lo, b.lo), max(a.hi, b.hi))


def is_nonnegative(index: Index) -> bool:
    """True if `index >= 0` can be proved. False says nothing."""
    if index.lo >= 0:
        return True
    if index.hi < 0 or (index.lo != -math.inf and not any(var.is_size for var in index.free)):
        return False
    # Numbers cannot compare a loop variable with a symbolic integer, but its symbolic extent can.
    found = span(index, frozenset(var for var in index.free if not var.is_size))
    return found is not None and (found[0].lo >= 0 or without_divisions(found[0]).lo >= 0)


def without_divisions(index: Index) -> Index:
    """A positive multiple of a lower bound of `index`, in which divisions by numbers are no longer rounded."""
    for (atom, *others), scale in index.terms.items():
        if not others and isinstance(atom, Compound) and atom.op == "//" and (divisor := atom.right.value):
            rest, lowest = index - as_index(atom) * scale, atom.left - (divisor - 1) * (scale > 0)
            return without_divisions(rest * divisor + lowest * scale)
    return index


def span(index: Index, varying: frozenset[Var]) -> tuple[Index, Index] | None:
    """The values that `index` takes while `varying` run over their extents and other variables stand still.

    Returns `(start, width)` with `start <= index <= start + width`, where `start` has none of `varying` and
    `width` has only symbolic integers. Returns None if no such range is known.
    """
    moving, start = index.partition(varying)
    if start.opaque:
        return None
    width = ZERO
    for term, scale in moving.terms.items():
        sizes = [atom for atom in term if atom.lo >= 0 and not atom.opaque and all(v.is_size for v in atom.free)]
        others = [atom for atom in term if atom not in sizes]
        found = _atom_span(others[0], varying) if len(others) == 1 else _constant_span(*_product_bounds(others))
        if found is None:
            return None
        stride = product(map(as_index, sizes)) * scale
        start += stride * (found[0] if scale > 0 else found[0] + found[1])
        width += found[1] * (stride if scale > 0 else -stride)
    return start, width


def _constant_span(lo: Bound, hi: Bound) -> tuple[Index, Index] | None:
    return None if math.isinf(hi - lo) else (as_index(int(lo)), as_index(int(hi - lo)))


def _atom_span(atom: Atom, varying: frozenset[Var]) -> tuple[Index, Index] | None:
    if isinstance(atom, Var) and atom.extent is not None:
        return ZERO, atom.extent - 1
    if isinstance(atom, Compound):
        divisor = atom.right
        if atom.op == "%" and divisor.terms:
            return ZERO, divisor - 1
        left, right = span(atom.left, varying), span(atom.right, varying)
        if left and atom.op == "//":
            phase = left[0] % divisor
            slack = divisor - 1 if divisor.terms and phase != 0 else as_index(int(phase.hi))
            return left[0] // divisor, (left[1] + slack) // divisor
        if left and right and atom.op != "%":
            return OPERATIONS[atom.op](left[0], right[0]), maximum(left[1], right[1])
    return _constant_span(atom.lo, atom.hi)


def _product_bounds(atoms: Iterable[Atom]) -> tuple[Bound, Bound]:
    lo: Bound = 1
    hi: Bound = 1
    for atom in atoms:
        corners = [a * b if a and b else 0 for a in (lo, hi) for b in (atom.lo, atom.hi)]
        lo, hi = min(corners), max(corners)
    return lo, hi


def _combine(parts: Iterable[tuple[Index, int]], terms: dict[Term, int] | None = None, const: int = 0) -> Index:
    """The sum of scaled indices, added onto `terms` and `const`."""
    terms = {} if terms is None else terms
    for index, factor in parts:
        const += index.const * factor
        for term, scale in index.terms.items():
            if merged := terms.get(term, 0) + scale * factor:
                terms[term] = merged
            else:
                del terms[term]
    return _rejoin(Index(terms, const))


def _rejoin(index: Index) -> Index:
    """Turn `(x // d) * d + x % d` back into `x`, which is what makes a fused loop contiguous again."""
    if len(index.terms) < 2:
        return index
    for term, scale in index.terms.items():
        for position, atom in enumerate(term):
            if isinstance(atom, Compound) and atom.op == "%":
                others = term[:position] + term[position + 1 :]
                weight = Index({others: scale}) if others else as_index(scale)
                partner = atom.quotient() * atom.right * weight
                if partner.terms and all(t != term and index.terms.get(t) == s for t, s in partner.terms.items()):
                    rest = {t: s for t, s in index.terms.items() if t != term and t not in partner.terms}
                    return _combine([(atom.left * weight, 1)], rest, index.const - partner.const)
                if not others and (quotient := _quotient_for(atom, scale, index)):
                    rest = {t: s for t, s in index.terms.items() if t not in (term, (quotient,))}
                    return _combine([(quotient.left, scale)], rest, index.const)
    return index


def _quotient_for(remainder: Compound, scale: int, index: Index) -> Compound | None:
    """A partner whose dividend differs from the remainder's, which has dropped what makes no difference to it."""
    for (atom, *others), weight in index.terms.items():
        if not others and isinstance(atom, Compound) and atom.op == "//" and atom.right == remainder.right:
            matches = atom.right * scale == weight and (atom.left % atom.right).atom is remainder
            if matches:
                return atom
    return None


def _multiply(a: Index, b: Index) -> Index:
    terms: dict[Term, int] = {}
    for left, left_scale in [*a.terms.items(), ((), a.const)]:
        for right, right_scale in [*b.terms.items(), ((), b.const)]:
            term = tuple(sorted(left + right, key=lambda atom: atom.order))
            terms[term] = terms.get(term, 0) + left_scale * right_scale
    const = terms.pop(())
    return Index({term: scale for term, scale in terms.items() if scale}, const)


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`(q, r)` with `index == q * divisor + r`, where `q` takes every term that the divisor divides."""
    if divisor.value is not None:
        size = divisor.const
        whole = {term: scale // size for term, scale in index.terms.items() if scale % size == 0}
        rest = {term: scale for term, scale in index.terms.items() if scale % size}
        return Index(whole, index.const // size), Index(rest, index.const % size)
    # Long division by the divisor's leading term.
    lead, size = max(divisor.sorted_terms(), key=lambda item: len(item[0]))
    quotient = ZERO
    for term, scale in index.terms.items():
        others = list(term)
        if scale % size == 0 and all(term.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                others.remove(atom)
            quotient += product(map(as_index, others)) * (scale // size)
    return quotient, index - quotient * divisor


def _split_digit(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """`(base, high, low)` with `index == high * base + low` and `0 <= low < base`, for a base that divides."""
    for base in sorted({math.gcd(scale, divisor) for scale in index.terms.values()} - {1}, reverse=True):
        high, low = _split_multiples(index, as_index(base))
        if not math.isinf(low.hi - low.lo) and (carry := int(low.lo // base)) == low.hi // base:
            return base, high + carry, low - carry * base
    return None


def _divide(index: Index, divisor: Index) -> Index:
    if divisor.hi <= 0:  # A size that turned out to be zero, in a loop that therefore never runs.
        return ZERO
    whole, rest = _split_multiples(index, divisor)
    size = divisor.value
    if size is None:
        if is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest):
            return whole
        # Dividing by a positive number moves a value towards zero, or to -1.
        return whole + Compound.make("//", rest, divisor, min(rest.lo, 0), max(rest.hi, -1))
    lo, hi = (bound if math.isinf(bound) else bound // size for bound in (rest.lo, rest.hi))
    if lo == hi:
        return whole + int(lo)
    if digits := _split_digit(rest, size):
        return whole + digits[1] // (size // digits[0])
    inner = (rest - rest.const).atom
    if isinstance(inner, Compound) and inner.op == "//" and inner.right.value is not None:
        return whole + (inner.left + inner.right * rest.const) // (inner.right * size)
    return whole + Compound.make("//", rest, divisor, lo, hi)


def _modulo(index: Index, divisor: Index) -> Index:
    if divisor.hi <= 0:  # A size that turned out to be zero, in a loop that therefore never runs.
        return ZERO
    rest = _split_multiples(index, divisor)[1]
    size = divisor.value
    if size is None:
        if rest == 0 or (is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest)):
            return rest
        return Compound.make("%", rest, divisor, 0, divisor.hi - 1)
    if not math.isinf(rest.hi - rest.lo) and rest.lo // size == rest.hi // size:
        return rest - int(rest.lo // size) * size
    if digits := _split_digit(rest, size):
        base, high, low = digits
        return high % (size // base) * base + low
    for (atom, *others), scale in rest.terms.items():
        # What an inner modulo took away is a multiple of this divisor too, so it may as well stay.
        if not others and isinstance(atom, Compound) and atom.op == "%":
            period = atom.right.value
            if period and scale * period % size == 0:
                kept = {term: s for term, s in rest.terms.items() if term != (atom,)}
                return _combine([(atom.left, scale)], kept, rest.const) % size
    return Compound.make("%", rest, divisor, 0, size - 1)


OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {"//": _divide, "%": _modulo, "min": minimum, "max": maximum}
