"""A list that hand-written loops can fill and sort, and the keys by which elements of any dtype are sorted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import dtypes, te
from tilewright.relay_like.ops.looping import Variable, any_in_vectors
from tilewright.te import nodes
from tilewright.te.expr import MAX_EXTENT, Expr, Operand, to_index
from tilewright.te.index import Index, as_index, ceil_div, minimum

BLOCK = 32  # Positions that `select` tests at once, and pairs that `sort` ranks at once.
LANES = 16  # A multiple of every vector's.
RUN = 16 * BLOCK  # Up to so many pairs, comparing each with all in vectors is faster than merging.

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


def key_dtype(dtype: str) -> str:
    return "int64" if dtypes.BITS[dtype] > 32 else "int32"


def sort_key(value: te.Expr, *, descending: bool = False) -> te.Expr:
    """An integer that is ordered as `value` is. The two zeros are equal, and so are all NaNs, which are largest."""
    dtype = key_dtype(value.dtype)
    if dtypes.is_float(value.dtype):
        width = dtypes.BITS[value.dtype]
        bits = te.reinterpret(value, f"int{width}").astype(dtype)
        magnitude, infinity = bits & ((1 << width - 1) - 1), _INFINITY_BITS[value.dtype]
        key = te.select(magnitude > infinity, infinity + 1, te.select(bits < 0, -magnitude, magnitude))
    elif value.dtype == f"u{dtype}":
        key = te.reinterpret(value, dtype) ^ te.min_value(dtype)
    else:
        key = value.astype(dtype)
    return ~key if descending else key


def room_to_select(wanted: Index, length: Index) -> Index:
    """The capacity that `SortedList.select` needs."""
    return minimum(length, 3 * wanted + BLOCK)


class SortedList:
    """Up to `capacity` pairs of the key of a `dtype` and an int64. It lives to the end of the builder's block."""

    def __init__(self, builder: te.LoopBuilder, capacity: Index, dtype: str) -> None:
        # Each pass of the sort moves the pairs from one half of the buffers to the other, and looks past their end.
        self._builder, self._capacity, self._half = builder, capacity, capacity + BLOCK
        self._keys = builder.allocate(key_dtype(dtype), 2 * self._half, "keys")
        self._items = builder.allocate("int64", 2 * self._half, "items")
        self._base = Variable(builder, 0, "base")
        self.count = Variable(builder, 0, "count")

    def key(self, position: Operand) -> Any:
        return self._keys[self._base.now + position]

    def item(self, position: Operand) -> Any:
        return self._items[self._base.now + position]

    def set_key(self, position: Operand, key: Operand) -> None:
        self._keys[self._base.now + position] = key

    def append(self, key: Operand, item: Operand, wanted: te.Expr | None = None) -> None:
        """Whether a pair is `wanted` cannot be predicted, so nothing branches on that."""
        self.set_key(self.count.now, key)
        self._items[self._base.now + self.count.now] = item
        self.count.set(self.count.now + (1 if wanted is None else wanted.astype("int64")))

    def select(
        self, wanted: te.Expr | Index, length: Index, key_at: Callable[[te.Expr], te.Expr], worst: te.Expr | None = None
    ) -> None:
        """Become the `wanted` positions below `length` with the least keys, sorted, but none with one above `worst`.

        Only keys that pass a bar are sorted. Should too many pass, the worse ones are dropped and lower it, so no
        order of the keys takes more than O(length log wanted) steps.
        """
        builder, count, blocks = self._builder, self.count, ceil_div(length, BLOCK)
        bar = Variable(builder, te.max_value(self._keys.dtype) if worst is None else worst, "bar")
        self._estimate(bar, to_index(wanted, "the count"), length, key_at)
        count.set(0)
        with builder.for_range(0, blocks, "block") as block:
            start = to_index(block, "a block") * BLOCK
            with builder.if_scope((block + 1) * BLOCK <= length):
                self._collect(bar, start, as_index(BLOCK), key_at)
            with builder.else_scope():
                self._collect(bar, length // BLOCK * BLOCK, length % BLOCK, key_at)
            with builder.if_scope((count.now >= 3 * wanted) | (block + 1 >= blocks)):
                self.sort()
                with builder.if_scope(count.now >= wanted):
                    count.set(wanted)
                    # A tie loses to the earlier position. Should this wrap, the bar only lets more through.
                    bar.set(self.key(te.max(wanted - 1, 0)) - 1)

    def _estimate(self, bar: Variable, wanted: Index, length: Index, key_at: Callable[[te.Expr], te.Expr]) -> None:
        """Lower the bar to a key that is sure to let enough pass, and mostly lets few more.

        The positions are dealt out to groups. Of the groups' least keys, the one of rank `wanted` is such a key.
        """
        builder, groups = self._builder, (3 * wanted // (2 * LANES) + 1) * LANES
        if (length - 2 * groups).hi < 0:
            return
        with builder.if_scope(Expr(nodes.holds(length - 2 * groups))):
            least = builder.allocate(self._keys.dtype, self._capacity if groups.opaque else groups, "least")
            with builder.for_range(0, groups, kind="vectorize") as group:
                least[group] = te.max_value(least.dtype)
            with (
                builder.for_range(0, length // groups, "deal") as deal,
                builder.for_range(0, groups, kind="vectorize") as group,
            ):
                least[group] = te.min(least[group], key_at(deal * groups + group))
            with builder.for_range(0, groups, kind="vectorize") as group:
                self.set_key(group, least[group])
            self.count.set(groups)
            self.sort()
            bar.set(te.min(bar.now, self.key(te.max(wanted - 1, 0))))

    def _collect(self, bar: Variable, start: Index, size: Index, key_at: Callable[[te.Expr], te.Expr]) -> None:
        builder = self._builder
        with builder.if_scope(any_in_vectors(builder, size, lambda at: key_at(at + start) <= bar.now)):
            keys = builder.allocate(self._keys.dtype, BLOCK, "block")
            with builder.for_range(0, size, kind="vectorize") as at:
                keys[at] = key_at(at + start)
            with builder.for_range(0, size) as at:
                key = builder.let(keys[at], "key")
                self.append(key, at + start, key <= bar.now)

    def sort(self) -> None:
        """By ascending key. Pairs with equal keys keep their order."""
        builder, base = self._builder, self._base
        width, runs = Variable(builder, RUN, "width"), Variable(builder, (self.count.now + RUN - 1) // RUN, "runs")
        with builder.for_range(0, runs.now, "run") as run:
            size = builder.let(te.min(self.count.now - run * RUN, RUN), "size")
            self._rank(base.now + run * RUN, size, -base.now + self._half + run * RUN)
        base.set(-base.now + self._half)
        passes = (int(min(self._capacity.hi, MAX_EXTENT)) // RUN).bit_length()
        with builder.for_range(0, passes), builder.if_scope(runs.now > 1):
            runs.set((runs.now + 1) >> 1)
            other, end = builder.let(-base.now + self._half, "other"), builder.let(base.now + self.count.now, "end")
            with builder.for_range(0, runs.now, "run") as run:
                offset = builder.let(width.now * run * 2, "offset")
                middle = builder.let(te.min(base.now + offset + width.now, end), "middle")
                self._merge(base.now + offset, middle, builder.let(te.min(middle + width.now, end)), other + offset)
            base.set(other)
            width.set(width.now * 2)

    def _rank(self, start: te.Expr, size: te.Expr, destination: te.Expr) -> None:
        """Sort a run by counting the pairs that go before each."""
        builder, keys, items = self._builder, self._keys, self._items
        with builder.for_range(0, (size + BLOCK - 1) // BLOCK, "block") as block:
            first, filled = start + block * BLOCK, builder.let(te.min(size - block * BLOCK, BLOCK), "filled")
            own = builder.allocate(keys.dtype, BLOCK, "own")
            # Only constants index the first, so that it can lie in registers.
            counts, ranks = (builder.allocate("int32", BLOCK, name) for name in ("counts", "ranks"))
            with builder.for_range(0, BLOCK, kind="vectorize") as lane:
                own[lane], counts[lane] = keys[first + lane], 0

            def count(begin: te.Expr, length: te.Expr, precedes: Callable[[te.Expr, te.Expr, te.Expr], Any]) -> None:
                with builder.for_range(0, length) as at:
                    key = builder.let(keys[begin + at], "key")
                    with builder.for_range(0, BLOCK, kind="vectorize") as lane:
                        counts[lane] += precedes(key, at, lane).astype("int32")

            count(start, block * BLOCK, lambda key, at, lane: key <= own[lane])
            count(first, filled, lambda key, at, lane: te.select(at < lane, key <= own[lane], key < own[lane]))
            count(first + BLOCK, size - (block + 1) * BLOCK, lambda key, at, lane: key < own[lane])
            with builder.for_range(0, BLOCK, kind="vectorize") as lane:
                ranks[lane] = counts[lane]
            with builder.for_range(0, filled) as at:
                place = builder.let(destination + ranks[at].astype("int64"), "place")
                keys[place], items[place] = keys[first + at], items[first + at]

    def _merge(self, start: te.Expr, middle: te.Expr, stop: te.Expr, destination: te.Expr) -> None:
        """Which run goes next cannot be predicted, so nothing branches on that."""
        builder, keys, items = self._builder, self._keys, self._items
        left, right = Variable(builder, start, "left"), Variable(builder, middle, "right")
        with builder.for_range(0, stop - start) as step:
            first, second = builder.let(keys[left.now], "first"), builder.let(keys[right.now], "second")
            later = builder.let((left.now >= middle) | ((right.now < stop) & (second < first)), "later")
            keys[destination + step] = te.select(later, second, first)
            items[destination + step] = items[te.select(later, right.now, left.now)]
            right.set(right.now + later.astype("int64"))
            left.set(left.now + (~later).astype("int64"))
