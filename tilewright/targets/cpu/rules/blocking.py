"""The register tile and the cache blocks of a contraction. A block is so many tiles of rows by so many of columns."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.targets.context import estimate, is_dynamic, tile_counts, volume
from tilewright.targets.cpu.rules import dots
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.targets.cpu.rules.tiles import MAX_ROWS, register_tiles
from tilewright.te.expr import Axis
from tilewright.te.fields import WORDS
from tilewright.te.index import product
from tilewright.te.tensor import Tensor

DYNAMIC_ROWS = 24  # Of the heights that are about as fast, those that divide this suit the sizes that people choose.
MAX_CHAINED_ROWS = 48


@dataclass(frozen=True)
class Tile:
    height: int  # In elements.
    width: int
    depth: int  # The steps of k that one instruction takes: several in a dot product of small integers.

    def counts(self, m: int, n: int) -> tuple[int, int]:
        """The tiles down and across an m by n result."""
        return -(-m // self.height), -(-n // self.width)


def choose_tile(c: Context, gemm: GemmView, m: int, n: int, depth: int, dividing: int, multiple: int = 1) -> Tile:
    """For an m by n result. The number of the tile's vectors divides `dividing`, and is a multiple of `multiple`."""
    if is_dynamic(gemm.sharing_rows) and m > MAX_ROWS:
        m = DYNAMIC_ROWS  # A tile that fitted the typical number of rows exactly would be too low for most others.
    # Words of quantised weights stay in registers while their fields are taken out.
    registers = dots.free_registers(c, depth) - multiple * (gemm.b.tensor.dtype in WORDS[2:] and bool(gemm.b_scales))
    options, best = register_tiles(m, n, c.lanes, c.cpu, registers, dividing, multiple)
    if gemm.sharing_rows != gemm.rows:  # A tile must not run on into the rows that pick another B.
        options = [tile for tile in options if m % tile[0] == 0] or [(1, best[1])]
    height, vectors = c.choose("tile", options, best)
    return Tile(height, vectors * c.lanes, depth)


def choose_blocks(c: Context, gemm: GemmView, tile: Tile) -> tuple[int, int]:
    down, across = tile.counts(volume(gemm.rows), volume(gemm.columns))
    rows, columns = _default_blocks(c, gemm, tile, down, across)
    options = tile_counts(down)
    if is_dynamic(gemm.rows) and gemm.has_weights:
        # There may be more rows than is typical, and they should still be one block.
        options += [2 * down, 3 * down, 5 * down]
        if rows == down:
            rows = max(c.cpu.l2 // 2 // (tile.height * volume(c.reducing) * c.itemsize), down)
    return c.choose("row_block", options, rows), c.choose("column_block", tile_counts(across), columns)


def _default_blocks(c: Context, gemm: GemmView, tile: Tile, down: int, across: int) -> tuple[int, int]:
    batches, panel_bytes = volume(gemm.batch), bytes_of_panel(gemm, tile, c.reducing)
    row_bytes = sum(nbytes(a.tensor) for a in gemm.a_reads) / batches / down  # Of A, for one tile of rows.
    a_bytes, b_bytes = row_bytes * down, panel_bytes * across
    if streams_b(c, gemm, tile):
        return 1, -(-across * batches // max(2 * c.threads, batches))
    # A panel that is not constant is best packed just before its one use, unless A then overflows the cache.
    packed_ahead = gemm.has_weights or (a_bytes > c.cpu.l2 and gemm.choices == 1)
    if packed_ahead and a_bytes >= b_bytes:
        # A is the larger operand, so the threads divide its rows, and each block meets all panels.
        if b_bytes <= c.cpu.l1:
            return 1, across
        return max(1, min(down * batches // (8 * c.threads), int(c.cpu.l2 / 8 / row_bytes), 8)), across
    # Each panel is fetched once, and meets as many rows as stay in the L2 cache, or in the L3 if it is one of many.
    cache = c.cpu.l3 / 4 if gemm.choices > 1 else c.cpu.l2 / 2
    row_blocks = max(math.ceil(a_bytes / cache), math.ceil(2 * c.threads / (batches * across)))
    return -(-down // row_blocks), 1


def streams_b(c: Context, gemm: GemmView, tile: Tile) -> bool:
    """Whether B is large and is read once, where it lies. Then a few of its lines at a time are read along."""
    is_once = volume(gemm.rows) <= tile.height and not gemm.has_weights and not c.stage.attachment and tile.depth == 1
    is_wide = volume(gemm.columns) >= 4 * c.threads * tile.width and gemm.b.stride(gemm.columns[-1]) == 1
    return is_once and is_wide and len(c.reducing) == 1 and nbytes(gemm.b.tensor) > c.cpu.l2 * c.threads


def choose_chained_blocks(c: Context, gemm: GemmView, tile: Tile) -> tuple[int, int]:
    """A block takes all columns, since each further block of columns would compute its rows of A again."""
    down, across = tile.counts(volume(gemm.rows), volume(gemm.columns))
    most = max(down, MAX_CHAINED_ROWS // tile.height) if is_dynamic(gemm.rows) else down
    # Between their producer and their use, the L2 cache holds the block's rows twice.
    rows = min(c.cpu.l2 * 0.6 / (2 * volume(c.reducing) * c.itemsize), MAX_CHAINED_ROWS)
    default = max(1, min(round(rows / tile.height), most * volume(gemm.batch) // (2 * c.threads)))
    return c.choose("chained_block", tile_counts(most), default), across


# Sizes. One that is dynamic counts as its typical value.


def nbytes(tensor: Tensor) -> int:
    return estimate(product(tensor.dims)) * dtypes.itemsize(tensor.dtype)


def bytes_of_panel(gemm: GemmView, tile: Tile, k: list[Axis]) -> int:
    return gemm.choices * volume(k) * tile.width * dtypes.itemsize(gemm.b.tensor.dtype)
