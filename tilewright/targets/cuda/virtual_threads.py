"""Virtual threads: one real thread does the work of several, interleaved, so that they share their loads.

The loop moves inwards, past everything that threads do together, and a private buffer gains a copy for each
if they fill it differently.
"""

from __future__ import annotations

from tilewright.errors import ScheduleError
from tilewright.targets.cuda.barriers import accesses
from tilewright.te import loops, nodes
from tilewright.te.index import Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Stmt
from tilewright.te.nodes import Load, Node

MAX_VIRTUAL_THREADS = 64


def interleave(block: Block, around: int = 1) -> Block:
    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind == "vthread":
            if (count := around * stmt.stop.const) > MAX_VIRTUAL_THREADS:
                raise ScheduleError(
                    f"with {stmt.var.name} there are {count} virtual threads; the limit is {MAX_VIRTUAL_THREADS}"
                )
            return _push(stmt.var, interleave(stmt.body, count))
        return loops.map_blocks(stmt, lambda inner: interleave(inner, around))

    return loops.join(map(visit, block))


def _uses(var: Var, block: Block) -> bool:
    return any(var in node.free for stmt in loops.statements(block) for node in loops.expressions(stmt))


def _push(var: Var, block: Block) -> Block:
    def visit(stmt: Stmt) -> Block:
        if not _uses(var, (stmt,)):
            return (stmt,)
        own = any(var in node.free for node in loops.expressions(stmt))
        if isinstance(stmt, Allocate) and not any(_crosses(buffer, var, stmt.body) for buffer in stmt.buffers):
            for buffer in stmt.buffers:  # Producers first, since what is made from a copy needs copies too.
                stmt = _with_copies(stmt, buffer, var)
        elif own or isinstance(stmt, Allocate) or (isinstance(stmt, For) and stmt.kind in ("vectorized", "tensorized")):
            return loops.loop(var, (stmt,), "unrolled")
        return loops.map_blocks(stmt, lambda inner: _push(var, inner))

    return loops.join(map(visit, block))


def _crosses(buffer: Buffer, var: Var, block: Block) -> bool:
    """Whether it is shared memory through which each virtual thread passes values of its own."""
    return buffer.scope == "shared" and _differs(buffer, var, block)


def _differs(buffer: Buffer, var: Var, block: Block) -> bool:
    return _uses(var, tuple(stmt for stmt in block if buffer in accesses(stmt).written))


def _with_copies(allocation: Allocate, buffer: Buffer, var: Var) -> Allocate:
    if not _differs(buffer, var, allocation.body):
        return allocation
    assert var.extent is not None
    copies = Buffer(buffer.name, buffer.dtype, (var.extent, *buffer.dims), buffer.scope, (buffer.size, *buffer.strides))

    def own(node: Node) -> Node:
        if isinstance(node, Load) and node.source is buffer:
            return nodes.load(copies, (as_index(var), *node.indices))
        return node

    body = loops.map_all_nodes(allocation.body, lambda roots: nodes.rewrite(roots, own))
    return Allocate(tuple(copies if each is buffer else each for each in allocation.buffers), body)
