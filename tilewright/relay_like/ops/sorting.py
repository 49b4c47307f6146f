"""Operators that sort. They are stable, take NaN for the largest value, and take 0.0 and -0.0 for equal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_at_least, check_flag, to_axis
from tilewright.relay_like.ops.looping import Variable, each_index, sharing, written_whole
from tilewright.relay_like.ops.sorted_list import SortedList, key_dtype, room_to_select, sort_key
from tilewright.relay_like.ops.stages import replaced, stage
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.expr import Size, to_size
from tilewright.te.index import Index, product

MAX_INSERTED = 8  # Up to so many winners are kept in order as they come, in registers.
MIN_ESTIMATED = 64  # In a row this long it is faster to find a bar for them first, in vectors.


@operator
def top_k(x: te.Tensor, *, k: Size, axis: int = -1, largest: bool = True) -> tuple[te.Tensor, ...]:
    """The `k` largest or smallest elements along `axis`, the most extreme first, and their int64 positions."""
    check_flag("largest", largest)
    axis, wanted = to_axis(axis, x.ndim), to_size(k, "k")
    length = x.dims[axis]
    check_at_least(length, wanted, f"k is {wanted}, and axis {axis} has only {length} elements")
    if wanted == 1:
        return _best(x, axis, largest)

    def select(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        [source], (values, positions) = ins, outs
        with each_index(builder, replaced(x.dims, axis, 1), sharing(product(x.dims))) as row:

            def key_at(at: te.Expr) -> te.Expr:
                return sort_key(source[replaced(row, axis, at)], descending=largest)

            if wanted.value is not None and 0 < wanted.const <= MAX_INSERTED and length.hi < MIN_ESTIMATED:
                winner = _insert_least(builder, wanted.const, length, key_at, key_dtype(x.dtype))
            else:
                best = SortedList(builder, room_to_select(wanted, length), x.dtype)
                best.select(wanted, length, key_at)
                winner = best.item
            with builder.for_range(0, wanted) as rank:
                positions[replaced(row, axis, rank)] = at = builder.let(winner(rank), "at")
                values[replaced(row, axis, rank)] = source[replaced(row, axis, at)]

    dims = replaced(x.dims, axis, wanted)
    return written_whole("top_k", [x], [(dims, x.dtype), (dims, "int64")], select)


def _best(x: te.Tensor, axis: int, largest: bool) -> tuple[te.Tensor, ...]:
    """One winner needs no sort: it is the first that has the least key."""
    length, dims = x.dims[axis], replaced(x.dims, axis, 1)
    dtype = "int32" if length.hi < 1 << 31 else "int64"
    j, k = (te.reduce_axis((0, length), name) for name in "jk")

    def key(i: Sequence[te.Expr], at: te.Expr) -> te.Expr:
        return sort_key(x[replaced(i, axis, at)], descending=largest)

    def first(*i: te.Expr) -> Any:
        return te.min(te.select(key(i, k) == least[i], k.astype(dtype), te.max_value(dtype)), axis=k)

    least = stage("least", dims, lambda *i: te.min(key(i, j), axis=j))
    found = stage("first", dims, first)
    values = stage("top_k", dims, lambda *i: x[replaced(i, axis, te.min(te.max(found[i], 0), length - 1))])
    return values, stage("positions", dims, lambda *i: found[i].astype("int64"))


def _insert_least(
    builder: te.LoopBuilder, count: int, length: Index, key_at: Callable[[te.Expr], te.Expr], dtype: str
) -> Callable[[te.Expr], te.Expr]:
    """Finds the `count` positions below `length` with the least keys. The result gives the one of each rank."""
    keys, items = builder.allocate(dtype, count, "keys"), builder.allocate("int64", count, "items")
    for rank in range(count):
        keys[rank] = items[rank] = 0
    with builder.for_range(0, length) as at:
        key = builder.let(key_at(at), "key")
        with builder.if_scope((at < count) | (key < keys[count - 1])):
            beats = [builder.let((at <= rank) | (key < keys[rank]), "beats") for rank in range(count)]
            for held, new in ((keys, key), (items, at)):
                for rank in reversed(range(count)):
                    entering = te.select(beats[rank - 1], held[rank - 1], new) if rank else new
                    held[rank] = te.select(beats[rank], entering, held[rank])
    return items.__getitem__


@operator
def distinct_rows(x: te.Tensor, *, ascending: bool = True) -> tuple[te.Tensor, ...]:
    """Numbers the distinct rows of a matrix, in lexicographic order or else in that of their first occurrence.

    The results are int64: for each number its first row; for each row its number; for each number how many rows have
    it; and how many numbers there are. The first and the third are padded with zeros to the length of the second.
    """
    check_flag("ascending", ascending)
    if x.ndim != 2:
        raise ModelError(f"it takes a matrix, not a tensor of {x.ndim} dimensions")
    rows, columns = x.dims

    def number(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        [source], (firsts, inverse, counts, total) = ins, outs
        order = SortedList(builder, rows, x.dtype)
        with builder.for_range(0, rows) as row:
            order.append(0, row)
        with builder.for_range(0, columns, "column") as back:
            with builder.for_range(0, rows) as at:
                order.set_key(at, sort_key(source[order.item(at), -back + columns - 1]))
            order.sort()

        leaders, leader = builder.allocate("int64", rows, "leaders"), Variable(builder, 0, "leader")
        with builder.for_range(0, rows) as at:
            row, differs = builder.let(order.item(at), "row"), Variable(builder, at == 0, "differs")
            with builder.for_range(0, columns) as column:
                differs.set(differs.now | (sort_key(source[row, column]) != sort_key(source[leader.now, column])))
            leader.set(te.select(differs.now, row, leader.now))
            leaders[row] = leader.now

        with builder.for_range(0, rows) as at:
            row = builder.let(order.item(at) if ascending else at, "row")
            with builder.if_scope(leaders[row] == row):
                firsts[total[()]], inverse[row] = row, total[()]
                total[()] += 1
            inverse[row] = inverse[leaders[row]]
            counts[inverse[row]] += 1

    return tuple(te.extern([(rows,), (rows,), (rows,), ()], [x], number, "distinct_rows", "int64"))
