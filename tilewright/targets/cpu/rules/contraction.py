"""The rule for matmuls, convolutions and whatever else `gemm_view.py` can see as C[m, n] = sum of A[m, k] * B[k, n].

It blocks the GEMM for the caches and the registers, much as BLIS does. This is the loop nest that it makes:

    parallel for each task: a batch, a block of rows and a block of columns
        compute the task's rows of A                    if their producers are fused
        for each block of k:                            one block, unless a panel would crowd the L2 cache
            for each tile of columns:
                pack the panel of B                     unless all of B was packed before, as weights are
                for each tile of rows:
                    for each k in the block:            the micro-kernel: the tile of C stays in registers
                        C[tile] += A[tile's rows, k] * panel[k, tile's columns]
                    apply the epilogue, and store       after the last block of k

A *register tile* is a few rows by a few vectors of columns. For each k, the *micro-kernel* loads those vectors of B,
broadcasts one element of A for each row, and does a multiply-add for each pair. A *panel* is the part of B that one
tile of columns reads. *Packing* copies it into the order in which it is read.

`apply` takes the steps in order, and the sections below follow it. Each `c.choose(name, options, default)` is a
decision that the tuner may vary. Tuning records hold these names and the order of the primitives.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.relay_like.patterns import reuses_elements, slides
from tilewright.relay_like.planning.shape_buckets import SHARES_WEIGHTS
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.relations import Split
from tilewright.schedule.sampling import divisors
from tilewright.targets import chains
from tilewright.targets.context import estimate, is_dynamic, volume
from tilewright.targets.cpu import intrinsics
from tilewright.targets.cpu.rules import dots, narrow, panels
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.blocking import (
    Tile,
    bytes_of_panel,
    choose_blocks,
    choose_chained_blocks,
    choose_tile,
    nbytes,
    streams_b,
)
from tilewright.targets.cpu.rules.context import MIN_PARALLEL_WORK, Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.targets.cpu.rules.tiles import MAX_ROWS, MAX_VECTORS, least_cycles
from tilewright.te.expr import Axis
from tilewright.te.index import ONE, ZERO, product
from tilewright.te.nodes import Load
from tilewright.te.tensor import PlaceholderOp, Tensor

MIN_LINE = 7  # Pixels.
SHORT_REDUCTION = 256  # Steps of k, beside which a tile's setting up counts.
LONG_REDUCTION = 1024  # That threads may share, even if there are tiles enough for them.


@dataclass(frozen=True)
class _Nest:
    """The loops, from the outermost in. Each field is a list, since a level may have no loop or several."""

    tasks: list[Axis]
    k_blocks: list[Axis]
    column_tiles: list[Axis]
    row_tiles: list[Axis]
    k: list[Axis]
    k_unrolled: list[Axis]
    rows: list[Axis]  # Of the register tile.
    columns: list[Axis]
    k_in_dot: list[Axis]
    row_blocks: list[Axis]  # Not a level of its own: one of `tasks`.
    inner_tiles: list[Axis]  # Nor is this: `row_tiles`, unless the tuner has put them outside `column_tiles`.


def apply(c: Context, gemm: GemmView) -> None:
    # A chain is a GEMM whose A comes from another reduction in the same kernel, as in attention.
    producers = chains.feeding(c, gemm.a)
    is_chain = any(stage.op.reduction is not None for stage in producers)

    if not is_chain and (_shares_the_sum(c, gemm) or _stores_apart(c, gemm)):
        return

    # 1. Choose the arithmetic, and the axes that make up the rows.
    gemm = _chained_rows(c, gemm) if is_chain else gemm
    gemm, rounding = narrow.offer(c, gemm, volume(gemm.rows), volume(gemm.columns))
    gemm = gemm if is_chain else _choose_rows(c, gemm)

    # 2. Choose the register tile. Weights that several kernels share are packed first, and the tile must fit them.
    depth, panel_width = dots.depth(c, gemm), 0
    if depth == 1 and panels.are_wanted(c, gemm):
        gemm, panel_width = panels.pack(c, gemm)
    m, n = volume(gemm.sharing_rows), volume(gemm.columns)
    dividing = MAX_VECTORS * (is_dynamic(gemm.columns) and not panel_width)  # Sizes are often multiples of 16.
    multiple = panel_width // c.lanes or 1
    if rounding and (gemm.rounds_b or SHARES_WEIGHTS in c.schedule.notes) and n >= c.cpu.panel_width:
        dividing = multiple = c.cpu.panel_width // c.lanes  # So that the tiles of all shape buckets suit one copy.
    tile = choose_tile(c, gemm, m, n, depth, dividing, multiple)

    # 3. Choose the cache blocks, and whether each task computes its own rows of A.
    fuses = bool(producers) and _fuses_producers(c, gemm, tile, is_chain)
    blocks = choose_chained_blocks(c, gemm, tile) if fuses and is_chain else choose_blocks(c, gemm, tile)

    task = _schedule_loops(c, gemm, tile, blocks, is_packed=panel_width > 0, may_pack_a=not fuses)  # Steps 4 to 7.

    # 8. Fuse the producers of A into the task.
    if fuses and task is not None:
        narrow.place(c, rounding, task)
        _fuse_producers(c, producers, task)
    elif rounding and task is not None and blocks[1] >= tile.counts(m, n)[1]:
        narrow.place(c, rounding, task)


def apply_attached(c: Context, gemm: GemmView) -> None:
    """For a GEMM that another rule has placed in its own loops. The region that it computes there is its one block."""
    nest = c.nest()
    extents = {loop.axis: estimate(loop.extent) for loop in nest.loops}
    starts = {axis: part.start for axis, part in zip(c.op.axis, nest.region)}
    several = [axis for axis, part in zip(c.op.axis, nest.region) if part.extent != 1]

    def fusible(axes: list[Axis]) -> list[Axis]:
        """A tile may run over the end of one axis into the next only where the region holds all of both."""
        first = max((n + 1 for n, axis in enumerate(axes) if extents[axis] != volume([axis])), default=0)
        return axes[first:] or axes[-1:]

    rows, columns = fusible(gemm.rows), fusible(gemm.columns)
    m, n = (math.prod(extents[axis] for axis in axes) for axes in (rows, columns))
    # Panels count from B's first column, and no region may start inside one.
    start = ZERO if n == volume(columns) else starts.get(columns[0], ONE)
    # Nor may it start inside a group of channels, whose loops would then run over into the next group.
    cuts = [x for x in c.stage.relations if isinstance(x, Split) and x.parent in several]
    in_groups = any(starts[cut.parent] % cut.count != 0 for cut in cuts)
    if (step := math.gcd(start.step, start.const)) % c.lanes or in_groups:
        c.stage.compute_root()
        return apply(c, gemm)
    is_own = c.schedule[gemm.a.tensor].attachment or n == volume(gemm.columns)  # No other region has these rows of A.
    part, rounding = narrow.offer(c, gemm.narrowed(c, rows, columns), volume(gemm.rows), volume(gemm.columns))
    whole = part if rounding else gemm
    gemm, depth = part, 1 if dots.needs_packed_a(c, whole) else dots.depth(c, whole)
    tile = choose_tile(c, gemm, m, n, depth, math.gcd(step // c.lanes, MAX_VECTORS * is_dynamic(columns)))
    _schedule_loops(c, gemm, tile, tile.counts(m, n))
    if rounding and is_own:
        batch = [axis for axis in c.stage.leaves if axis in gemm.batch]
        narrow.place(c, rounding, batch[-1] if batch else c.stage.leaves[0])


def _schedule_loops(
    c: Context,
    gemm: GemmView,
    tile: Tile,
    blocks: tuple[int, int],
    *,
    is_packed: bool = False,
    may_pack_a: bool = False,
) -> Axis | None:
    """Returns the loop over the tasks. `is_packed` says that B lies in panels already."""
    # Splitting and packing change the loops and the reads that these two go by.
    work, factors = c.cost() / tile.depth, dots.factors(c, gemm)

    # 4. Split and order the loops.
    nest = _build_nest(c, gemm, tile, blocks, is_packed)

    # 5. Pack B, and perhaps A.
    packed_a = _pack_a(c, gemm, nest) if may_pack_a and tile.depth == 1 and not c.stage.arithmetic else None
    packed_b = gemm.b.tensor if is_packed else _pack_b(c, gemm, tile, nest)
    if gemm.rounds_b and packed_b is not None and tile.depth > 1:
        narrow.round_in_packing(c, gemm, packed_b)

    # 6. Run the tasks in parallel, and the innermost loops as the micro-kernel.
    task = None if c.stage.attachment else c.share(nest.tasks, work)
    if c.stage.scan:
        _share_a_step(c, nest, work)
    _make_micro_kernel(c, tile, nest, factors, packed_b)

    # 7. Have the data near in time: prefetch C and the weights, or pack each panel just before its use.
    if packed_a is not None and task is not None and volume(nest.tasks) == volume([*nest.row_blocks, *gemm.batch]):
        c.schedule[packed_a].compute_at(c.stage, task)
        row_rule.vectorize_inner(c.of(packed_a))
    if nest.row_tiles and not nest.k_blocks and not c.stage.attachment:
        _prefetch_epilogue(c, nest)
    if packed_b is not None and not gemm.has_weights:
        _place_packing(c, nest, packed_b)
    elif packed_b is not None and nest.k:
        _prefetch_weights(c, tile, nest, packed_b)
    return task


def _shares_the_sum(c: Context, gemm: GemmView) -> bool:
    """With too few results for the threads, each takes a part of the sum. The parts are then a batch of GEMMs."""
    tiles = volume(gemm.batch) * -(-volume(gemm.rows) // MAX_ROWS) * -(-volume(gemm.columns) // (2 * c.lanes))
    is_long = volume(c.reducing) >= LONG_REDUCTION and not c.is_added
    shares = (
        c.choose("shared_sum", (False, True), tiles < c.threads)
        if is_long and tiles < 8 * c.threads
        else tiles < c.threads
    )
    return shares and row_rule.share_the_sum(c, c.cost() * c.lanes / min(volume(gemm.columns), c.lanes))


def _stores_apart(c: Context, gemm: GemmView) -> bool:
    """If no side of a tile is contiguous in the result, the GEMM gets a result of its own, which is then transposed."""
    output, [last] = c.output(), gemm.columns[-1:]
    if min(map(output.stride, [last, *gemm.rows[-1:]])) <= 1 or c.stage.in_loops()[1] or c.stage.scan:
        return False
    if any(axis not in c.stage.leaves for axis in c.op.reduce_axis) or not c.choose("turned", (False, True), True):
        return False
    c.order(*c.reducing, last)
    c.schedule.cache_write(c.op.outputs, "global", packed=True)
    c.order(*sorted(c.spatial, key=output.stride, reverse=True))
    row_rule.apply(c)
    return True


# 1. The rows.


def _choose_rows(c: Context, gemm: GemmView) -> GemmView:
    """A tile may run from one line of an image into the next. It then has no tail, but finds each row by division."""
    if len(gemm.rows) < 2 or volume(gemm.rows[-1:]) < MIN_LINE:
        return gemm
    *lines, row = gemm.rows
    if is_dynamic([row]) and any(line not in c.op.axis for line in lines):
        return replace(gemm, batch=gemm.batch + lines, rows=[row])  # Division by a symbol would hide their group.
    if all(a.stride(lines[-1]) == a.stride(row) * volume([row]) for a in gemm.a_reads):
        return gemm  # The lines follow each other without a gap, so no division is needed.
    n = volume(gemm.columns)
    along_lines, over_all = (least_cycles(m, n, c.lanes, c.cpu) / m for m in (volume([row]), volume(gemm.rows)))
    short = volume(c.reducing) <= SHORT_REDUCTION and along_lines <= 1.05 * over_all
    if c.choose("rows", ("pixels", "line"), "line" if short else "pixels") == "pixels":
        return gemm
    return replace(gemm, batch=gemm.batch + lines, rows=[row])


def _chained_rows(c: Context, gemm: GemmView) -> GemmView:
    """One axis only: a task's producers compute a box, and a block that ran on into the next head would not be one.

    An axis for the few heads that share their keys is too short to be worth a tile.
    """
    rows = [axis for axis in gemm.rows if axis in c.op.axis or volume([axis]) > MAX_ROWS][-1:]
    return gemm.narrowed(c, rows, gemm.columns)


# 3. Whether A is made in the task. Steps 2 and 3 are otherwise in `blocking.py`.


def _fuses_producers(c: Context, gemm: GemmView, tile: Tile, is_chain: bool) -> bool:
    if tile.depth > 1 and dots.needs_packed_a(c, gemm):
        return False
    # A group does so little with each pixel that padding its own lines costs less than fetching them from a copy.
    grouped = gemm.has_weights and len(gemm.rows) == 1 and any(map(gemm.b.moves_with, gemm.batch))
    return bool(c.choose("rows_at", ("root", "task"), "task" if is_chain or grouped else "root") == "task")


# 4. The loop nest.


def _build_nest(c: Context, gemm: GemmView, tile: Tile, blocks: tuple[int, int], is_packed: bool) -> _Nest:
    uses_dot, streams = tile.depth > 1, streams_b(c, gemm, tile)
    packs_a = uses_dot and dots.needs_packed_a(c, gemm)
    row_stride = min(map(gemm.a.stride, gemm.rows), default=0)
    # A grouped convolution's groups lie side by side in each pixel, so they take turns while its lines are cached.
    near = [axis for axis in gemm.batch if gemm.has_weights and gemm.a.stride(axis) < row_stride]

    row_blocks, row_tiles, rows = _split_twice(c, gemm.rows, tile.height, blocks[0], "peel")
    # Whole vectors that are left over get a narrower tile, but a part of one would need masks at every step.
    n = product(axis.extent for axis in gemm.columns)
    tail = "pad" if uses_dot or (n.hi > c.lanes and n % c.lanes != 0) else "peel"
    column_blocks, column_tiles, columns = _split_twice(c, gemm.columns, tile.width, blocks[1], tail)
    tasks = _order_tasks(c, gemm, row_blocks, column_blocks, near)

    k, slides_in_a = gemm.steps(c), uses_dot or any(slides(c.op, gemm.a.original))
    panel_bytes = bytes_of_panel(gemm, tile, k)
    if packs_a:
        # A dot product needs its steps of k side by side, and a packed copy lies in the order of the loops.
        c.order(*tasks, *column_tiles, *row_tiles, *rows, *k, *columns)
        c.schedule.pack(gemm.a.tensor, c.stage)
    k, k_in_dot = dots.split_reduction(c, gemm, k, tile.depth) if uses_dot else (k, [])
    if len(k) > 1 and volume(k[-1:]) * (tile.depth if uses_dot else gemm.a.stride(k[-1])) > row_stride and slides_in_a:
        unroll = 1  # Along a window, neighbouring rows share loads, and keeping those in registers spills the tile.
    elif is_packed and not gemm.b.moves_with(k[-1]):
        unroll = volume(k[-1:])  # Weights that share a byte are taken out by shifts, which this makes constant.
    else:
        unroll = 2
    k_blocks, k = _block_k(c, k, panel_bytes, streams)
    k, k_unrolled = _unroll_k(c, k, unroll)

    # A panel stays in the nearest cache while the rows pass it. Short rows can stay there instead.
    outer, inner = column_tiles, row_tiles
    if gemm.has_weights and min(volume(outer), volume(inner)) > 1 and not c.stage.scan:
        outer, inner = (outer, inner) if c.choose("stays", ("panel", "rows"), "panel") == "panel" else (inner, outer)
    c.order(*tasks, *k_blocks, *outer, *inner, *k, *k_unrolled, *rows, *columns, *k_in_dot)
    return _Nest(tasks, k_blocks, column_tiles, row_tiles, k, k_unrolled, rows, columns, k_in_dot, row_blocks, inner)


def _split_twice(c: Context, axes: list[Axis], tile: int, block: int, tail: str) -> tuple[list[Axis], ...]:
    """Fuse the axes, and make loops over the blocks, the tiles of a block, and the elements of a tile."""
    if (loop := c.fuse(axes)) is None:
        return [], [], []
    tiles, elements = c.stage.split(loop, tile, tail=tail)
    if c.stage.attachment and is_dynamic(axes):
        return [], [tiles], [elements]  # Blocks of a typical size would pad the packed B of any other.
    blocks, tiles = c.stage.split(tiles, block)
    return [blocks], [tiles], [elements]


def _order_tasks(c: Context, gemm: GemmView, rows: list[Axis], columns: list[Axis], near: list[Axis]) -> list[Axis]:
    """The loops over the batch and over the blocks of rows and of columns. Those that are `near` go innermost."""
    order_matters = volume(rows) > 1 and volume(columns) > 1 and not c.stage.attachment
    by_rows = not order_matters or c.choose("outermost", ("rows", "columns"), "rows") == "rows"
    inner = gemm.batch if c.stage.attachment else near
    return [axis for axis in gemm.batch if axis not in inner] + (rows + columns if by_rows else columns + rows) + inner


def _block_k(c: Context, k: list[Axis], panel_bytes: int, streams: bool) -> tuple[list[Axis], list[Axis]]:
    """The loop over blocks of k, if a whole panel is too large, and the loops within a block."""
    if panel_bytes <= c.cpu.l1 // 2:
        return [], k
    extent = volume(k[:1])
    sizes = {size for size in (*divisors(extent), 256, 1024) if panel_bytes * size // extent >= c.cpu.l1 // 4}
    options = sorted({extent, *(size for size in sizes if size < extent)})
    fitting = [size for size in options if panel_bytes * size // extent <= c.cpu.l2 * 5 // 8] or options[:1]
    if panel_bytes > c.cpu.l2 // 4:  # The next panel and the rows need room too, so short blocks of one size do better.
        short = [size for size in options if extent % size == 0 and panel_bytes * size // extent <= c.cpu.l2 // 8]
        fitting = short or ([1] if 1 in options else fitting)
    options, default = ([16, 32, 64, *options], 32) if streams else (options, fitting[-1])
    if (size := c.choose("reduction_block", options, default)) >= extent:
        return [], k
    blocks, within = c.stage.split(k[0], size)
    return [blocks], [within, *k[1:]]


def _unroll_k(c: Context, k: list[Axis], default: int) -> tuple[list[Axis], list[Axis]]:
    """The loops over k that stay loops, and the innermost one, which is to be unrolled."""
    length, unrolled = volume(k[-1:]), []
    powers = [copies for copies in (1, 2, 4, 8) if copies < length and (length % copies == 0 or length > 8)]
    options = [*powers, length] if length <= max(default, 8) else powers
    if (copies := c.choose("unroll", options, default if length % 2 == 0 or is_dynamic(k[-1:]) else 1)) > 1:
        outer, inner = c.stage.split(k[-1], copies)
        k, unrolled = [*k[:-1], outer], [inner]
    return [axis for axis in k if axis.extent != 1], unrolled


# 5. Packing.


def _pack_a(c: Context, gemm: GemmView, nest: _Nest) -> Tensor | None:
    """Its elements are broadcast from anywhere, so a copy seldom pays: where its rows compete for sets of the cache."""
    a, tiles = gemm.a, -(-volume(gemm.columns) // volume(nest.columns))
    is_plain = len(gemm.a_reads) == 1 and c.reads_once(a.tensor) and not a.original.children and not c.stage.scan
    is_free = is_plain and tiles >= 8 and volume(nest.rows) > 1 and not is_dynamic(c.stage.leaves)
    if not is_free or gemm.choices > 1 or is_constant(c.schedule[a.tensor]):
        return None
    return c.schedule.pack(a.tensor, c.stage) if c.choose("pack_a", (False, True), False) else None


def _pack_b(c: Context, gemm: GemmView, tile: Tile, nest: _Nest) -> Tensor | None:
    """The packed copy, or None if B is read where it lies. Weights are packed at compile time."""
    b = gemm.b
    if b.original.children and not (gemm.choices > 1 and (gemm.has_weights or volume(gemm.rows) >= 4 * gemm.choices)):
        return None  # Where it reads depends on data, and it may read little.
    if tile.depth == 1 and not gemm.has_weights and c.accesses([b.original])[0].stride(nest.columns[0]) == 1:
        # Vectors can be loaded from B as it is, so a copy pays only if B is large and each panel is read often.
        pays = volume(nest.row_blocks + nest.row_tiles) > 2 and nbytes(b.tensor) > c.cpu.l1 // 2
        if not c.choose("pack", (False, True), pays):
            return None
    if c.reads_once(b.tensor):
        return c.schedule.pack(b.tensor, c.stage)
    reads = [read for read in c.op.reads if read.source is b.tensor]
    return c.schedule.pack(b.tensor, c.stage, read=reads.index(b.original))


# 6. The micro-kernel.


def _share_a_step(c: Context, nest: _Nest, work: float) -> None:
    """In a scan that has too few lanes for the threads, they share the columns of each step instead."""
    scan = c.stage.scan
    assert scan is not None
    is_shared = any("parallel" in stage.kinds.values() for stage in (scan, *(scan.attachment or ())[:1]))
    if not is_shared and volume(nest.column_tiles) > 1 and work / volume([scan.op.scan_axis]) >= MIN_PARALLEL_WORK:
        c.stage.parallel(nest.column_tiles[0])


def _make_micro_kernel(c: Context, tile: Tile, nest: _Nest, factors: list[Load], packed_b: Tensor | None) -> None:
    stage, [columns], outermost = c.stage, nest.columns, (nest.rows + nest.columns)[0]
    height, width = volume(nest.rows), volume(nest.columns)
    for axis in nest.k_unrolled:
        stage.unroll(axis)
    if tile.depth > 1 and dots.fits(c, packed_b, columns, nest.k_in_dot[0]):
        # One row at a time, so that rows may lie anywhere, and a last tile of fewer rows is as fast.
        for axis in nest.rows:
            stage.unroll(axis)
        stage.tensorize(columns, dots.intrinsic(c, width, tile.depth, *factors))
    elif factors and factors[0].dtype == "float32" and _is_strided(c, outermost, columns):
        # The same instructions as the loops below give, but ready-made, so the kernel compiles sooner.
        stage.tensorize(outermost, intrinsics.outer_product(height, width, c.lanes))
    else:
        for axis in nest.rows + nest.k_in_dot:
            stage.unroll(axis)
        stage.vectorize(columns)


def _is_strided(c: Context, rows: Axis, columns: Axis) -> bool:
    """Whether the tile's rows are evenly spaced in every operand, and its columns contiguous."""
    # An operand that is yet to be placed may get a buffer of other strides, so each of its indices must be even.
    placed_later = [x for x in c.operands() if chains.is_unplaced(c.schedule[x.tensor])]
    if any(index.stride(rows.var) is None for x in placed_later for index in x.indices):
        return False
    return all(operand.stride(columns) <= 1 and operand.stride(rows) < math.inf for operand in c.operands())


# 7. Prefetching, and where B is packed.


def _prefetch_epilogue(c: Context, nest: _Nest) -> None:
    """While a tile is summed, fetch the lines that it will be stored to, and those of its residual."""
    result, size = c.op.outputs[0], estimate(product(c.op.outputs[0].dims))
    operands = [operand.tensor for operand in c.operands()]
    residuals = [t for t in c.op.inputs if t not in operands and estimate(product(t.dims)) == size]
    if size * c.itemsize > c.cpu.l1 * c.threads and c.output().stride(c.spatial[-1]) == 1:
        which = c.choose("prefetch_epilogue", ("none", "residuals", "all"), "all")
        for tensor in residuals * (which != "none") + [result] * (which == "all"):
            if isinstance(tensor.op, PlaceholderOp) or tensor is result:
                c.stage.prefetch(tensor, nest.inner_tiles[0], 0)


def _place_packing(c: Context, nest: _Nest, packed_b: Tensor) -> None:
    """Inside the loops a panel is packed into the nearest cache, but again for each block of rows."""
    if c.choose(
        "pack_at", ("panel", "root"), "panel" if volume(nest.row_blocks) <= 2 else "root"
    ) == "panel" or is_constant(c.schedule[packed_b]):
        c.schedule[packed_b].compute_at(c.stage, nest.column_tiles[0])
        row_rule.vectorize_inner(c.of(packed_b))


def _prefetch_weights(c: Context, tile: Tile, nest: _Nest, weights: Tensor) -> None:
    """The first tile of rows would wait for each panel to arrive from memory, while the others leave memory idle."""
    uncached = nbytes(weights) > c.cpu.l2 // 2 or volume(nest.row_blocks) <= c.threads
    is_read_once = volume(nest.row_tiles) == 1
    # Dequantising takes so many instructions for each cache line that the core does not look far ahead by itself.
    dequantises = c.op.reduction and dtypes.is_float(c.op.reduction.dtype) and c.op.reduction.dtype != weights.dtype
    default = "none" if not uncached else "next panel" if not is_read_once else "ahead" if dequantises else "none"
    how = c.choose("prefetch", ("none", "ahead", "next panel"), default)
    if how == "ahead":
        step_bytes = volume(nest.k_unrolled + nest.k_in_dot) * tile.width * dtypes.itemsize(weights.dtype)
        c.stage.prefetch(weights, nest.k[-1], max((4096 if is_read_once else 1024) // step_bytes, 1))
    elif how == "next panel":
        c.stage.prefetch(weights, nest.k[-1], 1, nest.column_tiles[0])


# 8. The producers of A.


def _fuse_producers(c: Context, producers: list[Stage], task: Axis) -> None:
    """A GEMM among them fills the task's block of rows, and the stages after it then take a few rows at a time."""
    beside = chains.normalisers(c, producers[0])
    if not chains.attach(c, [*beside, *producers], task, most_work=2):
        return
    for stage in producers:  # A vector that straddles two cache lines takes twice as long.
        if len(axes := stage.op.axis) > 1 and volume(axes[-1:]) > c.lanes and axes[-1].extent % c.lanes != 0:
            stage.storage_align(axes[-2], c.lanes, 0)
    for stage in beside:
        row_rule.vectorize_inner(c.of(stage))
    last, *light = [stage for stage in producers if stage is producers[0] or not reuses_elements(stage.op)]
    if not reuses_elements(last.op):
        row_rule.apply_attached(c.of(last), light)
