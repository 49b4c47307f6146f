"""Convolutions by Winograd's minimal filtering: whether it pays, and how its stages are tiled together.

    parallel over (block of tiles, block of filters):
        for each tile: transform its inputs
        for each position: multiply the block's tiles by the transformed weights
        for each tile: transform its products, or if it is uneven sum it directly; apply the epilogue, and store

Where tiles are too few to repay each task's pass over the weights, the three steps run one after the other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.schedule.convolutions import Convolution, find_convolution
from tilewright.schedule.winograd import Fallback
from tilewright.targets import chains
from tilewright.targets.context import tile_counts, volume
from tilewright.targets.cpu.rules import rows
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.tiles import least_cycles
from tilewright.te.expr import Axis
from tilewright.te.tensor import Tensor

MAX_POSITIONS = 64  # In float32, the rounding error of more would come near 1e-4 of the largest result.
DOT_SPEED = 1.5  # Of products of int16 in pairs, over those of floats. Four bytes at a time are twice as fast again.
BLOCK_CHANNELS = 128  # The products are summed in short blocks, since the last transform magnifies their error.
DIRECT_VECTORS = 4  # Of filters, which an uneven tile sums at a time.
CHUNK_VECTORS = 8  # A tile is transformed this many vectors of channels at a time, within the first cache.


@dataclass(frozen=True)
class _Sizes:
    positions: int
    tiles: int
    channels: int
    filters: int

    @classmethod
    def of(cls, conv: Convolution, tile: int) -> _Sizes:
        positions = math.prod(tile + volume([taps]) - 1 for _, taps in conv.windows)
        tiles = volume(conv.batch) * math.prod(-(-volume([at]) // tile) for at, _ in conv.windows)
        return cls(positions, tiles, volume(conv.channels), volume(conv.filters))


def choose_tile(c: Context) -> int:
    """Outputs along each side of a tile, or 0 for the direct method."""
    options, best = tile_options(c)
    tile: int = c.choose("winograd", options, best) if len(options) > 1 else 1
    return 0 if tile == 1 else tile


def tile_options(c: Context) -> tuple[list[int], int]:
    """The tile sizes that are worth trying, and the most promising. Size 1 is the direct method."""
    conv = None if c.schedule.direct else find_convolution(c.op)
    if conv is None or not isinstance(weights := conv.weights.source, Tensor) or not is_constant(c.schedule[weights]):
        return [1], 1
    if min(volume(conv.channels), volume(conv.filters)) < c.lanes:
        return [1], 1
    tiles = [tile for tile in conv.tile_sizes if _Sizes.of(conv, tile).positions <= MAX_POSITIONS]
    cycles = {tile: _cycles(c, conv, tile) for tile in (1, *tiles)}
    # A larger tile rounds worse and has more weights, so it must be clearly faster.
    best = min(cycles, key=lambda tile: cycles[tile] * (1 + tile**2 / 200))
    # The direct method stays an option, since it is the most exact and needs the least memory.
    return [tile for tile in cycles if tile == 1 or cycles[tile] <= 1.5 * cycles[best]], best


def _cycles(c: Context, conv: Convolution, tile: int) -> float:
    """An estimate for one core. Tiles of one output, without transforms, are the direct method."""
    size = _Sizes.of(conv, tile)
    arithmetic = (
        size.positions * (size.channels + 8 * (tile > 1)) * least_cycles(size.tiles, size.filters, c.lanes, c.cpu)
    )
    itemsize = _operand_bytes(c, conv) if tile > 1 or not conv.in_integers else 1
    if conv.in_integers:
        arithmetic /= DOT_SPEED * (2 if tile == 1 and c.cpu.dot_depth == 4 else 1)
    memory = size.positions * size.channels * size.filters * itemsize / c.cpu.memory_bytes_per_cycle
    # Each pass of a transform takes a cycle or two for a vector, and much longer for lanes that lie apart.
    [image], output = c.accesses([conv.image]), c.output()
    apart = [min(map(a.stride, axes)) > 1 for a, axes in ((image, conv.channels), (output, conv.filters))]
    per_vector = [len(conv.windows) * (1 + tile / 6) + c.lanes * scattered for scattered in apart]
    vectors = size.positions * size.tiles / c.lanes
    transforms = vectors * (size.channels * per_vector[0] + size.filters * per_vector[1]) * (tile > 1)
    return max(arithmetic, memory) + min(arithmetic, memory) / 3 + transforms


def _operand_bytes(c: Context, conv: Convolution) -> int:
    """Of a transformed input or weight."""
    return 2 if conv.in_integers else c.itemsize


def apply(c: Context, tile: int) -> None:
    conv = find_convolution(c.op)
    assert conv is not None and isinstance(conv.image.source, Tensor)
    stage, work, size = c.stage, c.cost(), _Sizes.of(conv, tile)
    padding = c.schedule[conv.image.source]
    if chains.feeds_only(c, padding, stage) and chains.only_pads(padding):
        padding.compute_inline()
    new = c.schedule.winograd(c.op.outputs[0], tile)

    across = -(-size.filters // c.lanes)
    default_tiles = _default_block(c, size, _operand_bytes(c, conv))
    counts = sorted({*tile_counts(size.tiles), default_tiles or 1, *range(6, min(size.tiles, 49), 6)})
    sizes = sorted({across, *(each for each in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64) if each < across)})
    if fused := c.choose("products_at", ("task", "root"), "task" if default_tiles else "root") == "task":
        tiles, vectors = c.choose("tiles", counts, default_tiles or size.tiles), c.choose("filters", sizes, across)
    else:
        tiles, vectors = 1, CHUNK_VECTORS

    grid, position = zip(*[stage.split(at, tile) for at, _ in conv.windows])
    numbers, filters = c.fuse([*conv.batch, *grid]), c.fuse(conv.filters)
    assert numbers is not None and filters is not None
    tile_blocks, number = stage.split(numbers, tiles)
    filter_blocks, filters = stage.split(filters, vectors * c.lanes)
    chunks = _transform_loops(
        c, [tile_blocks, filter_blocks, number], position, len(position) - 1, filters, new.outputs
    )
    task = c.share([tile_blocks, filter_blocks], work)
    assert task is not None
    if new.fallback:
        _fallback_loops(c, new.fallback, number)
        c.schedule[new.products].sum_in_blocks(BLOCK_CHANNELS)

    inputs = c.of(new.inputs[-1])
    *position_axes, number, channel = inputs.op.axis
    chunks = _transform_loops(inputs, [number], position_axes, len(position) - 1, channel, new.inputs[:-1])
    if fused:
        c.schedule[new.products].compute_at(stage, task)
    if fused and vectors == across:
        inputs.stage.compute_at(stage, task)
    else:
        inputs.stage.parallel(number)
        inputs.stage.parallel(chunks)


def _fallback_loops(c: Context, fallback: Fallback, tile: Axis) -> None:
    """Threads find the peaks a line at a time. Uneven tiles are rare, so their code is small rather than fast."""
    peaks = c.of(fallback.peaks)
    peaks.split_at_divisions()
    *lines, along = peaks.spatial
    if volume(lines) < 2 * c.threads:
        lines.append(peaks.stage.split(along, CHUNK_VECTORS * c.lanes)[0])
    rows.vectorize_inner(peaks, keep=peaks.share(lines, peaks.cost()))
    if not peaks.stage.kinds:  # Unmarked, it would be scheduled a second time.
        peaks.order(*peaks.reducing, peaks.spatial[-1])
        peaks.stage.vectorize(peaks.spatial[-1])

    for tensor in (fallback.uneven, fallback.direct):
        c.schedule[tensor].compute_at(c.stage, tile)
    direct = c.of(fallback.direct)
    *places, filters = direct.op.axis
    vectors, lanes = direct.stage.split(filters, DIRECT_VECTORS * c.lanes)
    direct.order(vectors, *places[1:], *direct.op.reduce_axis, lanes)
    direct.stage.vectorize(lanes)


def _transform_loops(
    c: Context, outer: list[Axis], position: Sequence[Axis], along: int, last: Axis, earlier: Sequence[Tensor] = ()
) -> Axis:
    """Schedule the pass along `position[along]`, with the `earlier` passes inside its loop over chunks of `last`."""
    stage: Stage = c.stage
    chunks, last = stage.split(last, CHUNK_VECTORS * c.lanes)
    vectors, lanes = stage.split(last, c.lanes)
    others = [axis for axis in position if axis is not position[along]]
    c.order(*outer, chunks, *others, vectors, position[along], lanes)
    stage.unroll(position[along])
    stage.vectorize(lanes)
    for number, tensor in enumerate(earlier):
        before = c.of(tensor)
        before.stage.compute_at(stage, chunks)
        _transform_loops(before, [before.op.axis[0]], before.op.axis[1:-1], number, before.op.axis[-1])
    return chunks


def _default_block(c: Context, size: _Sizes, itemsize: int) -> int:
    """The tiles in a task that takes all filters, or 0 if such tasks would be too small or too few."""
    tile_bytes = size.positions * (size.channels * itemsize + size.filters * c.itemsize)
    weight_bytes = size.positions * size.channels * size.filters * itemsize
    # A task's tiles stay in the second cache, but must be enough to repay fetching all the weights.
    least = 12 if weight_bytes <= c.cpu.l3 // 8 else 24
    tiles = max(min(c.cpu.l2 // 2 // tile_bytes // 6 * 6, 48), least)
    rounds = max(round(size.tiles / tiles / c.threads), 1)
    if rounds < 4:
        tiles = -(-size.tiles // (rounds * c.threads))
    return tiles if tiles >= least * 3 // 4 and weight_bytes <= c.cpu.l3 // 2 else 0
