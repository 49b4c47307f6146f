"""Testing a condition once per row of vectors instead of once per element, as in the copy that pads an image."""

from __future__ import annotations

from dataclasses import replace

from tilewright.te import loops, nodes
from tilewright.te.loops import Block, For, Stmt, Store
from tilewright.te.nodes import Call


def unswitch(block: Block) -> Block:
    return loops.join(map(_visit, block))


def _visit(stmt: Stmt) -> Block:
    match stmt:
        case For(var, _, (Store((target,), (Call("select", (condition, a, b)) as value,)),), "vectorized"):
            parts = nodes.conjuncts(condition)
            steady = [part for part in parts if var not in part.free and not part.reads]
            if steady and value.reads:
                rest = nodes.all_of(part for part in parts if part not in steady)
                then, otherwise = (
                    replace(stmt, body=(loops.store(target, side),)) for side in (nodes.call("select", rest, a, b), b)
                )
                return loops.branch(nodes.all_of(steady), (then,), (otherwise,))
    return loops.map_blocks(stmt, unswitch)
