"""Double buffering: while a block works on one tile in shared memory, the next is on its way into a second place.

    fetch tile 0
    for each step:
        wait for the fetches; barrier
        fetch the next tile, if there is one
        work on this one

The one barrier both publishes this tile and frees the place of the one before.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.targets.cuda.barriers import BARRIER, accesses
from tilewright.targets.cuda.launches import Grid
from tilewright.te import loops, nodes
from tilewright.te.index import Index, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Native, Stmt
from tilewright.te.nodes import Load, Node, Storage

WAIT = Native("wait", "", ())


def double_buffer(grid: Grid) -> Grid:
    pipelined: set[Storage] = set()

    def visit(stmt: Stmt) -> Block:
        inner = loops.map_blocks(stmt, lambda body: loops.join(map(visit, body)))
        match inner:
            case (For(kind="serial", body=(Allocate() as allocation,)) as loop,):
                return _pipeline(loop, allocation, pipelined) or inner
        return inner

    body = loops.join(map(visit, grid.body))
    return replace(grid, body=body, pipelined=frozenset(pipelined))


def _pipeline(loop: For, allocation: Allocate, pipelined: set[Storage]) -> Block:
    """Nothing, unless the tiles are made from memory that the loop does not write."""
    tiles = [buffer for buffer in allocation.buffers if buffer.scope == "shared" and buffer.copies > 1]
    touched = {stmt: accesses(stmt) for stmt in allocation.body}
    fetches = tuple(stmt for stmt, (_, written) in touched.items() if written.intersection(tiles))
    if not fetches or any(touched[stmt][0].intersection(allocation.buffers) for stmt in fetches):
        return ()
    if any(isinstance(each, Native) for each in loops.statements(fetches)):
        return ()
    doubled = {
        each: Buffer(each.name, each.dtype, (as_index(2), *each.dims), "shared", (_padded(each), *each.strides))
        for each in tiles
    }
    pipelined.update(doubled.values())

    def for_step(block: Block, step: Index) -> Block:
        def place(node: Node) -> Node:
            if isinstance(node, Load) and isinstance(node.source, Buffer) and node.source in doubled:
                return nodes.load(doubled[node.source], (as_index(loop.var) % 2, *node.indices))
            return node

        return loops.map_all_nodes(block, lambda roots: nodes.substitute(nodes.rewrite(roots, place), {loop.var: step}))

    now, others = as_index(loop.var), tuple(buffer for buffer in allocation.buffers if buffer not in doubled)
    work = for_step(tuple(stmt for stmt in allocation.body if stmt not in fetches), now)
    ahead = loops.branch(nodes.holds(loop.stop - 2 - now), for_step(fetches, now + 1))
    body = (WAIT, BARRIER, *ahead, *((Allocate(others, work),) if others else work))
    return (Allocate(tuple(doubled.values()), (*for_step(fetches, loop.start), replace(loop, body=body))),)


def _padded(buffer: Buffer) -> Index:
    """So that the second place is aligned as the first."""
    return (buffer.size + 15) // 16 * 16
