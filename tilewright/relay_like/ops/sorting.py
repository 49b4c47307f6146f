"""Operators that sort. They are stable, take NaN for the largest value, and take 0.0 and -0.0 for equal."""

from __future__ import annotations

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_flag, to_axis
from tilewright.relay_like.ops.looping import Variable, each_index, sharing
from tilewright.relay_like.ops.sorted_list import SortedList, sort_key
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.expr import Size, to_size
from tilewright.te.index import ceil_div, minimum, product

BLOCK = 16  # Elements that `top_k` looks at before it asks whether its list is full.


@operator
def top_k(x: te.Tensor, *, k: Size, axis: int = -1, largest: bool = True) -> tuple[te.Tensor, ...]:
    """The `k` largest or smallest elements along `axis`, the most extreme first, and their int64 positions.

    Candidates are collected until there are twice `k`, and then the worse half is dropped and sets the bar for the
    rest. That takes O(n log k) steps for a row, and little more than one look at each element if `k` is small.
    """
    check_flag("largest", largest)
    axis, wanted = to_axis(axis, x.ndim), to_size(k, "k")
    length = x.dims[axis]
    if (wanted - length).lo > 0:
        raise ModelError(f"k is {wanted}, and axis {axis} has only {length} elements")

    def select(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        [source], (values, positions) = ins, outs
        with each_index(builder, replaced(x.dims, axis, 1), sharing(product(x.dims))) as row:
            best, blocks = SortedList(builder, minimum(length, 2 * wanted + BLOCK)), ceil_div(length, BLOCK)
            bar = Variable(builder, te.max_value("int64"), "bar")
            with builder.for_range(0, blocks, "block") as block:
                with builder.for_range(block * BLOCK, te.min(block * BLOCK + BLOCK, length)) as at:
                    key = builder.let(sort_key(source[replaced(row, axis, at)], descending=largest), "key")
                    with builder.if_scope(key <= bar.now):
                        best.append(key, at)
                with builder.if_scope((best.count.now >= 2 * wanted) | (block + 1 >= blocks)):
                    best.sort()
                    best.count.set(wanted)
                    # A tie loses to the earlier element. Should this wrap, the bar only lets more through.
                    bar.set(best.key(wanted - 1) - 1)
            with builder.for_range(0, wanted) as rank:
                positions[replaced(row, axis, rank)] = at = builder.let(best.item(rank), "at")
                values[replaced(row, axis, rank)] = source[replaced(row, axis, at)]

    dims = replaced(x.dims, axis, wanted)
    return tuple(te.extern([dims, dims], [x], select, "top_k", [x.dtype, "int64"]))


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
        order = SortedList(builder, rows)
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
