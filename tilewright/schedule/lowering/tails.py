"""Taking guards out of inner loops.

A tile's guard, such as `io * 6 + ii < 49`, is decided for the whole tile as soon as `io` is known. `peel_tails`
tests it there, and gives whole tiles and the last one a copy of the loops each, with no guard left in either.
`bound_loops` then turns the guards on ordinary loops into the loops' bounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.te import loops, nodes
from tilewright.te.index import Bound, Index, Var, ceil_div, is_nonnegative, maximum, minimum
from tilewright.te.loops import Block, For, If, Stmt, Store
from tilewright.te.nodes import Holds, Node

MAX_PEELS = 3  # Each doubles the code inside it. Further guards are tested where they stand.
MAX_COUNTED_ROWS = 14
MAX_MASKED_LANES = 64  # A longer vector loop is cut short by a bound, not by a mask.


def peel_tails(block: Block, bound: frozenset[Var] = frozenset(), budget: int = MAX_PEELS) -> Block:
    def visit(stmt: Stmt) -> Block:
        if not isinstance(stmt, For):
            return loops.map_blocks(stmt, lambda inner: peel_tails(inner, bound, budget))
        return loops.map_blocks(stmt, lambda body: _peel(body, stmt, bound | {stmt.var}, budget))

    return loops.join(map(visit, block))


def _peel(body: Block, loop: For, bound: frozenset[Var], budget: int) -> Block:
    """The body of `loop`, in a version for each way in which a tile can meet the first guard that `loop` decides."""
    found = (
        [] if _is_tile(loop) or not budget else [g for g in _guards(body, bound, frozenset()) if loop.var in g[0].free]
    )
    if not found:
        return peel_tails(body, bound, budget)
    position = found[0][0]
    rests = [rest for outer, rest in found if outer == position]
    # With `position >= whole` every guard holds throughout, and with `position < some` none holds anywhere.
    whole, some = max(-int(rest.lo) for rest in rests), min(-int(rest.hi) for rest in rests)

    def version(lo: Bound, hi: Bound) -> Block:
        step = position.step
        lo, hi = max(lo, position.lo), min(hi, position.hi)
        lo, hi = lo if math.isinf(lo) else lo + -lo % step, hi if math.isinf(hi) else hi - hi % step
        return _peel(_assume(body, position, lo, hi), loop, bound, budget - 1) if lo <= hi else ()

    # With a symbolic size the last tile may have any number of rows, and each number gets code without tests.
    tile = [stmt for stmt in loops.statements(body) if isinstance(stmt, For)]
    kinds = {each.kind for each in tile if any(each.var in rest.free for rest in rests)}
    counted = kinds == {"unrolled"} and whole - some <= MAX_COUNTED_ROWS and any(v.is_size for v in position.free)
    edge = () if is_nonnegative(position - some) else version(-math.inf, some - 1)
    for lo in range(some, whole) if counted else [some]:
        edge = loops.branch(nodes.holds(position - lo), version(lo, lo if counted else whole - 1), edge)
    return loops.branch(nodes.holds(position - whole), version(whole, math.inf), edge)


def _is_tile(loop: For) -> bool:
    return loop.kind in ("unrolled", "vectorized") and loop.stop.value is not None


def _guards(block: Block, bound: frozenset[Var], tile: frozenset[Var]) -> Iterator[tuple[Index, Index]]:
    """The guards that span a tile, each as its part in `bound` variables and the rest, which is in tile loops."""
    for stmt in block:
        for condition in nodes.conjuncts(stmt.condition) if isinstance(stmt, If) and stmt.peel else ():
            if isinstance(condition, Holds) and isinstance(stmt, If):
                inner, outer = condition.index.partition(tile)
                known = all(var.is_size or var in bound for var in outer.free)
                if known and inner.free <= tile and (inner.terms or stmt.otherwise):
                    yield outer - outer.const, inner + outer.const
        inside = tile | {stmt.var} if isinstance(stmt, For) and _is_tile(stmt) else tile
        for inner_block in loops.blocks(stmt):
            yield from _guards(inner_block, bound, inside)


def _assume(block: Block, position: Index, lo: Bound, hi: Bound) -> Block:
    """`block`, given that `lo <= position <= hi`. A guard that this leaves open is not peeled again."""

    def decide(condition: Node) -> Node:
        if not isinstance(condition, Holds) or not position.terms.items() <= condition.index.terms.items():
            return condition
        rest = condition.index - position
        if lo == hi:
            return nodes.holds(rest + int(lo))
        return nodes.TRUE if rest.lo + lo >= 0 else nodes.FALSE if rest.hi + hi < 0 else condition

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, If) and stmt.peel:
            parts = nodes.conjuncts(stmt.condition)
            decided = [decide(part) for part in parts]
            left_open = any(
                isinstance(part, Holds) and part.index.partition(position.free)[0] == position for part in decided
            )
            stmt = replace(stmt, condition=nodes.all_of(decided), peel=not left_open)
        elif isinstance(stmt, Store) and any(decide(node) is not node for node in nodes.walk(stmt.values)):
            # The reads of a padded tile test the same guards, and in a whole tile they need no mask.
            stmt = Store(stmt.targets, tuple(nodes.rewrite(stmt.values, decide)))
        return loops.map_blocks(stmt, lambda inner: _assume(inner, position, lo, hi))

    return loops.join(map(visit, block))


def bound_loops(block: Block) -> Block:
    def visit(stmt: Stmt) -> Block:
        return loops.join(_bounded(s) if isinstance(s, For) else (s,) for s in loops.map_blocks(stmt, bound_loops))

    return loops.join(map(visit, block))


def _bounded(loop: For) -> Block:
    match loop.body:
        case (If(Holds(index), then, ()) as guard,) if not index.opaque:
            stride = index.stride(loop.var)
            if stride is not None and stride.value:
                rest = index - stride * loop.var
                short = loop.kind == "unrolled" or (loop.kind == "vectorized" and loop.stop.hi <= MAX_MASKED_LANES)
                if rest.value is not None or not short:
                    if stride.const < 0:
                        loop = replace(loop, stop=minimum(loop.stop, rest // -stride.const + 1), body=then)
                    else:
                        loop = replace(loop, start=maximum(loop.start, ceil_div(-rest, stride.const)), body=then)
                    return _bounded(loop) if (loop.stop - loop.start).hi > 0 else ()
            # A mask stays, but a guard inside it may still be a bound.
            match _bounded(replace(loop, body=then)):
                case (For() as inner,):
                    return (replace(inner, body=(replace(guard, then=inner.body),)),)
            return ()
    return (loop,)
