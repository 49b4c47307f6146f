"""Swizzled tiles: any 8 neighbouring rows of one lie in different banks of shared memory, with no padding.

A tile is cut into *panels*, whose rows have 32, 64 or 128 bytes, and which lie one after another. In a panel, each
piece of 16 bytes trades places with another of its row: bits 4 to 6 of its address are flipped by bits 7 to 9, or in a
narrower panel fewer of them. These are the layouts that `wgmma` reads.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.launches import Grid, allocated
from tilewright.targets.llvm_ir.assembler import Assembler, Value
from tilewright.te import loops, nodes
from tilewright.te.index import as_index
from tilewright.te.loops import Allocate, Block, Buffer, Stmt
from tilewright.te.nodes import Load, Node, Storage

MAX_PANEL_BYTES = 128
ROWS = 8  # After so many the pattern repeats.
ALIGNMENT = ROWS * MAX_PANEL_BYTES


def panel_of(buffer: Storage) -> int:
    """The elements in a row of its panels, or 0 if it is not swizzled."""
    if not (isinstance(buffer, Buffer) and buffer.swizzled):
        return 0
    itemsize = dtypes.itemsize(buffer.dtype)
    rows, columns = (dim.value or 1 for dim in (as_index(1), as_index(1), *buffer.dims)[-2:])
    is_dense = list(buffer.strides) == loops.row_major(buffer.dims)
    if buffer.scope != "shared" or not is_dense or rows % ROWS or columns * itemsize % (2 * VECTOR_BYTES):
        raise ScheduleError(
            f"{buffer.name} cannot be swizzled: it is {buffer.scope}, with rows of {columns * itemsize} bytes, and "
            f'{rows} of them.\n  That takes a "shared" tile without padding, of a multiple of {ROWS} rows by 32 bytes.'
        )
    return math.gcd(columns * itemsize, MAX_PANEL_BYTES) // itemsize


def cut_into_panels(grid: Grid) -> Grid:
    """Code generation does the rest, with `swizzled`."""
    panels: dict[Storage, Buffer] = {}
    for buffer in filter(panel_of, allocated(grid.body)):
        *outer, rows, columns = buffer.dims
        dims = *outer, columns // panel_of(buffer), rows, as_index(panel_of(buffer))
        panels[buffer] = Buffer(buffer.name, buffer.dtype, dims, "shared", swizzled=True)

    def place(node: Node) -> Node:
        if not (isinstance(node, Load) and node.source in panels):
            return node
        (*outer, row, column), width = node.indices, panels[node.source].dims[-1]
        return nodes.load(panels[node.source], (*outer, column // width, row, column % width))

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate):
            stmt = replace(stmt, buffers=tuple(panels.get(each, each) for each in stmt.buffers))
        stmt = loops.map_nodes(stmt, lambda roots: nodes.rewrite(roots, place))
        return loops.map_blocks(stmt, lambda inner: loops.join(map(visit, inner)))

    pipelined = frozenset(panels.get(each, each) for each in grid.pipelined)
    return replace(grid, body=loops.join(map(visit, grid.body)), pipelined=pipelined) if panels else grid


def swizzled(asm: Assembler, buffer: Storage, offset: Value) -> Value:
    """Where the element lies that would be at this offset."""
    piece = VECTOR_BYTES // dtypes.itemsize(buffer.dtype)
    flips = asm.binary("and", asm.binary("lshr", offset, 3), panel_of(buffer) - piece)
    return asm.binary("xor", offset, flips)
