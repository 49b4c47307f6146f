"""A list that hand-written loops can fill and sort, and the keys by which elements of any dtype are sorted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import dtypes, te
from tilewright.relay_like.ops.looping import Variable
from tilewright.te.expr import MAX_EXTENT, Operand
from tilewright.te.index import Index, ceil_div

BLOCK = 16  # Positions that `select` looks at before it asks whether the list is full.

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}


def sort_key(value: te.Expr, *, descending: bool = False) -> te.Expr:
    """An int64 that is ordered as `value` is. The two zeros are equal, and so are all NaNs, which are largest."""
    if dtypes.is_float(value.dtype):
        width = dtypes.BITS[value.dtype]
        bits = te.reinterpret(value, f"int{width}").astype("int64")
        magnitude, infinity = bits & ((1 << width - 1) - 1), _INFINITY_BITS[value.dtype]
        key = te.select(magnitude > infinity, infinity + 1, te.select(bits < 0, -magnitude, magnitude))
    elif value.dtype == "uint64":
        key = te.reinterpret(value, "int64") ^ te.min_value("int64")
    else:
        key = value.astype("int64")
    return ~key if descending else key


class SortedList:
    """Up to `capacity` pairs of a key and an item, both int64. It lives to the end of the builder's current block."""

    def __init__(self, builder: te.LoopBuilder, capacity: Index) -> None:
        # Each pass of the sort merges from one half of the buffers into the other, and looks one pair past its runs.
        self._builder, self._half = builder, capacity + 1
        self._keys, self._items = (builder.allocate("int64", 2 * self._half, name) for name in ("keys", "items"))
        self._base = Variable(builder, 0, "base")
        self.count = Variable(builder, 0, "count")

    def key(self, position: Operand) -> Any:
        return self._keys[self._base.now + position]

    def item(self, position: Operand) -> Any:
        return self._items[self._base.now + position]

    def set_key(self, position: Operand, key: Operand) -> None:
        self._keys[self._base.now + position] = key

    def append(self, key: Operand, item: Operand) -> None:
        self.set_key(self.count.now, key)
        self._items[self._base.now + self.count.now] = item
        self.count.set(self.count.now + 1)

    def select(
        self,
        wanted: te.Expr | Index,
        length: Index,
        key_at: Callable[[te.Expr], te.Expr],
        is_eligible: Callable[[te.Expr], Operand] = lambda _: True,
    ) -> None:
        """Become the `wanted` positions below `length` with the least keys, sorted. It needs room for twice as many,
        and a `BLOCK`.

        Whenever there are twice too many, the worse half is dropped and sets the bar for the rest. That takes
        O(length log wanted) steps, and little more than one look at each key if few are wanted.
        """
        builder, count, blocks = self._builder, self.count, ceil_div(length, BLOCK)
        bar = Variable(builder, te.max_value("int64"), "bar")
        count.set(0)
        with builder.for_range(0, blocks, "block") as block:
            with (
                builder.for_range(block * BLOCK, te.min(block * BLOCK + BLOCK, length)) as at,
                builder.if_scope(is_eligible(at)),
            ):
                key = builder.let(key_at(at), "key")
                with builder.if_scope(key <= bar.now):
                    self.append(key, at)
            with builder.if_scope((count.now >= 2 * wanted) | (block + 1 >= blocks)):
                self.sort()
                with builder.if_scope(count.now >= wanted):
                    count.set(wanted)
                    # A tie loses to the earlier position. Should this wrap, the bar only lets more through.
                    bar.set(self.key(wanted - 1) - 1)

    def sort(self) -> None:
        """By ascending key. Pairs with equal keys keep their order."""
        builder, base = self._builder, self._base
        width, runs = Variable(builder, 1, "width"), Variable(builder, self.count.now, "runs")
        with builder.for_range(0, int(min(self._half.hi, MAX_EXTENT)).bit_length()), builder.if_scope(runs.now > 1):
            runs.set((runs.now + 1) >> 1)
            other, end = builder.let(-base.now + self._half, "other"), builder.let(base.now + self.count.now, "end")
            with builder.for_range(0, runs.now, "run") as run:
                offset = builder.let(width.now * run * 2, "offset")
                middle = builder.let(te.min(base.now + offset + width.now, end), "middle")
                self._merge(base.now + offset, middle, builder.let(te.min(middle + width.now, end)), other + offset)
            base.set(other)
            width.set(width.now * 2)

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
