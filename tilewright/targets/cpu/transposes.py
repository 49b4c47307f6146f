"""Transposing a tile in registers.

In an unrolled loop around a vector loop, a tensor may be contiguous along the unrolled one. Its lanes would be read or
written one by one. Instead it moves in vectors along its own rows, through a small buffer that shuffles turn around.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from tilewright import dtypes
from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Stmt, Store
from tilewright.te.nodes import Call, Const, Load, Node

MIN_ELEMENTS = 24


def transpose_tiles(block: Block, vector_bytes: int) -> Block:
    def visit(stmt: Stmt) -> Block:
        match stmt:
            case For(kind="unrolled", body=(For(kind="vectorized", body=(Store((target,), (value,)),)) as inner,)):
                return _Tile(stmt, inner, vector_bytes // 4).write(target, value) or (stmt,)
        return loops.map_blocks(stmt, lambda body: transpose_tiles(body, vector_bytes))

    return loops.join(map(visit, block))


class _Tile:
    def __init__(self, rows: For, columns: For, lanes: int) -> None:
        self.rows, self.columns, self.lanes = rows, columns, lanes
        self.height, self.width = ((x.stop.value or 0) * (x.start == 0) for x in (rows, columns))

    def is_turned(self, access: Load) -> bool:
        offset = loops.offset(access)
        along = offset.stride(self.rows.var) == 1 and offset.stride(self.columns.var) not in (0, 1)
        return along and dtypes.itemsize(access.dtype) == 4 and not (offset.opaque or _is_local(access))

    def write(self, target: Load, value: Node) -> Block:
        if (
            not 2 <= self.height <= self.lanes
            or self.height * self.width < MIN_ELEMENTS
            or target.source in value.reads
        ):
            return ()
        turned = [node for node, read in _always_read(value).items() if self.is_turned(read)]
        if not (turned or self.is_turned(target)):
            return ()
        starts = range(0, self.width, self.lanes)
        return loops.join(self.part(target, value, turned, n, min(self.lanes, self.width - n)) for n in starts)

    def part(self, target: Load, value: Node, turned: Sequence[Node], first: int, count: int) -> Block:
        """For `count` columns, which fill one vector at most. The buffers' sides are rounded up to powers of two."""
        turns_target = self.is_turned(target)
        high, wide = (1 << (size - 1).bit_length() for size in (self.height, count))
        row, column = self.rows.var, Var(self.columns.var.name, count)
        by_rows, by_columns = as_index(row) * wide + column, as_index(column) * high + row
        moved, value, *reads = nodes.substitute([target, value, *turned], {self.columns.var: as_index(column) + first})
        assert isinstance(moved, Load)
        buffers: list[Buffer] = []

        def along_rows(store: Store) -> Block:
            return (For(row, self.rows.stop, loops.loop(column, (store,), "vectorized"), "unrolled"),)

        def along_columns(store: Store) -> Block:
            return loops.loop(column, (For(row, self.rows.stop, (store,), "vectorized"),), "unrolled")

        def turning(element: Node, fill: Callable[[Store], Block], at: Index, lines: int) -> tuple[Block, Buffer]:
            """Interleaving an array's halves rotates the bits of each position by one, so log2(lines) times turn it."""
            steps = [Buffer("tile", element.dtype, [as_index(high * wide)], "local") for _ in range(lines.bit_length())]
            buffers.extend(steps)
            block, each = fill(loops.store(nodes.load(steps[0], [at]), element)), as_index(n := Var("n", high * wide))
            for old, new in pairwise(steps):
                source = nodes.load(old, [each % 2 * (high * wide // 2) + each // 2])
                block += loops.loop(n, (loops.store(nodes.load(new, [each]), source),), "vectorized")
            return block, steps[-1]

        block: Block = ()
        for read in reads:
            filling, buffer = turning(read, along_columns, by_columns, wide)
            block, value = block + filling, _replaced(value, read, nodes.load(buffer, [by_rows]))
        if not turns_target:
            return (Allocate(tuple(buffers), block + along_rows(loops.store(moved, value))),)
        filling, buffer = turning(value, along_rows, by_rows, high)
        block += filling + along_columns(loops.store(moved, nodes.load(buffer, [by_columns])))
        return (Allocate(tuple(buffers), block),)


def _replaced(value: Node, old: Node, new: Node) -> Node:
    return nodes.rewrite([value], lambda node: new if node is old else node)[0]


def _is_local(access: Load) -> bool:
    return getattr(access.source, "scope", "") == "local"


def _always_read(root: Node) -> dict[Node, Load]:
    """The reads that no condition guards, and those that are only padded, each with the node that gives its value."""
    found: dict[Node, Load] = {}
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Load():
                found[node] = node
            case Call("select", (condition, Load() as read, Const())) if not condition.reads:
                found[node] = read
            case Call("select" | "and" | "or" | "require", (condition, *_)):
                pending.append(condition)
            case _:
                pending += node.children
    return found
