"""Giving the first and last tiles of a row code of their own, where only those can touch an image's padding.

The loop over the tiles is cut in three. In each piece the loop's variable has a narrower range, so the index algebra
decides the tests for the border, and none is left at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var, as_index
from tilewright.te.loops import Block, For, Stmt, Store

MAX_BORDER_TILES = 3  # At both ends together. Each is a copy of the loop's body.


def peel_borders(block: Block) -> Block:
    return loops.join(map(_visit, block))


def _visit(stmt: Stmt) -> Block:
    if isinstance(stmt, For) and stmt.kind == "serial" and stmt.start == 0 and (count := stmt.stop.value):
        first, stop = 0, count
        for index in _tests(stmt.body, frozenset()):
            stride = index.stride(stmt.var)
            if stride is not None and stride.value and (rest := index - stride * stmt.var).value is not None:
                if stride.const > 0:
                    first = max(first, -(rest.const // stride.const))
                else:
                    stop = min(stop, rest.const // -stride.const + 1)
        first = min(first, count)
        stop = max(first, stop)
        if 0 < first + count - stop <= MAX_BORDER_TILES:
            return loops.join(_piece(stmt, a, b) for a, b in pairwise([*range(first + 1), *range(stop, count + 1)]))
    return loops.map_blocks(stmt, peel_borders)


def _tests(block: Block, unrolled: frozenset[Var]) -> Iterator[Index]:
    """For each test that selects a value and moves with unrolled loops: its least value while those run."""
    for stmt in block:
        if isinstance(stmt, Store) and unrolled:
            for test in loops.selecting_tests(stmt):
                inner, outer = test.index.partition(unrolled)
                if inner.terms and inner.free <= unrolled:
                    yield outer + int(inner.lo)
        inside = unrolled | {stmt.var} if isinstance(stmt, For) and stmt.kind == "unrolled" else unrolled
        for inner_block in loops.blocks(stmt):
            yield from _tests(inner_block, inside)


def _piece(loop: For, start: int, stop: int) -> Block:
    var = Var(loop.var.name, stop - start)
    moved = {loop.var: as_index(var) + start}
    return loops.loop(var, loops.map_all_nodes(loop.body, lambda roots: nodes.substitute(roots, moved)))
