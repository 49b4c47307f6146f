"""Sizes that converters can compute with although they are known only when the model runs.

An `SymInt` stands in for an integer. Arithmetic on it is recorded, and a comparison gives a bool if its outcome
follows from what is known of the dimensions. If Python branches on any other, the converter is run for both outcomes
(`branches.by_cases`). Whatever needs more than that raises `NeedsFixedSizes`, and the model is then compiled for each
shape instead. So a converter that was written for integers is either right for all sizes, or not used for them.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.symbolic.size_claims import describe
from tilewright.frontends.symbolic.size_facts import facts_about
from tilewright.te.index import Index, as_index, maximum, minimum

MAX_POWER = 8
# NumPy's names for Python's operators, which `np.int64(2) * size` calls.
_UFUNCS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divmod": divmod,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class NeedsFixedSizes(ModelError):
    """The importer cannot go on without a number in place of a symbol."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        REFUSALS.get([]).append(self)


class Undecided(NeedsFixedSizes):
    def __init__(self, message: str, condition: Any = None) -> None:
        super().__init__(message)
        self.condition = condition


# While a user's converter runs: those that were raised, since it may catch them.
REFUSALS: ContextVar[list[NeedsFixedSizes]] = ContextVar("refusals")


def as_size(index: Index | int) -> Any:
    """An `int` if it is one."""
    index = as_index(index)
    return SymInt(index) if index.terms else index.const


def is_symbolic(item: Any) -> bool:
    """Whether it is a dynamic size, or a list or a tuple with one inside."""
    if isinstance(item, tuple | list):
        return any(map(is_symbolic, item))
    return isinstance(item, Index | SymInt)


def _arithmetic(function: Callable[[Index, Index], Index], *, swap: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: SymInt, other: Any) -> Any:
        pair = self.as_index(), self._operand(other)
        return as_size(function(*(pair[::-1] if swap else pair)))

    return method


def _quotient(a: Index, b: Index) -> Index:
    if b.hi < 0 or (any(symbol.lo < 0 for symbol in b.free) and as_size(b) < 0):
        return _quotient(-a, -b)
    if not assume(as_size(b) > 0):
        raise NeedsFixedSizes("a size is divided by zero")
    # Sizes are compared by their form, so `-(-n // 4)` must come out as `(n + 3) // 4` does.
    scales = [scale for _, scale in a.sorted_terms() if b.value and scale % b.value]
    return -((b - 1 - a) // b) if scales and scales[0] < 0 else a // b


def _remainder(a: Index, b: Index) -> Index:
    """In this form, a size that is padded by a remainder shows as the multiple that it is."""
    return a - _quotient(a, b) * b


class _StandIn:
    """Refuses all that an integer can do, so that what a subclass leaves out is never a `TypeError`."""

    __slots__ = ()

    def _refuse(self, *_: Any) -> Any:
        raise NeedsFixedSizes(f"it needs the value of {self}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pos__ = __abs__ = __round__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __rdivmod__ = __rpow__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = bit_length = bit_count = _refuse
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __index__ = __float__ = _refuse
    __iter__ = _refuse  # A converter that takes a number or a list takes whatever is no `int` for the list.


class SymInt(_StandIn):
    __slots__ = ("_index",)

    def __init__(self, index: Index) -> None:
        self._index = index

    def as_index(self) -> Index:
        return self._index

    def _operand(self, other: Any) -> Index:
        if isinstance(other, numbers.Integral):
            return as_index(int(other))
        return as_index(other) if isinstance(other, Index | SymInt) else self._refuse()  # type: ignore[arg-type]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or options or any(map(np.ndim, operands)):
            self._refuse()
        return _UFUNCS[ufunc.__name__](*[x.item() if isinstance(x, np.generic | np.ndarray) else x for x in operands])

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = (_arithmetic(operator.sub, swap=swap) for swap in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic(_quotient, swap=swap) for swap in (False, True))
    __mod__, __rmod__ = (_arithmetic(_remainder, swap=swap) for swap in (False, True))

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __abs__(self) -> Any:
        return most(self, -self)

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if type(exponent) is int and 0 <= exponent <= MAX_POWER else self._refuse()

    def __neg__(self) -> Any:
        return SymInt(-self._index)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __ge__(self, other: Any) -> Any:
        return _condition(self._index - self._operand(other))

    def __le__(self, other: Any) -> Any:
        return _condition(self._operand(other) - self._index)

    def __gt__(self, other: Any) -> Any:
        return self - 1 >= other

    def __lt__(self, other: Any) -> Any:
        return self + 1 <= other

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, numbers.Real | Index | SymInt):
            return NotImplemented
        return (self >= other) & (self <= other)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else negated(equal)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        # Looking a size up in a set of integers would silently find that it is none of them.
        return int(self._refuse())

    def __repr__(self) -> str:
        return repr(self._index)


class Condition(_StandIn):
    """That `index >= 0`, which depends on the sizes. It can be assumed, or the graph can branch on it."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def __and__(self, other: Any) -> Any:
        return Condition(minimum(self.index, other.index)) if isinstance(other, Condition) else other and self

    def __or__(self, other: Any) -> Any:
        return Condition(maximum(self.index, other.index)) if isinstance(other, Condition) else other or self

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        if (known := _condition(self.index)) in (True, False):
            return bool(known)
        raise Undecided(f"it depends on {self}", self)

    def __repr__(self) -> str:
        return f"whether {describe(self.index)}"


def _condition(index: Index) -> Any:
    known = index.const >= 0 if index.value is not None else facts_about(index).decide(index)
    return Condition(index) if known is None else known


def negated(condition: Any) -> Any:
    return Condition(-1 - condition.index) if isinstance(condition, Condition) else not condition


def assume(condition: Any, message: str = "") -> bool:
    """Whether a condition holds. One that depends on the sizes is taken to, and is checked at each call."""
    if isinstance(condition, Condition):
        facts, index = facts_about(condition.index), condition.index
        facts.require(index, message=message and f"{facts.place or 'the model'}: {message}")
        return True
    return bool(condition)


def likely(condition: Any) -> bool:
    """The outcome at the dimensions' typical sizes, which is then assumed unless the model's shapes contradict it."""
    if not isinstance(condition, Condition) or is_exact(condition.index):
        return bool(condition)
    holds = condition.index.typical >= 0
    facts_about(condition.index).guess(condition.index if holds else -1 - condition.index)
    return holds


def is_exact(size: Any) -> bool:
    """Whether it is a dynamic size of which nothing may be assumed that the source model does not need."""
    return bool((index := as_index(size)).terms) and facts_about(index).is_exact(index)


def is_certainly(size: Any, other: Any) -> bool:
    """Whether two sizes are known to be equal."""
    return (as_size(size) == as_size(other)) is True


def indicator(condition: Any) -> Any:
    """1 if it holds, and otherwise 0."""
    if not isinstance(condition, Condition):
        return int(condition)
    return as_size(minimum(maximum(condition.index, as_index(-1)), as_index(0)) + 1)


def from_the_front(at: Any, size: Any) -> Any:
    """A position that counts from the back if it is negative."""
    return at + size * (indicator(at < 0) if is_exact(at) else likely(at < 0))


def least(first: Any, second: Any) -> Any:
    """As `min`, which would have to know the answer."""
    if isinstance(ordered := first <= second, Condition):
        return second if (second <= first) is True else as_size(minimum(as_index(first), as_index(second)))
    return first if ordered else second


def most(first: Any, second: Any) -> Any:
    if isinstance(ordered := first >= second, Condition):
        return second if (second >= first) is True else as_size(maximum(as_index(first), as_index(second)))
    return first if ordered else second
