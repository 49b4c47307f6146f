"""Sizes that values decide: reading them from tensors, and making operators accept them.

Nothing can be assumed of such a size that the source model does not need, since no other build stands ready for the
calls that would break it. What the model does need is checked as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import SizeMismatch
from tilewright.frontends.symbolic.integers import (
    NeedsFixedSizes,
    SymInt,
    as_size,
    assume,
    indicator,
    is_certainly,
    least,
    most,
)
from tilewright.frontends.symbolic.shape_arithmetic import compute_element
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like.control import control_node
from tilewright.relay_like.dimensions import typical_count
from tilewright.relay_like.graph import DEFINE, MEASURE, REFIT, Value
from tilewright.relay_like.planning.flow import upper_bound
from tilewright.relay_like.registry import attribute_key
from tilewright.relay_like.types import Dim, TensorType
from tilewright.runtime.sizing import MAX_SIZE, MAX_VALUE
from tilewright.te.index import ONE, Compound, Index, as_index

if TYPE_CHECKING:
    from tilewright.frontends.folding import FoldingBuilder

# An element of what these make is a formula of their operands' elements, which keeps sizes related.
_TRANSPARENT = ("reshape", "transpose", "slice", "concat", "broadcast_to", "gather", "add", "sub", "neg", "cast")
BROADCASTS = "the shapes of its operands do not broadcast"
MAX_DEPTH = 12  # Of such operators, that are looked through.


class DecidedSizes:
    def __init__(self, builder: FoldingBuilder, facts: SizeFacts) -> None:
        self._b, self._facts = builder, facts
        self._identities: dict[Value, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def element(self, value: Value, at: tuple[int, ...], depth: int = MAX_DEPTH) -> Any:
        """Of a tensor of integers or bools, as a size that may be negative."""
        if (known := self._b.known_sizes(value)) is not None:
            return known.item(*at)
        node = self._b.producers.get(value)
        if depth and node and node.op in _TRANSPARENT and all(_is_exact(x) for x in (*node.inputs, value)):
            narrows = dtypes.BITS[value.dtype] < max(dtypes.BITS[x.dtype] for x in node.inputs)
            operands = [cast(Array, _Lazy(self, x, depth - 1)) for x in node.inputs]
            with suppress(NeedsFixedSizes):
                if value.dtype == "int64" or not (narrows or node.op in ("add", "sub", "neg")):  # Those may wrap.
                    return compute_element(node, operands, at)
        return self.measure(value, at)

    def measure(self, value: Value, at: tuple[int, ...] = (), limit: int | None = None) -> Any:
        """With a `limit`, the element is known to be a count up to that."""
        if not value.type.is_static:
            value, at = self._b.slice(value, starts=at, sizes=(1,) * len(at)), ()
        position = int(np.ravel_multi_index(at, cast(tuple[int, ...], value.shape))) if at else 0
        if (key := (self._identity(value), position)) not in (decided := self._b.scope.decided):
            low, high = (0, limit) if limit is not None else dtypes.integer_range(value.dtype)
            name = value.name + f"[{position}]" * bool(value.shape) if value in self._b.inputs else "size"
            size = self._facts.decided(name, typical_count(high), low, high)
            self._add(MEASURE, [value], at=position, limit=min(high, MAX_VALUE), defines=[size])
            decided[key] = as_size(size)
        return decided[key]

    def note(self, value: Value, size: Index) -> None:
        """That a scalar holds this size."""
        self._b.scope.decided[self._identity(value), 0] = as_size(size)

    def named(self, size: Any, limit: int = MAX_SIZE) -> Any:
        """A symbol for a formula, which must not be negative."""
        if not (index := as_index(size)).terms or (index.atom and index.atom.lo == 0 and not _has_choice(index)):
            return as_size(index)
        if (key := (DEFINE, index)) not in (decided := self._b.scope.decided):
            bound = upper_bound(index, self._facts.limits(index))
            high = limit if bound is None or bound.terms else min(max(bound.const, 0), limit)
            symbol = self._facts.decided("size", min(max(index.typical, 1), high), 0, high)
            self._add(DEFINE, value=index, limit=high, defines=[symbol])
            self._facts.note(symbol - index, index - symbol)
            decided[key] = as_size(symbol)
        return decided[key]

    def plain(self, item: Any) -> Any:
        """An attribute, whose sizes are such that kernels can take them and the algebra can follow them."""
        if isinstance(item, tuple | list):
            return tuple(map(self.plain, item))
        if not isinstance(item, Index | SymInt) or not self._facts.is_decided(size := as_index(cast(Index, item))):
            return item
        counts = [s for s in sorted(size.free, key=lambda s: s.order) if s.lo < 0 and self._facts.proves(as_index(s))]
        size = size.substitute({symbol: as_index(self.named(symbol, MAX_VALUE)) for symbol in counts})
        return self.named(size) if _is_signed(size) or _has_choice(size, self._facts.is_decided) else as_size(size)

    def as_difference(self, size: Any) -> Any:
        """For a kernel that is to compute with it, and takes no negative symbols."""
        if not _is_signed(as_index(size)):
            return size
        return self.named(most(size, 0), MAX_VALUE) - self.named(-least(size, 0), MAX_VALUE)

    def refit(self, x: Value, shape: Sequence[Any], *, always: bool = False) -> Value:
        """As a reshape, to sizes whose product is not known to be right, and is checked."""
        if (result := TensorType(self.plain(shape), x.dtype)).size == x.type.size and not always:
            return self._b.reshaped(x, result.shape)
        return cast(Value, self._add(REFIT, [x], [result])[0])

    def equate(self, error: SizeMismatch, values: Sequence[Value]) -> dict[Value, Value]:
        """Check that the two sizes are equal, and spell them alike in those of the values that have one."""
        sizes = sorted(map(as_index, error.sizes), key=lambda x: (len(x.free), [s.order for s in x.free], x.order()))
        if not self._facts.is_exact(sizes[0] * sizes[1] + sum(sizes)) or not assume(
            as_size(sizes[0]) == as_size(sizes[1])
        ):
            raise error
        for new, old in (sizes, sizes[::-1]):
            shapes = {x: [new if old == dim else dim for dim in x.shape] for x in values if x.data is None}
            if found := {x: self.refit(x, shape) for x, shape in shapes.items() if old in x.shape}:
                return found
        raise NeedsFixedSizes(str(error))

    def broadcast(self, *shapes: Sequence[Any]) -> tuple[Index, ...]:
        """As NumPy does, though any size may turn out to be 1."""
        rank = max(map(len, shapes))
        padded = [(*[ONE] * (rank - len(shape)), *map(as_index, self.plain(shape))) for shape in shapes]
        return tuple(reduce(self._joined, sizes) for sizes in zip(*padded))

    def stretched(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Each of its sizes is 1 or that of the `shape`, and is then spelled as one of the two."""
        wanted = [own if own == 1 else size for own, size in zip(x.shape, shape[len(shape) - x.type.rank :])]
        if all(is_certainly(own, size) for own, size in zip(x.shape, wanted)):
            return self.refit(x, wanted)
        return cast(Value, self._b.stretch(x, shape=wanted))

    def _joined(self, first: Index, second: Index) -> Index:
        parts = self._b.scope.decided
        if second in (first, ONE, *parts.get(("parts", first), ())):
            return first
        if first in (ONE, *parts.get(("parts", second), ())):
            return second
        mismatch = SizeMismatch(f"the shapes do not broadcast: {first} meets {second}", (first, second))
        a, b = map(as_size, sorted((first, second), key=lambda size: (len(size.free), size.order())))
        if not self._facts.is_exact(first * second + first + second) or not assume(
            (a == b) | (a == 1) | (b == 1), BROADCASTS
        ):
            raise mismatch
        if (a == b) is True or (a == 1) is False or (b == 1) is True:
            return as_index(a)
        if (b == 1) is False or (a == 1) is True:
            return as_index(b)
        joined = as_index(self.named(a + indicator(a == 1) * (b - 1)))
        parts["parts", joined] = {x for size in (first, second) for x in (size, *parts.get(("parts", size), ()))}
        return joined

    def _add(self, op: str, inputs: Sequence[Value] = (), results: Sequence[TensorType] = (), **attrs: Any) -> Any:
        self._b.append(node := control_node(op, inputs, results, (), self._b.sources, **attrs))
        return node.outputs

    def _identity(self, value: Value) -> int:
        """Equal for values that are computed alike, so that a mask which is counted twice has one count."""
        pending = [value]
        while pending:
            if (top := pending.pop()) in self._identities:
                continue
            key: Hashable = top
            if top.data is not None and top.data.size <= MAX_DEPTH:
                key = top.type, top.data.tobytes()
            elif (node := self._b.producers.get(top)) and not (node.is_control or node.body):
                if unknown := [x for x in node.inputs if x not in self._identities]:
                    pending += top, *unknown
                    continue
                if node.op in ("reshape", "broadcast_to") and node.inputs[0].type == top.type:
                    self._identities[top] = self._identities[node.inputs[0]]
                    continue
                operands = tuple(self._identities[x] for x in node.inputs)
                key = node.op, operands, attribute_key(node.attrs), node.outputs.index(top)
            self._identities[top] = self._numbers.setdefault(key, len(self._numbers))
        return self._identities[value]


@dataclass(frozen=True)
class _Lazy:
    """A tensor of which only the elements that are read become sizes."""

    sizes: DecidedSizes
    value: Value
    depth: int

    def item(self, *at: int) -> Any:
        return self.sizes.element(self.value, at, self.depth)


def _is_exact(value: Value) -> bool:
    return value.type.is_static and dtypes.is_integer(value.dtype) and dtypes.is_signed(value.dtype)


def _is_signed(size: Index) -> bool:
    return any(symbol.lo < 0 for symbol in size.free)


def _has_choice(size: Index, counts: Callable[[Index], bool] = lambda _: True) -> bool:
    return any(isinstance(x, Compound) and x.op in ("min", "max") and counts(as_index(x)) for x in size.atoms())
