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

from tilewright.schedule.nests import Loop
from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var, as_index, ceil_div, minimum, product, total
from tilewright.te.loops import Block, For, Stmt, Store
from tilewright.te.nodes import Load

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


def sum_in_blocks(summing: Block, blocks: Blocks, sums: Load, allocate: Callable[[str], Load], sweep: Sweep) -> Block:
    """`summing` runs the loops of `blocks.nest`, and adds to `sums`. `allocate` gives a named buffer like theirs."""
    nest, loop = blocks.nest, blocks.nest[blocks.position]
    totals, zero = allocate("totals"), nodes.const(0, sums.dtype)
    combined = nodes.call("add", totals, sums)
    moves = [(totals, combined), (sums, zero)]
    if blocks.count.hi > FEW_SUMS:
        # Kahan's compensation. An infinite total has no remainder.
        rounded = allocate("rounded")
        is_finite = nodes.call("lt", nodes.call("abs", rounded), nodes.const(math.inf, sums.dtype))
        remainder = nodes.call("sub", sums, nodes.call("sub", rounded, totals))
        moves = [(rounded, combined), (sums, nodes.call("select", is_finite, remainder, zero)), (totals, rounded)]

    block = Var(f"{loop.var.name}.block", ceil_div(loop.extent, blocks.size))
    counters = [as_index(block), *(as_index(each.var) for each in nest[: blocks.position] if each.reduces)]
    move = loops.join(sweep(nest[blocks.position :], loops.store(*each)) for each in moves)
    between = loops.branch(nodes.holds(total(counters) - 1), move)

    def cut(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.var is loop.var):
            return loops.map_blocks(stmt, lambda inner: loops.join(map(cut, inner)))
        start = as_index(block) * blocks.size
        return loops.loop(block, (*between, replace(stmt, start=start, stop=minimum(start + blocks.size, stmt.stop))))

    # A sum of symbolic length that turns out short touches no totals.
    several = nodes.holds(blocks.count - 2)
    before, after = (sweep(nest, loops.store(*each)) for each in ((totals, zero), (sums, combined)))
    return loops.branch(several, before) + loops.join(map(cut, summing)) + loops.branch(several, after)
