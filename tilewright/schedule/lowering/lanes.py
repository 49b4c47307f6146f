"""Finishing a reduction that ran in vectors: the upper lanes fold onto the lower ones until one is left."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.schedule.lowering.nest import Loop
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, Store
from tilewright.te.nodes import Combiner, Load, Node

Finish = Callable[[Sequence[Node]], Block]


def combine_lanes(combiner: Combiner, sums: Sequence[Load], lane: Var, finish: Finish) -> Block:
    assert lane.extent is not None
    width = lane.extent.const

    def at(index: Index) -> list[Node]:
        return nodes.substitute(sums, {lane: index})

    if width <= 1:
        return finish(at(ZERO) if width else combiner.identity)
    half = Var(lane.name, 1 << (width - 1).bit_length() - 1)
    assert half.extent is not None
    buffers, halved = _like(sums, half)
    low, high = at(as_index(half)), at(half.extent + half)
    paired = nodes.holds(width - 1 - half.extent - half)
    fold = loops.loop(
        half, loops.branch(paired, (Store(halved, tuple(combiner.apply(low, high))),), peel=True), "vectorized"
    )
    if paired is not nodes.TRUE:
        fold = loops.loop(half, (Store(halved, tuple(low)),), "vectorized") + fold
    return (Allocate(buffers, fold + combine_lanes(combiner, halved, half, finish)),)


def fold_together(rows: Loop, lanes: Loop) -> bool:
    """Whether these two innermost loops suit `combine_rows`."""
    are_tile = (rows.kind, lanes.kind) == ("unrolled", "vectorized") and lanes.reduces and not rows.axis.is_reduction
    return are_tile and all(x.extent.value and x.extent.const > 1 == x.extent.const.bit_count() for x in (rows, lanes))


def combine_rows(combiner: Combiner, sums: Sequence[Load], row: Var, lane: Var, finish: Finish) -> Block:
    """The same for several rows at once. The halves of two rows fill one vector, and at last a lane holds each row."""
    assert row.extent is not None and lane.extent is not None
    if (width := lane.extent.const // 2) == 0:
        return finish(nodes.substitute(sums, {lane: ZERO}))
    both, half = Var(lane.name, row.extent * width), Var(lane.name, width)
    buffers, halved = _like(sums, both)
    low, high = (
        nodes.substitute(sums, {row: as_index(both) // width, lane: as_index(both) % width + n}) for n in (0, width)
    )
    fold = loops.loop(both, (Store(halved, tuple(combiner.apply(low, high))),), "vectorized")
    by_rows = [nodes.load(buffer, [as_index(row) * width + half]) for buffer in buffers]
    return (Allocate(buffers, fold + combine_rows(combiner, by_rows, row, half, finish)),)


def _like(sums: Sequence[Load], lane: Var) -> tuple[tuple[Buffer, ...], tuple[Load, ...]]:
    assert lane.extent is not None
    buffers = tuple(Buffer(total.source.name, total.dtype, [lane.extent], "local") for total in sums)
    return buffers, tuple(nodes.load(buffer, [as_index(lane)]) for buffer in buffers)
