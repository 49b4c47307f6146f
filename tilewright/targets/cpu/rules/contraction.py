"""Contractions: matmuls, convolutions, and whatever else reuses each element of its operands many times.

All are a batch of matrix products. *Columns* are the axes that only one operand, the *panel*, moves with; *rows*
are those that it does not move with. A register tile of rows by vectors of columns takes, for each step of the
reduction, one load per vector and one broadcast per row. The panel is packed in the order in which it is read:
at compile time if it is constant.

    parallel over (batch, block of rows, block of columns):
        for each block of the reduction, each tile of columns, each tile of rows:
            for the rest of the reduction: update the register tile
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from tilewright import dtypes
from tilewright.relay_like.patterns import slides
from tilewright.schedule.constants import is_constant
from tilewright.schedule.sampling import divisors
from tilewright.targets.cpu import intrinsics
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Access, Context, estimate, tile_counts, volume
from tilewright.te.expr import Axis
from tilewright.te.index import product
from tilewright.te.nodes import Call, Load, Node
from tilewright.te.tensor import Tensor

MAX_ROWS = 14  # Each row of a convolution's tile may need an address register.
MAX_VECTORS = 8
# Two multiply-adds start each cycle, and each takes four.
FMA_PORTS, FMA_LATENCY = 2, 4


@dataclass(frozen=True)
class Roles:
    panel: Access
    others: list[Access]
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]


def match(c: Context) -> Roles | None:
    """The roles of the loops, if the stage is a contraction."""
    operands = c.operands() if c.reducing else []
    if len(operands) < 2 or not c.spatial:
        return None
    candidates = [roles for panel in operands if (roles := _roles(c, panel, operands))]
    natural = next((roles for roles in candidates if c.spatial[-1] in roles.columns), None)
    # Vectors along the output's last axis store best. But weights pack for free, and if the reduction is long
    # enough, that is worth storing lane by lane.
    weights = [r for r in candidates if r is not natural and _is_constant(c, r) and volume(r.columns) >= c.lanes]
    if weights and natural and not _is_constant(c, natural):
        better = volume(c.reducing) >= 64 or volume(natural.columns) < c.lanes
        return (
            weights[0]
            if c.choose("vectors", ("output", "weights"), "weights" if better else "output") == "weights"
            else natural
        )
    if natural and not _is_constant(c, natural) and volume(natural.rows) < 4:
        needs_packing = natural.panel.stride(c.spatial[-1]) != 1 or any(slides(c.op, natural.panel.original))
        if needs_packing:
            return None  # With so few rows, that would cost as much as the product.
    return natural or next(iter(weights), None)


def _roles(c: Context, panel: Access, operands: list[Access]) -> Roles | None:
    others = [operand for operand in operands if operand is not panel]
    columns = [axis for axis in c.spatial if panel.moves_with(axis) and not any(o.moves_with(axis) for o in others)]
    if not columns:
        return None
    # Several axes make one axis of columns only if no vector then straddles a gap in the output.
    output, first = c.output(), len(columns) - 1
    while first and (
        output.stride(columns[first - 1]) == output.stride(columns[first]) * volume(columns[first : first + 1])
        or product(axis.extent for axis in columns[first:]) % c.lanes == 0
    ):
        first -= 1
    rows = [axis for axis in c.spatial if not panel.moves_with(axis)]
    columns = columns[first:]
    return Roles(panel, others, [axis for axis in c.spatial if axis not in rows + columns], rows, columns)


def _is_constant(c: Context, roles: Roles) -> bool:
    return is_constant(c.schedule[roles.panel.tensor])


def apply(c: Context, roles: Roles) -> None:
    stage, work = c.stage, c.cost()
    m, n, k = volume(roles.rows), volume(roles.columns), volume(c.reducing)
    factors = _factors(c, roles)
    # Bytes are multiplied two steps at a time, in whole tiles, and that takes two more registers.
    in_pairs = bool(factors) and _pairs_pay(c, roles)
    height, vectors = c.choose("tile", *register_tiles(m, n, c.lanes, c.cpu.registers - 2 * in_pairs))
    width = vectors * c.lanes
    row_tiles, column_tiles = -(-m // height), -(-n // width)
    default_blocks = _default_blocks(c, roles, (height, width), (row_tiles, column_tiles))

    def three_levels(axes: list[Axis], tile: int, name: str, tiles: int, default: int) -> tuple[list[Axis], ...]:
        if (loop := c.fuse(axes)) is None:
            return [], [], []
        outer, inner = stage.split(loop, tile, tail="pad" if in_pairs else "peel")
        blocks, within = stage.split(outer, c.choose(name, tile_counts(tiles), default))
        return [blocks], [within], [inner]

    row_blocks, row_steps, tile_rows = three_levels(roles.rows, height, "row_block", row_tiles, default_blocks[0])
    column_blocks, column_steps, tile_columns = three_levels(
        roles.columns, width, "column_block", column_tiles, default_blocks[1]
    )
    by_rows = not row_blocks or c.choose("outermost", ("rows", "columns"), "rows") == "rows"
    blocks = roles.batch + (row_blocks + column_blocks if by_rows else column_blocks + row_blocks)
    steps = sorted(c.reducing, key=lambda axis: -roles.others[0].stride(axis))
    if in_pairs and (m % height or not _has_plain_rows(c, roles, tile_rows, steps[-1])):
        # The intrinsic takes whole tiles of evenly spaced rows, so those are packed too.
        c.order(*blocks, *column_steps, *row_steps, *tile_rows, *steps, *tile_columns)
        c.schedule.pack(roles.others[0].tensor, stage)
    pair = []
    if in_pairs:
        steps[-1], inner = stage.split(steps[-1], 2)
        pair.append(inner)
    passes, reduction, unrolled = _reduction_loops(c, steps, k * width * dtypes.itemsize(roles.panel.tensor.dtype))
    c.order(*blocks, *passes, *column_steps, *row_steps, *reduction, *unrolled, *tile_rows, *tile_columns, *pair)

    packed = _pack_panel(c, roles, tile_columns[0], row_tiles, forced=in_pairs)
    c.share(blocks, work)
    for axis in unrolled:
        stage.unroll(axis)
    tile, shape = tile_rows + tile_columns, (volume(tile_rows), volume(tile_columns))
    if in_pairs:
        stage.tensorize(tile[0], intrinsics.int8_dot(*shape, factors[0].dtype, factors[1].dtype, c.lanes))
    elif factors and factors[0].dtype == "float32" and _is_linear(c, tile):
        # The same instructions as the loops below give, but ready-made, so the kernel compiles sooner.
        stage.tensorize(tile[0], intrinsics.outer_product(*shape, c.lanes))
    else:
        for axis in tile_rows:
            stage.unroll(axis)
        stage.vectorize(tile_columns[0])

    if packed is not None and _is_constant(c, roles):
        # The first tile of rows waits for each panel to arrive from memory, which matters if few others follow.
        if reduction and (ahead := c.choose("prefetch", (0, 1024, 4096), 1024 * (1 < row_tiles <= 16))):
            step_bytes = volume(unrolled + pair) * width * dtypes.itemsize(packed.dtype)
            stage.prefetch(packed, reduction[-1], max(ahead // step_bytes, 1))
    # Inside the loops a panel is packed into the nearest cache, but again for each block of rows.
    elif packed and c.choose("pack_at", ("panel", "root"), "panel" if volume(row_blocks) <= 2 else "root") == "panel":
        c.schedule[packed].compute_at(stage, column_steps[0])
        row_rule.vectorize_inner(c.of(packed))
    producer = c.schedule[roles.others[0].tensor]
    if blocks and row_rule.can_follow(c, producer) and c.choose("rows_at", ("root", "task"), "root") == "task":
        producer.compute_at(stage, stage.leaves[0])
        row_rule.vectorize_inner(c.of(producer))


def _factors(c: Context, roles: Roles) -> list[Load]:
    """The two reads, the panel's last, if the stage sums their product in float32, or that of bytes in int32."""
    assert c.op.reduction is not None
    reads: list[Node] = []
    match c.op.reduction.combiner.name, c.op.reduction.sources:
        case "sum", [Call("mul", (a, b), dtype="float32")]:
            reads = [a, b]
        case "sum", [Call("mul", (Call("cast", (a,)), Call("cast", (b,))), dtype="int32")]:
            reads = [read for read in (a, b) if read.dtype in ("int8", "uint8")]
    plain = [read for read in reads if isinstance(read, Load) and not read.children]
    if len({read.source for read in plain}) != 2 or len(c.op.reads) != len({read.source for read in c.op.reads}):
        return []
    return sorted(plain, key=lambda read: read.source is roles.panel.tensor)


def _pairs_pay(c: Context, roles: Roles) -> bool:
    """Whether the int8 intrinsic applies, and its packed operands are used often enough to repay making them."""
    reused = _is_constant(c, roles) or volume(roles.rows) >= 16
    innermost = min(c.reducing, key=roles.others[0].stride)
    wide = c.cpu.integer_lanes == c.lanes > 4
    return roles.panel.tensor.dtype != "float32" and wide and reused and innermost.extent % 2 == 0


def _has_plain_rows(c: Context, roles: Roles, tile_rows: list[Axis], step: Axis) -> bool:
    """Whether rows are contiguous along `step`, and evenly spaced however the loops outside come to be fused."""
    [rows] = [operand for operand in c.operands() if operand.tensor is not roles.panel.tensor]
    loops = [*tile_rows, step]
    return rows.stride(step) == 1 and all(i.stride(axis.var) is not None for i in rows.indices for axis in loops)


def _is_linear(c: Context, tile: list[Axis]) -> bool:
    """Whether the tile's rows are evenly spaced in every operand, and its columns contiguous."""
    return all(o.stride(tile[-1]) <= 1 and o.stride(tile[0]) < math.inf for o in c.operands())


def _pack_panel(c: Context, roles: Roles, columns: Axis, row_tiles: int, *, forced: bool) -> Tensor | None:
    panel = roles.panel
    if panel.original.children:
        return None  # Where it reads depends on data.
    if not (forced or _is_constant(c, roles) or c.accesses([panel.original])[0].stride(columns) != 1):
        small = estimate(product(panel.tensor.dims)) * c.itemsize <= c.cpu.l1 // 2
        if not c.choose("pack", (False, True), row_tiles > 2 and not small):
            return None
    places = [read for read in c.op.reads if read.source is panel.tensor]
    if len(places) == 1:
        return c.schedule.pack(panel.tensor, c.stage)
    return c.schedule.pack(panel.tensor, c.stage, read=places.index(panel.original))


@cache
def register_tiles(m: int, n: int, lanes: int, registers: int) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """The (rows, vectors) that fit the registers and are not hopeless for an m by n result, and the best of them."""
    across = -(-n // lanes)

    def cycles(tile: tuple[int, int]) -> float:
        """For one step of the reduction, over all tiles. Loads are nearly free until they outnumber the arithmetic."""
        parts = [[(size, total // size), (total % size, 1)] for size, total in zip(tile, (m, across))]
        return sum(
            count
            * more
            * (max(rows * vectors / FMA_PORTS, (rows + vectors) / 2, FMA_LATENCY + 1) + (rows + 2 * vectors) / 50)
            for rows, count in parts[0]
            for vectors, more in parts[1]
            if rows and vectors
        )

    # Beside the accumulators, a tile holds its vectors of the panel, unless it has one row, and one broadcast.
    tiles = [
        (rows, vectors)
        for rows in range(1, min(m, MAX_ROWS) + 1)
        for vectors in range(1, min(across, MAX_VECTORS) + 1)
        if rows * vectors + vectors * (rows > 1) + 1 <= registers
    ]
    best = min(tiles, key=cycles)
    return [tile for tile in tiles if cycles(tile) <= 1.35 * cycles(best)], best


def _default_blocks(c: Context, roles: Roles, tile: tuple[int, int], tiles: tuple[int, int]) -> tuple[int, int]:
    """Tiles of rows and tiles of columns in a block."""
    batches, k = volume(roles.batch), volume(c.reducing)
    row_bytes = sum(estimate(product(o.tensor.dims)) for o in roles.others) * c.itemsize / batches / tiles[0]
    panel_bytes = k * tile[1] * c.itemsize
    # A panel that is not constant is best packed just before its one use, unless the rows then overflow the cache.
    packed_ahead = _is_constant(c, roles) or row_bytes * tiles[0] > c.cpu.l2
    if packed_ahead and row_bytes * tiles[0] >= panel_bytes * tiles[1]:
        # The rows are the larger operand, so threads divide those, and each block meets all panels.
        if panel_bytes * tiles[1] <= c.cpu.l1:
            return 1, tiles[1]
        return max(1, min(tiles[0] * batches // (8 * c.threads), int(c.cpu.l2 / 8 / row_bytes), 8)), tiles[1]
    # Each panel is fetched once, and meets as many rows as stay in the second cache.
    blocks = max(math.ceil(row_bytes * tiles[0] / (c.cpu.l2 / 2)), math.ceil(2 * c.threads / (batches * tiles[1])))
    return -(-tiles[0] // blocks), 1


def _reduction_loops(c: Context, axes: list[Axis], panel_bytes: int) -> tuple[list[Axis], ...]:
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
    # Unrolled along a window, neighbouring rows share loads, and keeping those in registers spills accumulators.
    length = volume(axes[-1:])
    options = [copies for copies in (1, 2, 3, 4, 8) if length % copies == 0 or (copies != 3 and length > 8)]
    if (copies := c.choose("unroll", options, 2 if length % 2 == 0 else 1)) == 1:
        return passes, [axis for axis in axes if axis.extent != 1], []
    outer, inner = c.stage.split(axes[-1], copies)
    return passes, [axis for axis in (*axes[:-1], outer) if axis.extent != 1], [inner]
