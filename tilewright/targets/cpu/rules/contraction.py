"""Contractions. A register tile of rows by vectors of columns takes, for each step of the reduction, one load per
vector and one broadcast per row. The panel is packed in the order of its use: at compile time if it is constant.

    parallel over (batch, block of rows, block of columns):
        what makes this block's rows, if that can be done here
        for each block of the reduction, each tile of columns, each tile of rows:
            for the rest of the reduction: update the register tile

A contraction that another rule has placed in its own loops is one such block.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Stage
from tilewright.schedule.sampling import divisors
from tilewright.targets import chains
from tilewright.targets.context import estimate, tile_counts, volume
from tilewright.targets.cpu import intrinsics
from tilewright.targets.cpu.rules import dots, panels
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.roles import Roles
from tilewright.targets.cpu.rules.tiles import MAX_ROWS, MAX_VECTORS, least_cycles, register_tiles
from tilewright.te.expr import Axis
from tilewright.te.index import ONE, ZERO, product
from tilewright.te.tensor import PlaceholderOp, Tensor

MAX_CHAINED_ROWS = 48
_ANY_ROWS = 24  # Of the heights that are about as fast, those that divide this suit the sizes that people choose.
MIN_LINE = 7  # Pixels.
SHORT_REDUCTION = 256  # Steps, beside which a tile's setting up counts.


@dataclass(frozen=True)
class _Tiling:
    height: int  # Of the register tile, in elements.
    width: int
    row_block: int  # In tiles.
    column_block: int
    depth: int  # The steps of the reduction that an instruction takes at once: several for small integers.
    is_packed: bool = False  # The weights lie in panels already.


def apply(c: Context, roles: Roles) -> None:
    feeders = chains.feeding(c, roles.others[0])
    heavy = any(stage.op.reduction is not None for stage in feeders)
    roles = _boxed_rows(c, roles) if heavy else _choose_rows(c, roles)
    depth, panel = dots.depth(c, roles), 0
    if depth == 1 and panels.are_wanted(c, roles):
        roles, panel = panels.pack(c, roles)
    m, n = volume(roles.rows), volume(roles.columns)
    # A tile that ran on into the next group or head would need that one's rows.
    in_groups = bool(roles.batch) and (depth > 1 if roles.has_weights else roles.columns[-1] not in c.op.axis)
    whole = n // c.lanes if in_groups and n % c.lanes == 0 else 0
    whole = whole if panel else _open_width(c, roles.columns) or whole
    registers = dots.free_registers(c, depth)
    options = register_tiles(_rows_to_fit(roles.rows, m), n, c.lanes, c.cpu, registers, whole, panel // c.lanes or 1)
    height, vectors = c.choose("tile", *options)
    tile = height, vectors * c.lanes
    tiles = -(-m // tile[0]), -(-n // tile[1])

    feeders = [] if depth > 1 and dots.needs_packed_rows(c, roles) else feeders
    # A group does so little with each pixel that padding its own lines costs less than fetching them from a copy.
    grouped = roles.has_weights and len(roles.rows) == 1 and any(map(roles.panel.moves_with, roles.batch))
    if feeders and c.choose("rows_at", ("root", "task"), "task" if heavy or grouped else "root") == "root":
        feeders = []
    if feeders and heavy:
        # Each further block of columns would make the rows again.
        most = max(tiles[0], MAX_CHAINED_ROWS // height * _is_open(roles.rows))
        blocks = c.choose("chained_block", tile_counts(most), _chained_block(c, roles, height, most)), tiles[1]
    else:
        defaults = _default_blocks(c, roles, tile, tiles)
        blocks = (
            c.choose("row_block", *_row_blocks(c, roles, height, tiles[0], defaults[0])),
            c.choose("column_block", tile_counts(tiles[1]), defaults[1]),
        )
    task = _write_loops(c, roles, _Tiling(*tile, *blocks, depth, is_packed=panel > 0))
    if feeders and task is not None:
        _place_feeders(c, feeders, task)


def _row_blocks(c: Context, roles: Roles, height: int, tiles: int, default: int) -> tuple[list[int], int]:
    """The options and the default. Rows whose number is open may be more than is typical, and still be one block."""
    if not _is_open(roles.rows) or not roles.has_weights:
        return tile_counts(tiles), default
    fitting = c.cpu.l2 // 2 // (height * volume(c.reducing) * c.itemsize)
    return [*tile_counts(tiles), 2 * tiles, 3 * tiles, 5 * tiles], max(fitting, tiles) if default == tiles else default


def _boxed_rows(c: Context, roles: Roles) -> Roles:
    """Rows that are made for one block must be a box, which a block that runs on into the next head is not.

    Nor are the few heads that share their keys worth a tile.
    """
    rows = [axis for axis in roles.rows if axis in c.op.axis or volume([axis]) > MAX_ROWS][-1:]
    return replace(roles, batch=[axis for axis in c.spatial if axis not in rows + roles.columns], rows=rows)


def _open_width(c: Context, columns: list[Axis]) -> int:
    """If the number of columns is open, the vectors that a tile's must divide. Sizes are often multiples of 16."""
    return MAX_VECTORS * _is_open(columns)


def _rows_to_fit(rows: list[Axis], typical: int) -> int:
    """A tile that fitted the typical number of rows exactly would be too low for most others."""
    return _ANY_ROWS if _is_open(rows) and typical > MAX_ROWS else typical


def _is_open(axes: list[Axis]) -> bool:
    return any(axis.extent.terms for axis in axes)


def _choose_rows(c: Context, roles: Roles) -> Roles:
    """A tile may run from one line of an image into the next. It then has no tail, but finds each row by division."""
    if len(roles.rows) < 2 or volume(roles.rows[-1:]) < MIN_LINE:
        return roles
    *lines, row = roles.rows
    if all(operand.stride(lines[-1]) == operand.stride(row) * volume([row]) for operand in roles.others):
        return roles
    n = volume(roles.columns)
    along_lines, over_all = (least_cycles(m, n, c.lanes, c.cpu) / m for m in (volume([row]), volume(roles.rows)))
    short = volume(c.reducing) <= SHORT_REDUCTION and along_lines <= 1.05 * over_all
    if c.choose("rows", ("pixels", "line"), "line" if short else "pixels") == "pixels":
        return roles
    return replace(roles, batch=roles.batch + lines, rows=[row])


def apply_attached(c: Context, roles: Roles) -> None:
    """For a stage that computes one region at a time. Its blocks are as large as the region, so it runs just one."""
    nest = c.nest()
    extents = {loop.axis: estimate(loop.extent) for loop in nest.loops}
    starts = {axis: part.start for axis, part in zip(c.op.axis, nest.region)}

    def fusible(axes: list[Axis]) -> list[Axis]:
        """A tile may run over the end of one axis into the next only where the region holds all of both."""
        first = max((n + 1 for n, axis in enumerate(axes) if extents[axis] != volume([axis])), default=0)
        return axes[first:] or axes[-1:]

    rows, columns = fusible(roles.rows), fusible(roles.columns)
    m, n = (math.prod(extents[axis] for axis in axes) for axes in (rows, columns))
    # The panel is packed in tiles that count from its first column, and no region may start inside one.
    start = ZERO if n == volume(columns) else starts.get(columns[0], ONE)
    if (step := math.gcd(start.step, start.const)) % c.lanes:
        c.stage.compute_root()
        return apply(c, roles)
    depth = 1 if dots.needs_packed_rows(c, roles) else dots.depth(c, roles)
    vectors = math.gcd(step // c.lanes, _open_width(c, columns))
    options = register_tiles(_rows_to_fit(rows, m), n, c.lanes, c.cpu, dots.free_registers(c, depth), vectors)
    height, vectors = c.choose("tile", *options)
    roles = replace(roles, batch=[a for a in c.spatial if a not in rows + columns], rows=rows, columns=columns)
    _write_loops(c, roles, _Tiling(height, vectors * c.lanes, -(-m // height), -(-n // (vectors * c.lanes)), depth))


def _write_loops(c: Context, roles: Roles, tiling: _Tiling) -> Axis | None:
    """Returns the loop over the blocks, which threads share."""
    stage, work, factors, in_pairs = c.stage, c.cost() / tiling.depth, dots.factors(c, roles), tiling.depth > 1
    packs_rows = in_pairs and dots.needs_packed_rows(c, roles)

    def three_levels(axes: list[Axis], tile: int, block: int, padded: bool) -> tuple[list[Axis], ...]:
        if (loop := c.fuse(axes)) is None:
            return [], [], []
        outer, inner = stage.split(loop, tile, tail="pad" if padded else "peel")
        if stage.attachment and _is_open(axes):
            return [], [outer], [inner]  # Blocks of a typical size would pad the packed panel of any other.
        blocks, within = stage.split(outer, block)
        return [blocks], [within], [inner]

    row_stride = min(map(roles.others[0].stride, roles.rows), default=0)
    row_blocks, row_steps, tile_rows = three_levels(roles.rows, tiling.height, tiling.row_block, False)
    # Whole vectors that are left over get a narrower tile, but a part of one would need masks at every step.
    width = product(axis.extent for axis in roles.columns)
    padded = in_pairs or (width.hi > c.lanes and width % c.lanes != 0)
    column_blocks, column_steps, tile_columns = three_levels(roles.columns, tiling.width, tiling.column_block, padded)
    either = volume(row_blocks) > 1 and volume(column_blocks) > 1 and not stage.attachment
    by_rows = not either or c.choose("outermost", ("rows", "columns"), "rows") == "rows"
    blocks = row_blocks + column_blocks if by_rows else column_blocks + row_blocks
    # A grouped convolution's groups lie side by side in each pixel, so they take turns while its lines are near.
    inner = [
        a for a in roles.batch if stage.attachment or (roles.has_weights and roles.others[0].stride(a) < row_stride)
    ]
    blocks = [axis for axis in roles.batch if axis not in inner] + blocks + inner
    steps = sorted(c.reducing, key=lambda axis: -roles.others[0].stride(axis))
    if packs_rows:
        c.order(*blocks, *column_steps, *row_steps, *tile_rows, *steps, *tile_columns)
        c.schedule.pack(roles.others[0].tensor, stage)
    panel_bytes = volume(steps) * tiling.width * dtypes.itemsize(roles.panel.tensor.dtype)
    pair: list[Axis] = []
    if in_pairs:
        steps, pair = dots.split_reduction(c, roles, steps, tiling.depth)
    # Unrolled along a window, neighbouring rows share loads, and keeping those in registers spills accumulators.
    sliding = in_pairs and len(steps) > 1 and volume(steps[-1:]) * tiling.depth > row_stride
    # Weights of a few bits each are taken out of their byte by shifts, which unrolling makes constant.
    in_bytes = tiling.is_packed and not roles.panel.moves_with(steps[-1])
    unroll = 1 if sliding else volume(steps[-1:]) if in_bytes else 2
    passes, reduction, unrolled = _reduction_loops(c, steps, panel_bytes, unroll)
    c.order(*blocks, *passes, *column_steps, *row_steps, *reduction, *unrolled, *tile_rows, *tile_columns, *pair)

    packed: Tensor | None = roles.panel.tensor
    if not tiling.is_packed:
        packed = _pack_panel(c, roles, tile_columns[0], volume(row_blocks + row_steps), forced=in_pairs)
    task = None if stage.attachment else c.share(blocks, work)
    for axis in unrolled:
        stage.unroll(axis)
    tile, shape = tile_rows + tile_columns, (volume(tile_rows), volume(tile_columns))
    if in_pairs and dots.fits(c, packed, tile_columns[0], pair[0]):
        # One row at a time, so that rows may lie anywhere, and a last tile of fewer rows is as fast.
        for axis in tile_rows:
            stage.unroll(axis)
        dot = intrinsics.int8_dot(1, shape[1], factors[0].dtype, factors[1].dtype, c.lanes, tiling.depth)
        stage.tensorize(tile_columns[0], dot)
    elif factors and factors[0].dtype == "float32" and _is_linear(c, tile):
        # The same instructions as the loops below give, but ready-made, so the kernel compiles sooner.
        stage.tensorize(tile[0], intrinsics.outer_product(*shape, c.lanes))
    else:
        for axis in tile_rows + pair:
            stage.unroll(axis)
        stage.vectorize(tile_columns[0])

    if row_steps and not passes and not stage.attachment:
        _prefetch_epilogue(c, row_steps[0])
    if packed is not None and roles.has_weights and reduction:
        step = volume(unrolled + pair) * tiling.width
        _prefetch_weights(c, packed, step, (row_blocks, row_steps, column_steps, reduction))
    # Inside the loops a panel is packed into the nearest cache, but again for each block of rows.
    elif packed and not roles.has_weights:
        place = c.choose("pack_at", ("panel", "root"), "panel" if volume(row_blocks) <= 2 else "root")
        if place == "panel":
            c.schedule[packed].compute_at(stage, column_steps[0])
            row_rule.vectorize_inner(c.of(packed))
    return task


def _prefetch_weights(c: Context, packed: Tensor, step: int, loops: tuple[list[Axis], ...]) -> None:
    """The first tile of rows would wait for each panel to arrive from memory, while the others leave memory idle."""
    row_blocks, row_steps, column_steps, reduction = loops
    far, is_read_once = _nbytes(packed) > c.cpu.l2 // 2 or volume(row_blocks) <= c.threads, volume(row_steps) == 1
    # Weights that are unpacked take so many instructions a line that the core does not look far ahead by itself.
    unpacks = c.op.reduction and dtypes.is_float(c.op.reduction.dtype) and not dtypes.is_float(packed.dtype)
    default = "none" if not far else "next panel" if not is_read_once else "ahead" if unpacks else "none"
    how = c.choose("prefetch", ("none", "ahead", "next panel"), default)
    if how == "ahead":
        distance = 4096 if is_read_once else 1024
        c.stage.prefetch(packed, reduction[-1], max(distance // (step * dtypes.itemsize(packed.dtype)), 1))
    elif how == "next panel":
        c.stage.prefetch(packed, reduction[-1], 1, column_steps[0])


def _prefetch_epilogue(c: Context, tiles: Axis) -> None:
    """While a tile is summed, fetch the lines that it will be stored to, and those of its residual."""
    result, size = c.op.outputs[0], estimate(product(c.op.outputs[0].dims))
    operands = [operand.tensor for operand in c.operands()]
    residuals = [t for t in c.op.inputs if t not in operands and estimate(product(t.dims)) == size]
    if size * c.itemsize > c.cpu.l1 * c.threads and c.output().stride(c.spatial[-1]) == 1:
        which = c.choose("prefetch_epilogue", ("none", "residuals", "all"), "all")
        for tensor in residuals * (which != "none") + [result] * (which == "all"):
            if isinstance(tensor.op, PlaceholderOp) or tensor is result:
                c.stage.prefetch(tensor, tiles, 0)


def _place_feeders(c: Context, feeders: list[Stage], task: Axis) -> None:
    """A contraction among them fills a block of rows, and the stages after it then take a few rows at a time."""
    if not chains.attach(c, feeders, task, most_work=2):
        return
    last, *light = [stage for stage in feeders if stage is feeders[0] or not reuses_elements(stage.op)]
    if not reuses_elements(last.op):
        row_rule.apply_attached(c.of(last), light)


def _chained_block(c: Context, roles: Roles, height: int, row_tiles: int) -> int:
    """Tiles of rows in a block whose rows are made just before use, and twice held in the second cache meanwhile."""
    rows = min(c.cpu.l2 * 0.6 / (2 * volume(c.reducing) * c.itemsize), MAX_CHAINED_ROWS)
    return max(1, min(round(rows / height), row_tiles * volume(roles.batch) // (2 * c.threads)))


def _nbytes(tensor: Tensor) -> int:
    return estimate(product(tensor.dims)) * dtypes.itemsize(tensor.dtype)


def _is_linear(c: Context, tile: list[Axis]) -> bool:
    """Whether the tile's rows are evenly spaced in every operand, and its columns contiguous."""
    return all(o.stride(tile[-1]) <= 1 and o.stride(tile[0]) < math.inf for o in c.operands())


def _pack_panel(c: Context, roles: Roles, columns: Axis, row_tiles: int, *, forced: bool) -> Tensor | None:
    panel = roles.panel
    if panel.original.children:
        return None  # Where it reads depends on data.
    if not (forced or roles.has_weights or c.accesses([panel.original])[0].stride(columns) != 1):
        small = _nbytes(panel.tensor) <= c.cpu.l1 // 2
        if not c.choose("pack", (False, True), row_tiles > 2 and not small):
            return None
    places = [read for read in c.op.reads if read.source is panel.tensor]
    if len(places) == 1:
        return c.schedule.pack(panel.tensor, c.stage)
    return c.schedule.pack(panel.tensor, c.stage, read=places.index(panel.original))


def _default_blocks(c: Context, roles: Roles, tile: tuple[int, int], tiles: tuple[int, int]) -> tuple[int, int]:
    """Tiles of rows and tiles of columns in a block."""
    batches, k = volume(roles.batch), volume(c.reducing)
    row_bytes = sum(_nbytes(operand.tensor) for operand in roles.others) / batches / tiles[0]
    panel_bytes = k * tile[1] * dtypes.itemsize(roles.panel.tensor.dtype)
    # A panel that is not constant is best packed just before its one use, unless the rows then overflow the cache.
    packed_ahead = roles.has_weights or row_bytes * tiles[0] > c.cpu.l2
    if packed_ahead and row_bytes * tiles[0] >= panel_bytes * tiles[1]:
        # The rows are the larger operand, so threads divide those, and each block meets all panels.
        if panel_bytes * tiles[1] <= c.cpu.l1:
            return 1, tiles[1]
        return max(1, min(tiles[0] * batches // (8 * c.threads), int(c.cpu.l2 / 8 / row_bytes), 8)), tiles[1]
    # Each panel is fetched once, and meets as many rows as stay in the second cache.
    blocks = max(math.ceil(row_bytes * tiles[0] / (c.cpu.l2 / 2)), math.ceil(2 * c.threads / (batches * tiles[1])))
    return -(-tiles[0] // blocks), 1


def _reduction_loops(c: Context, axes: list[Axis], panel_bytes: int, unroll: int) -> tuple[list[Axis], ...]:
    """The loops over blocks of the reduction, those within a block, and the innermost ones, which are unrolled."""
    axes, passes = list(axes), []
    if panel_bytes > c.cpu.l1 // 2:
        extent = volume(axes[:1])
        sizes = {size for size in (*divisors(extent), 256, 1024) if panel_bytes * size // extent >= c.cpu.l1 // 4}
        options = sorted({extent, *(size for size in sizes if size < extent)})
        fitting = [size for size in options if panel_bytes * size // extent <= c.cpu.l2 * 5 // 8] or options[:1]
        if (size := c.choose("reduction_block", options, fitting[-1])) < extent:
            outer, axes[0] = c.stage.split(axes[0], size)
            passes.append(outer)
    length = volume(axes[-1:])
    options = [
        copies
        for copies in range(1, 9)
        if copies == length or (copies in (1, 2, 4, 8) and copies < length and (length % copies == 0 or length > 8))
    ]
    if (copies := c.choose("unroll", options, unroll if length % 2 == 0 or _is_open(axes[-1:]) else 1)) == 1:
        return passes, [axis for axis in axes if axis.extent != 1], []
    outer, inner = c.stage.split(axes[-1], copies)
    return passes, [axis for axis in (*axes[:-1], outer) if axis.extent != 1], [inner]
