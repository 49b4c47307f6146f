"""Windows whose lanes never mix: depthwise convolution and pooling.

A register tile is a few neighbouring windows by a few vectors of the last axis. The taps along the row are
unrolled with it, so a value that several windows cover is loaded once. The padded copy is made a block at a time.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reduced_reads, slides
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context, tile_counts, volume

MAX_UNROLLED_TAPS = 11


def match(c: Context) -> bool:
    return len(c.spatial) >= 2 and any(any(slides(c.op, read)) for read in reduced_reads(c.op))


def apply(c: Context) -> None:
    stage, work = c.stage, c.cost()
    *outer, row, last = c.spatial
    image = max(c.operands(), key=lambda operand: sum(map(operand.moves_with, c.spatial)))
    taps = sorted(c.reducing, key=lambda axis: -image.stride(axis))

    length, across = volume([row]), -(-volume([last]) // c.lanes)
    spare = c.cpu.registers - 4
    tiles = [(w, v) for w in range(1, min(length, 8) + 1) for v in range(1, min(across, 4) + 1) if w * v <= spare]
    windows, vectors = c.choose(
        "tile",
        [t for t in tiles if 3 * t[0] * t[1] >= max(w * v for w, v in tiles)],
        _default_tile(tiles, length, across),
    )
    row_steps, tile_windows = stage.split(row, windows)
    last_steps, tile_lanes = stage.split(last, vectors * c.lanes)
    lines = []
    if outer:
        # A block of lines should fit the second cache, but the more blocks, the more of their halo is copied twice.
        count, line_bytes = volume(outer[-1:]), max(image.stride(outer[-1]), 1) * c.itemsize
        blocks = max(count * line_bytes / (c.cpu.l2 / 4), c.threads / volume(outer[:-1]), 1)
        blocks = -(-min(blocks, count) // c.threads) * c.threads
        outer[-1], within = stage.split(
            outer[-1], c.choose("lines", tile_counts(count), max(int(-(-count // blocks)), 1))
        )
        lines.append(within)
    else:
        outer, row_steps = [row_steps], None
    inner = [last_steps] if row_steps is None else [row_steps, last_steps]
    if len(inner) > 1 and c.choose("innermost", ("vectors", "windows"), "vectors") == "windows":
        inner.reverse()
    c.order(*outer, *lines, *inner, *taps, tile_windows, tile_lanes)
    task = c.share(outer, work)

    fixed = [axis for axis in taps if axis.extent.value is not None]
    depths = [depth for depth in range(len(fixed) + 1) if volume(fixed[len(fixed) - depth :]) <= MAX_UNROLLED_TAPS]
    for axis in fixed[len(fixed) - c.choose("unrolled_taps", depths, 1) :]:
        stage.unroll(axis)
    stage.unroll(tile_windows)
    stage.vectorize(tile_lanes)

    producer = c.schedule[image.tensor]
    if task is not None and row_rule.can_follow(c, producer):
        place = c.choose(
            "padding_at", ("task", "root", "inline") if producer.op.reduction is None else ("task", "root"), "task"
        )
        if place == "inline":
            producer.compute_inline()
        elif place == "task":
            producer.compute_at(stage, task)
            row_rule.vectorize_inner(c.of(producer))


def _default_tile(tiles: list[tuple[int, int]], length: int, across: int) -> tuple[int, int]:
    """The tile that needs the fewest loads of weights and halo, with enough accumulators to hide their latency."""

    def cost(tile: tuple[int, int]) -> float:
        windows, vectors = tile
        return -(-length // windows) * -(-across // vectors) * (max(windows * vectors, 8) + 2 * vectors + 1)

    return min(tiles, key=cost)
