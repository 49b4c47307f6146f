"""Summing in blocks, so that the rounding error of a sum does not grow with its length.

Each addition rounds by a share of the sum so far. So one reduction loop is cut into blocks, and between two blocks
the sums move to *totals* and start again from almost nothing:

    for each block:
        if it is not the first: totals += sums; sums = what that addition rounded away
        for each step of the block: sums += term
    sums += totals

The loops inside a block, and all that follows the sum, stay as they were.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tilewright import dtypes
from tilewright.schedule.lowering.nest import Loop
from tilewright.te import loops, nodes
from tilewright.te.expr import is_unbounded
from tilewright.te.index import Index, Var, as_index, ceil_div, maximum, minimum, product, total
from tilewright.te.loops import Block, For, Stmt, Store
from tilewright.te.nodes import Call, Combiner, Load, Node

FEW_SUMS = 32  # So many partial sums add up with an error that does not count beside their own.

Sweep = Callable[[Sequence[Loop], Store], Block]  # Runs a statement for each sum that some loops run over.


@dataclass(frozen=True)
class Blocks:
    nest: Sequence[Loop]
    position: int  # Of the loop that is cut.
    size: int  # Its iterations in a block.

    @property
    def count(self) -> Index:
        """In the whole sum."""
        around = [loop.extent for loop in self.nest[: self.position] if loop.reduces]
        return product([*around, ceil_div(self.nest[self.position].extent, self.size)])


def plan_blocks(nest: Sequence[Loop], terms: int, cuttable: int) -> Blocks | None:
    """Blocks in which no sum takes more than `terms`, or None if none does anyway.

    Only a serial loop among the first `cuttable` can be cut, so a block is longer if the loops inside those are.
    """
    inside = 1.0
    for position, loop in reversed(list(enumerate(nest))):
        # Each lane of a vector has a sum of its own.
        if not loop.reduces or loop.kind == "vectorized":
            continue
        if inside * loop.extent.hi > terms and loop.kind == "serial" and position < cuttable:
            size = max(int(terms / inside), 1)
            if length := loop.extent.value:
                size = math.ceil(length / math.ceil(length / size))  # Blocks of nearly one size.
            return Blocks(nest, position, size)
        inside *= loop.extent.hi
    return None


def sum_in_blocks(
    summing: Block,
    blocks: Blocks,
    combiner: Combiner,
    sums: tuple[Load, ...],
    allocate: Callable[[str, Sequence[str]], tuple[Load, ...]],
    sweep: Sweep,
) -> Block:
    """`summing` runs the loops of `blocks.nest`, and adds to `sums`. `allocate` gives named buffers like theirs."""
    nest, loop, kinds = blocks.nest, blocks.nest[blocks.position], [each.dtype for each in sums]
    added, has_many = combiner.summed, blocks.count.hi > FEW_SUMS
    is_plain = all(_is_plain_sum(combiner, position) for position in added)
    totals = allocate("totals", list(map(_wide, kinds)) if has_many and not is_plain else kinds)
    combined = _in_float64(combiner, totals, sums) if has_many and not is_plain else combiner.apply(totals, sums)
    moves = [_store(totals, combined), _store(sums, combiner.identity)]
    if has_many and is_plain:
        rounded, restarts = allocate("rounded", kinds), list(combiner.identity)
        for n in added:
            restarts[n] = _rounded_away(totals[n], sums[n], rounded[n])
        moves = [_store(rounded, combined), _store(sums, restarts), _store(totals, rounded)]

    block = Var(f"{loop.var.name}.block", ceil_div(loop.extent, blocks.size))
    counters = [as_index(block), *(as_index(each.var) for each in nest[: blocks.position] if each.reduces)]
    move = loops.join(sweep(nest[blocks.position :], each) for each in moves)
    between = loops.branch(nodes.holds(total(counters) - 1), move)

    def cut(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.var is loop.var):
            return loops.map_blocks(stmt, lambda inner: loops.join(map(cut, inner)))
        start = as_index(block) * blocks.size
        part = replace(stmt, start=maximum(start, stmt.start), stop=minimum(start + blocks.size, stmt.stop))
        return loops.loop_between(block, stmt.start // blocks.size, ceil_div(stmt.stop, blocks.size), (*between, part))

    # A sum of symbolic length that turns out short touches no totals.
    several = nodes.TRUE if is_unbounded(blocks.count) else nodes.holds(blocks.count - 2)
    before, after = sweep(nest, _store(totals, combiner.identity)), sweep(nest, _store(sums, combined))
    return loops.branch(several, before) + loops.join(map(cut, summing)) + loops.branch(several, after)


def _rounded_away(a: Node, b: Node, rounded: Node) -> Node:
    """What `rounded` lacks of `a + b`: Kahan's compensation. An infinite sum lacks nothing."""
    is_finite = nodes.call("lt", nodes.call("abs", rounded), nodes.const(math.inf, rounded.dtype))
    remainder = nodes.call("sub", b, nodes.call("sub", rounded, a))
    return nodes.call("select", is_finite, remainder, nodes.const(0, rounded.dtype))


def _is_plain_sum(combiner: Combiner, position: int) -> bool:
    """Whether the value is only added up, and no other depends on it."""
    a, b, others = combiner.left[position], combiner.right[position], list(combiner.results)
    only_adds = others.pop(position) in (nodes.call("add", a, b), nodes.call("add", b, a))
    return only_adds and {a, b}.isdisjoint(nodes.walk(others))


def _in_float64(combiner: Combiner, left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
    """For the totals of a formula such as Welford's mean, which has no remainder to carry."""
    given: dict[Node, Node] = dict(zip((*combiner.left, *combiner.right), (*left, *right)))

    @cache
    def widened(node: Node) -> Node:
        if isinstance(node, Call) and node.op not in ("cast", "bitcast"):
            return nodes.call(node.op, *map(widened, node.args), dtype=_wide(node.dtype))
        narrow = given[node] if node in given else nodes.rebuild(node, lambda x: nodes.cast(widened(x), x.dtype))
        return nodes.cast(narrow, _wide(node.dtype))

    return list(map(widened, combiner.results))


def _wide(dtype: str) -> str:
    return "float64" if dtypes.is_float(dtype) else dtype


def _store(targets: tuple[Load, ...], values: Sequence[Node]) -> Store:
    return Store(targets, tuple(nodes.cast(value, target.dtype) for target, value in zip(targets, values)))
