"""Software pipelining: while a block works on one tile in shared memory, the next are on their way into other places.

    fetch the first few tiles
    for each step:
        wait for this step's tile; barrier
        fetch one more, if there is one
        work on this one

The one barrier both publishes this tile and frees the place of the one before. Where the work is `wgmma`, it is started
before the fetch, and if a place can be spared, it goes on through the next barrier, so the tensor cores never run dry.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.targets.cuda.barriers import BARRIER, accesses
from tilewright.targets.cuda.launches import Grid
from tilewright.targets.cuda.warpgroups import is_named
from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Native, Stmt
from tilewright.te.nodes import Load, Node, Storage

COMMIT = Native("copies.commit", "", ())


def pipeline(grid: Grid) -> Grid:
    pipelined: set[Storage] = set()

    def visit(stmt: Stmt) -> Block:
        inner = loops.map_blocks(stmt, lambda body: loops.join(map(visit, body)))
        match inner:
            case (For(kind="serial", body=(Allocate() as allocation,)) as loop,):
                return _pipeline(loop, allocation, pipelined) or inner
        return inner

    body = loops.join(map(visit, grid.body))
    return replace(grid, body=body, pipelined=frozenset(pipelined | _fetched_ahead(body)))


def _pipeline(loop: For, allocation: Allocate, pipelined: set[Storage]) -> Block:
    """Nothing, unless the tiles are made from memory that the loop does not write."""
    tiles = [buffer for buffer in allocation.buffers if buffer.scope == "shared" and buffer.copies > 1]
    touched = {stmt: accesses(stmt) for stmt in allocation.body}
    fetches = tuple(stmt for stmt, (_, written) in touched.items() if written.intersection(tiles))
    if not fetches or any(touched[stmt][0].intersection(allocation.buffers) for stmt in fetches):
        return ()
    if any(isinstance(each, Native) for each in loops.statements(fetches)):
        return ()
    copies = max(tile.copies for tile in tiles)
    places = {each: _with_places(each, copies) for each in tiles}
    pipelined.update(places.values())

    def for_step(block: Block, step: Index) -> Block:
        def place(node: Node) -> Node:
            if isinstance(node, Load) and isinstance(node.source, Buffer) and node.source in places:
                return nodes.load(places[node.source], (as_index(loop.var) % copies, *node.indices))
            return node

        return loops.map_all_nodes(block, lambda roots: nodes.substitute(nodes.rewrite(roots, place), {loop.var: step}))

    def fetch(step: Index) -> Block:
        """A group of copies, which is empty past the end, so that the groups can be counted."""
        return (*loops.branch(nodes.holds(loop.stop - 1 - step), for_step(fetches, step)), COMMIT)

    now, others = as_index(loop.var), tuple(buffer for buffer in allocation.buffers if buffer not in places)
    work, after = for_step(tuple(stmt for stmt in allocation.body if stmt not in fetches), now), Block()
    if copies > 2 and work and is_named(work[0], "wgmma.fence") and isinstance(last := work[-1], Native):
        work, after = (*work[:-1], replace(last, values=(last.values[0], nodes.const(1, "int32")))), (last,)
    ahead = copies - 1 - len(after)
    work = _behind_first_commit(work, fetch(now + ahead)) or fetch(now + ahead) + work
    wait = Native("copies.wait", "", (), (nodes.const(ahead - 1, "int32"),))
    body = (wait, BARRIER, *((Allocate(others, work),) if others else work))
    early = Var("early", ahead)
    return (
        Allocate(
            tuple(places.values()), (*loops.loop(early, fetch(loop.start + early)), replace(loop, body=body), *after)
        ),
    )


def _with_places(tile: Buffer, copies: int) -> Buffer:
    """Each is aligned as the first."""
    strides = (tile.size + 15) // 16 * 16, *tile.strides
    return Buffer(tile.name, tile.dtype, (as_index(copies), *tile.dims), "shared", strides, swizzled=tile.swizzled)


def _behind_first_commit(block: Block, more: Block) -> Block:
    """Nothing, unless the block is sure to start a `wgmma`."""
    for position, stmt in enumerate(block):
        if is_named(stmt, "wgmma.commit"):
            return (*block[: position + 1], *more, *block[position + 1 :])
        if isinstance(stmt, Allocate) and (inner := _behind_first_commit(stmt.body, more)):
            return (*block[:position], replace(stmt, body=inner), *block[position + 1 :])
    return ()


def _fetched_ahead(block: Block) -> set[Storage]:
    """Tiles that are fetched once, and read only in a pipelined loop. They join its first group of copies."""
    match block:
        case (Allocate(buffers, (fetch, *rest)),) if len(written := accesses(fetch).written) == 1:
            [tile], later = written, list(loops.statements(tuple(rest)))
        case _:
            return set()
    pipelines = tuple(x for x in later if isinstance(x, For) and is_named(x.body[0], "copies.wait"))
    readers = {x for x in later if any(tile in node.reads for node in loops.expressions(x))}
    is_plain = tile not in accesses(fetch).read and not any(tile in accesses(x).written for x in rest)
    is_shared = any(tile is buffer and buffer.scope == "shared" for buffer in buffers)
    is_inside = readers and readers <= set(loops.statements(loops.join(x.body for x in pipelines)))
    return {tile} if is_plain and is_shared and is_inside else set()
