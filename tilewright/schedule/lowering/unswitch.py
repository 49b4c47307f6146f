"""Testing a condition once for a tile instead of once for each element, as at the padding of an image."""

from __future__ import annotations

from dataclasses import replace

from tilewright.te import loops, nodes
from tilewright.te.loops import Block, For, If, Stmt, Store
from tilewright.te.nodes import Call, Node


def unswitch(block: Block) -> Block:
    return loops.join(map(_visit, block))


def _visit(stmt: Stmt) -> Block:
    inside = list(loops.statements((stmt,)))
    tile = [each for each in inside if isinstance(each, For)]
    if isinstance(stmt, For) and all(loop.kind in ("unrolled", "vectorized") for loop in tile):
        stores, variables = [each for each in inside if isinstance(each, Store)], {loop.var for loop in tile}
        tests = {test: None for store in stores for test in loops.selecting_tests(store)}
        written = {target.source for store in stores for target in store.targets}
        steady: list[Node] = [t for t in tests if variables.isdisjoint(t.free) and written.isdisjoint(t.reads)]
        if steady and len(stores) == 1:
            return loops.branch(nodes.all_of(steady), _all_hold(stmt, steady), _some_fail(stmt, steady))
        return (stmt,)
    return loops.join(map(_lift, loops.map_blocks(stmt, unswitch)))


def _all_hold(stmt: Stmt, tests: list[Node]) -> Block:
    return loops.map_all_nodes((stmt,), lambda roots: nodes.rewrite(roots, lambda n: nodes.TRUE if n in tests else n))


def _some_fail(stmt: Stmt, tests: list[Node]) -> Block:
    """A select that needs them all is decided. Any other must still test for itself."""

    def decide(node: Node) -> Node:
        needs_all = isinstance(node, Call) and node.op == "select" and set(tests) <= set(nodes.conjuncts(node.args[0]))
        return node.children[2] if needs_all else node

    return loops.map_all_nodes((stmt,), lambda roots: nodes.rewrite(roots, decide))


def _lift(stmt: Stmt) -> Block:
    """A loop around nothing but a branch that does not depend on it becomes a loop on each side."""
    match stmt:
        case For(var, _, (If(condition, then, otherwise),), "serial") if otherwise and not condition.reads:
            if var not in condition.free:
                return loops.branch(condition, (replace(stmt, body=then),), (replace(stmt, body=otherwise),))
    return (stmt,)
