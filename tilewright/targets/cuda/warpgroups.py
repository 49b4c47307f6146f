"""Tensorized loops as `wgmma`, which four warps of an sm_90a run together, reading shared memory themselves.

Each warp still has 16 rows of the sums, in the layout of `mma.sync`. So a schedule needs no other intrinsic: where four
neighbouring warps multiply by the same swizzled tile, this takes the place of their own products.

The instructions run in the background, from `wgmma.commit` to `wgmma.wait`.
"""

from __future__ import annotations

from tilewright.dtypes import HALVES
from tilewright.targets.cuda.launches import Grid
from tilewright.targets.cuda.products import Fragments, Product, load_left, unrolled
from tilewright.targets.cuda.swizzles import panel_of
from tilewright.te import nodes
from tilewright.te.index import ZERO, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, Native, Stmt
from tilewright.te.nodes import Load

WARPS = 4
MAX_COLUMNS = 256


def on_four_warps(p: Product, grid: Grid, fragments: Fragments) -> Block:
    """Nothing, if the instruction does not fit."""
    warp, lane = grid.indices["threadIdx.y"], as_index(grid.indices["threadIdx.x"])
    if (warp.hi + 1) % WARPS or p.rows != 16 or p.columns > MAX_COLUMNS or p.left.dtype not in HALVES:
        return ()
    step = Var("step", (int(p.k.hi) + 1) // p.depth)
    if (right := _tile(p.right, p.j, p.k, as_index(step) * p.depth, warp, 0)) is None:
        return ()
    sums, loads, buffers = p.piece_of_sums(fragments, ZERO, ZERO), Block(), list[Buffer]()
    if (left := _tile(p.left, p.i, p.k, as_index(step) * p.depth, warp, p.rows)) is None:
        buffers.append(Buffer("left", p.left.dtype, [as_index(x) for x in (int(step.hi) + 1, 1, 4, 2)], "local"))
        loads = unrolled([step], load_left(p, buffers[0], as_index(step), as_index(step), lane, fragments))
        left = nodes.load(buffers[0], [as_index(step), ZERO, ZERO, ZERO]), False
    columns, *transposed = (nodes.const(x, "int32") for x in (p.columns, left[1], right[1]))
    body = (
        *loads,
        Native("wgmma.fence", "", (sums,), (columns,)),
        *unrolled([step], (Native("wgmma", "", (sums, left[0], right[0]), (columns, *transposed)),)),
        Native("wgmma.commit", "", ()),
        Native("wgmma.wait", "", (sums,), (columns, nodes.const(0, "int32"))),
    )
    return (Allocate(tuple(buffers), body),) if buffers else body


def is_named(stmt: Stmt, name: str) -> bool:
    return isinstance(stmt, Native) and stmt.function == name


def _tile(read: Load, side: Var, k: Var, first_step: Index, warp: Var, apart: int) -> tuple[Load, bool] | None:
    """The first element that the four warps read, and whether the tile is transposed: its rows are then the steps.

    None unless the tile is swizzled, and each warp's part of it lies `apart` rows or columns behind the one before.
    """
    buffer, group, member = read.source, Var("group", (int(warp.hi) + 1) // WARPS), Var("member", WARPS)
    if not (isinstance(buffer, Buffer) and (panel := panel_of(buffer))):
        return None
    *outer, row, column = (index.substitute({warp: as_index(group) * WARPS + member}) for index in read.indices)
    transposed = k in row.free
    across, along = (column, row) if transposed else (row, column)
    across, along = across - side - as_index(member) * apart, along - k
    if any(index.opaque or index.free & {side, k, member} for index in (*outer, across, along)) or along % 16 != 0:
        return None
    if across % (panel if transposed else 8) != 0 or (transposed and (apart * WARPS or int(side.hi) + 1) % panel):
        return None
    corner = (along + first_step, across) if transposed else (across, along + first_step)
    first = [index.substitute({group: as_index(warp) // WARPS}) for index in (*outer, *corner)]
    return nodes.load(buffer, first), transposed
