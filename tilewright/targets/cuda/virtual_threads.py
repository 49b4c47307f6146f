"""Virtual threads: one real thread does the work of several, interleaved, so that they share their loads.

The loop moves inwards, past everything that threads do together, and each private buffer gains a copy for each.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ScheduleError
from tilewright.te import loops, nodes
from tilewright.te.index import Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Stmt, Store
from tilewright.te.nodes import Load, Node

MAX_VIRTUAL_THREADS = 64


def interleave(block: Block) -> Block:
    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind == "vthread":
            if stmt.stop.const > MAX_VIRTUAL_THREADS:
                raise ScheduleError(
                    f"{stmt.var.name} has {stmt.stop} virtual threads; the limit is {MAX_VIRTUAL_THREADS}"
                )
            return _push(stmt.var, interleave(stmt.body))
        return loops.map_blocks(stmt, interleave)

    return loops.join(map(visit, block))


def _uses(var: Var, block: Block) -> bool:
    return any(var in node.free for stmt in loops.statements(block) for node in loops.expressions(stmt))


def _push(var: Var, block: Block) -> Block:
    def visit(stmt: Stmt) -> Block:
        if not _uses(var, (stmt,)):
            return (stmt,)
        own = any(var in node.free for node in loops.expressions(stmt))
        if isinstance(stmt, Allocate) and not any(_crosses(buffer, var, stmt.body) for buffer in stmt.buffers):
            stmt = _with_copies(stmt, var)
        elif own or isinstance(stmt, Allocate) or (isinstance(stmt, For) and stmt.kind in ("vectorized", "tensorized")):
            return loops.loop(var, (stmt,), "unrolled")
        return loops.map_blocks(stmt, lambda inner: _push(var, inner))

    return loops.join(map(visit, block))


def _crosses(buffer: Buffer, var: Var, block: Block) -> bool:
    """Whether it is shared memory through which each virtual thread passes values of its own."""
    stores = [stmt for stmt in loops.statements(block) if isinstance(stmt, Store) and stmt.targets[0].source is buffer]
    return buffer.scope == "shared" and _uses(var, tuple(stores))


def _with_copies(allocation: Allocate, var: Var) -> Allocate:
    assert var.extent is not None
    copies = {
        buffer: Buffer(
            buffer.name, buffer.dtype, (var.extent, *buffer.dims), buffer.scope, (buffer.size, *buffer.strides)
        )
        for buffer in allocation.buffers
        if buffer.scope != "shared"
    }

    def own(node: Node) -> Node:
        if isinstance(node, Load) and isinstance(node.source, Buffer) and node.source in copies:
            return nodes.load(copies[node.source], (as_index(var), *node.indices))
        return node

    body = loops.map_all_nodes(allocation.body, lambda roots: nodes.rewrite(roots, own))
    return replace(allocation, buffers=tuple(copies.get(buffer, buffer) for buffer in allocation.buffers), body=body)
