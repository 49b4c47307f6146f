"""Checking a run of indices once, before the loop that goes along it, as over a row of a sparse matrix.

Where both ends of the run are in bounds, the loop runs without those checks. Otherwise it runs as written, and so
fails at the very index that it would have failed at.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.te import loops, nodes
from tilewright.te.index import Index, Opaque, span
from tilewright.te.loops import Block, For, Stmt, Store
from tilewright.te.nodes import Call, Holds, Node


def hoist_checks(block: Block) -> Block:
    return loops.join(map(_visit, block))


def _visit(stmt: Stmt) -> Block:
    if not (isinstance(stmt, For) and stmt.kind == "serial" and (stmt.stop - stmt.start).opaque):
        return loops.map_blocks(stmt, hoist_checks)
    inside = list(loops.statements(stmt.body))
    if any(isinstance(each, For) and each.kind == "serial" for each in inside):
        return loops.map_blocks(stmt, hoist_checks)
    worst = dict(_worst_cases(stmt, inside))
    if not worst:
        return (stmt,)

    def passed(node: Node) -> Node:
        if not (isinstance(node, Call) and node.op == "require"):
            return node
        left = [test for test in nodes.conjuncts(node.args[0]) if test not in worst]
        return nodes.call("require", nodes.all_of(left), *node.args[1:])

    unchecked = loops.map_all_nodes((stmt,), lambda roots: nodes.rewrite(roots, passed))
    ends = [index.substitute({stmt.var: end}) for index in worst.values() for end in (stmt.start, stmt.stop - 1)]
    return loops.branch(nodes.all_of(map(nodes.holds, dict.fromkeys(ends))), unchecked, (stmt,))


def _worst_cases(loop: For, inside: list[Stmt]) -> Iterator[tuple[Node, Index]]:
    """The tests that are linear in the loop's variable, each with its least value as the loops inside run."""
    inner = frozenset(each.var for each in inside if isinstance(each, For))
    written = {target.source for each in inside if isinstance(each, Store) for target in each.targets}
    # What the loop's own bounds read is safe to read before it.
    known = {atom for end in (loop.start, loop.stop) for atom in end.atoms() if isinstance(atom, Opaque)}
    for check in nodes.walk(node for each in inside for node in loops.expressions(each)):
        for test in nodes.conjuncts(check.args[0]) if isinstance(check, Call) and check.op == "require" else ():
            if not isinstance(test, Holds) or not written.isdisjoint(test.reads):
                continue
            index, stride = test.index, test.index.stride(loop.var)
            # Between ends that are in bounds, a longer stride could wrap around if the bounds are 64 bits wide.
            is_exact = stride in (1, -1) or (stride and (stride.value or 0) and all(x.hi < 1 << 32 for x in known))
            moving, steady = index.partition(inner)
            is_safe = known >= {atom for atom in index.atoms() if isinstance(atom, Opaque)}
            if is_exact and is_safe and loop.var not in moving.free and (found := span(moving, inner)):
                yield test, steady + found[0]
