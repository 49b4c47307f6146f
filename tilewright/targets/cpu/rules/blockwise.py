"""Matrix products in integers with a scale for each block of the sum, where narrower arithmetic is allowed.

That suits weights that are quantised already, and int8, in which an outlier would cost a whole row too much.

    parallel for each task: a block of rows and a block of panels
        round the task's rows of A              before all tasks, if several have the same rows
        for each tile of columns, and of rows:
            for each block of k:
                for each few k in the block:    the tile's int32 sums stay in registers
                    sums[tile] += A[tile's rows, few] . weights[few, tile's columns]
                C[tile] += sums[tile] * the block's scales

The weights lie in the same panels whatever the tile, so a prompt and its decoding share one copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.relay_like.planning.precision import EXACT, allowed_precision
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.narrowing import find_narrowable, find_quantised
from tilewright.schedule.sampling import divisors
from tilewright.targets.context import tile_counts, volume
from tilewright.targets.cpu import intrinsics
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.cpu.rules import narrow, panels
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.te.expr import Axis
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.tensor import Tensor

# The fewer the bits, the more an outlier costs its block. Language models, with quantised weights, have the worst.
MIN_BLOCK, QUANTISED_BLOCK, FLOAT_BLOCK, INT16_BLOCK = 16, 64, 128, 256
HEIGHTS = (1, 2, 3, 4, 5, 6, 8)
TASK_ROWS = 32  # That repay fetching all the weights for a task.
PREFETCHED_BYTES = 2048


@dataclass(frozen=True)
class _Dot:
    """The instruction that multiplies A, in `dtype`, by weights of `bits` in elements of `stored`."""

    cpu: Cpu
    dtype: str
    stored: str
    bits: int

    @property
    def depth(self) -> int:
        """The steps of k in a lane of weights."""
        return 32 // self.bits if self.bits < 8 else 32 // dtypes.BITS[self.dtype]

    @property
    def runs(self) -> int:
        """The vectors that one of weights is unpacked into."""
        return self.depth * dtypes.BITS[self.dtype] // 32

    @property
    def unsigned(self) -> int | None:
        """x86 multiplies unsigned bytes by signed ones, and a field is soonest unpacked without a sign."""
        return 1 if self.bits < 8 or (self.dtype == "int8" and not self.cpu.is_arm) else None

    @property
    def largest(self) -> int | None:
        return 64 if (self.dtype, self.bits, self.cpu.dot_depth) == ("int8", 8, 2) else None

    def intrinsic(self, columns: int, weights: Tensor) -> TensorIntrin:
        lanes, has_dot = self.cpu.integer_lanes, self.cpu.dot_depth == 4
        if self.bits < 8:
            return intrinsics.packed_dot(columns, self.dtype, self.stored, self.bits, lanes, has_dot)
        if self.largest:
            return intrinsics.int7_dot(1, columns, lanes)
        return intrinsics.int8_dot(1, columns, self.dtype, weights.dtype, lanes, self.depth, self.cpu.has_vnni)


def apply(c: Context, gemm: GemmView) -> bool:
    """False if the stage is not of this kind, or is not to be computed so."""
    if (dot := _find_dot(c, gemm)) is None or not (length := _block_length(c, gemm, dot)):
        return False
    if not c.choose("blockwise", (False, True), True):
        return False
    stage, work, steps, panel_width = c.stage, c.cost() / 4, c.reducing, panels.width(c, gemm)

    # 1. Factor the sum into blocks, and narrow the sums of those.
    gemm = panels.pack(c, gemm)[0] if dot.bits < 8 else gemm
    rows, columns = [row] if (row := c.fuse(gemm.rows)) is not None else [], c.fuse(gemm.columns)
    assert columns is not None
    panel, within = stage.split(columns, panel_width, tail="pad")
    c.order(*gemm.batch, *rows, panel, within, *steps)
    blocks, _ = stage.split(stage.fuse(*steps), length)
    sums, before = c.schedule.rfactor(c.op.outputs[0], blocks, -2, packed=True), set(c.schedule.stages)
    _, (weights, _) = c.schedule.narrow(sums, dot.dtype, dot.unsigned, dot.largest)
    rounding = [each for each in reversed(c.schedule.stages) if each not in before and not is_constant(each)]

    # 2. Tile the result, and compute a tile of one block's sums at a time.
    height, vectors = _choose_tile(c, dot, volume(rows), panel_width // c.lanes)
    tasks, has_all_columns = _tile(c, gemm.batch, rows, panel, within, height, vectors * c.lanes)
    task = c.share(tasks, work)
    c.schedule[sums].compute_at(stage, c.op.reduce_axis[0])
    _make_micro_kernel(c, c.schedule[sums], dot, weights, height, vectors * c.lanes)

    # 3. Round A.
    if has_all_columns and rows and task is not None:
        narrow.place(c, rounding, task)
    return True


def _find_dot(c: Context, gemm: GemmView) -> _Dot | None:
    dtype = allowed_precision(c.schedule.notes)
    dtype = "int16" if dtype == "bfloat16" else dtype  # That is more exact, and the weights need no converting.
    if dtype == EXACT or c.cpu.speed_of(dtype) == 1 or c.stage.attachment or c.stage.scan or c.is_added:
        return None
    found = find_narrowable(c.op)
    if not (found and gemm.has_weights and len(gemm.a_reads) == len(c.op.reduce_axis) == 1):
        return None
    if gemm.b.tensor not in found.right.reads or not c.reads_once(gemm.b.tensor) or c.stage.in_loops()[1]:
        return None
    quantised, stored = find_quantised(c.op, found.right), gemm.b.tensor.dtype
    bits = quantised.field.bits if quantised else 8
    if bits < 8:
        return _Dot(c.cpu, dtype, stored, bits) if dtypes.BITS[stored] == 32 and panels.are_wanted(c, gemm) else None
    # A table that a look-up shares would be stored twice.
    return (
        _Dot(c.cpu, dtype, stored, 8) if (quantised or dtype == "int8") and not panels.is_stored_so(c, gemm) else None
    )


def _block_length(c: Context, gemm: GemmView, dot: _Dot) -> int:
    """Within which no scale or zero point changes, or 0. It is no decision, since the tuner would only lengthen it."""
    group = volume(c.reducing)
    for each in gemm.b_scales:
        moving = [n for n, axis in enumerate(c.reducing) if each.moves_with(axis)]
        is_even = all(each.stride(c.reducing[n]) < math.inf for n in moving)
        group = math.gcd(group, volume(c.reducing[moving[-1] + 1 :]) if is_even else 1)
    most = INT16_BLOCK if dot.dtype == "int16" else FLOAT_BLOCK if dtypes.is_float(dot.stored) else QUANTISED_BLOCK
    return max((n for n in divisors(group) if MIN_BLOCK <= n <= most and n % dot.depth == 0), default=0)


def _choose_tile(c: Context, dot: _Dot, m: int, across: int) -> tuple[int, int]:
    """Rows and vectors, in a panel that is `across` vectors wide."""
    spare = 2 if c.cpu.dot_depth == 4 else 3

    def instructions(tile: tuple[int, int]) -> float:
        """For a vector of columns. A tile's rows share the unpacking, and its vectors the broadcasts."""
        rows, vectors = tile
        return -(-m // rows) * (2 * rows + (2 if dot.bits < 8 else 0.3) + rows / vectors / 2)

    tiles = [(rows, vectors) for rows in HEIGHTS for vectors in divisors(across) if rows <= m]
    fitting = [(r, v) for r, v in tiles if r == 1 or (r + dot.runs) * v + spare <= c.cpu.registers]
    chosen: tuple[int, int] = c.choose("tile", fitting, min(fitting, key=instructions))
    return chosen


def _tile(
    c: Context, batch: list[Axis], rows: list[Axis], panel: Axis, within: Axis, height: int, width: int
) -> tuple[list[Axis], bool]:
    """Returns the loops over the tasks, and whether each task has all the columns."""
    stage, down, across = c.stage, -(-volume(rows) // height), volume([panel])
    by_rows = volume(rows) >= 2 * c.threads * TASK_ROWS
    # Dynamic rows may be more than is typical, and should still be one block.
    tiles = -(-down // (volume(rows) // (TASK_ROWS * c.threads) * c.threads)) if by_rows else 3 * down
    row_block = c.choose("row_block", [*tile_counts(down), tiles, 3 * down], tiles)
    column_block = c.choose("column_block", tile_counts(across), across if by_rows else 1)
    column_blocks, panel = stage.split(panel, column_block)
    column_tiles, vector = stage.split(within, width)
    row_blocks, row_tiles, tile_rows = list[Axis](), list[Axis](), list[Axis]()
    for axis in rows:
        outer, *tile_rows = stage.split(axis, height)
        row_blocks, row_tiles = ([each] for each in stage.split(outer, row_block))
    tasks = [*batch, *row_blocks, column_blocks]
    c.order(*tasks, panel, column_tiles, *row_tiles, *c.op.reduce_axis, *tile_rows, vector)
    for axis in tile_rows:
        stage.unroll(axis)
    stage.vectorize(vector)
    return tasks, column_block >= across


def _make_micro_kernel(c: Context, sums: Stage, dot: _Dot, weights: Tensor, height: int, width: int) -> None:
    *outer, panel, block, columns, k = sums.leaves
    k, in_dot = sums.split(k, dot.depth)
    sums.reorder(panel, block, k, *outer, columns, in_dot)
    if dot.bits == 8:
        constants = [x for x in sums.op.inputs if is_constant(c.schedule[x]) and x is not weights]
        weights, *_ = [c.schedule.pack(tensor, sums) for tensor in (weights, *constants)]
    for axis in outer:
        sums.unroll(axis)
    options = [copies for copies in (1, 2, 4, 8) if volume([k]) % copies == 0]
    if (copies := c.choose("unroll", options, 4 if height == 1 else 2 if dot.runs == 1 else 1)) > 1:
        k, unrolled = sums.split(k, copies)
        sums.unroll(unrolled)
    # Unpacking takes so many instructions for each cache line that the core does not look far ahead by itself.
    if height == 1 and dot.bits < 8 and c.choose("prefetch", (False, True), True):
        sums.prefetch(weights, k, max(PREFETCHED_BYTES // (4 * volume([columns]) * copies), 1))
    sums.tensorize(columns, dot.intrinsic(width, weights))
