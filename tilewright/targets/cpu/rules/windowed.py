"""Windows whose lanes never mix: depthwise convolution and pooling.

A register tile is a few neighbouring windows by a few vectors of the last axis. The taps along the row are
unrolled with it, so a value that several windows cover is loaded once.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.relay_like.patterns import reduced_reads, slides
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Access, Context, tile_counts, volume
from tilewright.te.nodes import Call, Node, Reduce, walk

MAX_UNROLLED_TAPS = 11


def match(c: Context) -> bool:
    if len(c.spatial) < 2 or not c.operands() or not any(any(slides(c.op, read)) for read in reduced_reads(c.op)):
        return False
    # If the last axis is scattered but a long reduction axis is not, vectors do better along that.
    image = _image(c)
    return image.stride(c.spatial[-1]) <= 2 or not any(
        image.stride(a) == 1 and volume([a]) >= c.lanes for a in c.reducing
    )


def _image(c: Context) -> Access:
    return max(c.operands(), key=lambda operand: sum(map(operand.moves_with, c.spatial)))


def apply(c: Context) -> None:
    stage, work = c.stage, c.cost()
    *outer, row, last = c.spatial
    image = _image(c)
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
    producer, place = c.schedule[image.tensor], "root"
    if row_rule.can_follow(c, producer):
        # Testing each load against the border costs less than a copy. Other work would be repeated for every tap.
        places = ("task", "root") if producer.op.reduction else ("inline", "task", "root")
        place = c.choose("padding_at", places, "inline" if _only_pads(producer.op.body) else "task")
    inlined = place == "inline"
    if outer:
        count = volume(outer[-1:])
        outer[-1], within = stage.split(outer[-1], c.choose("lines", tile_counts(count), 1 if inlined else 4))
        lines, inner = [within], [row_steps, last_steps]
    else:
        outer, lines, inner = [row_steps], [], [last_steps]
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

    if inlined:
        producer.compute_inline()
    elif place == "task" and task is not None:
        producer.compute_at(stage, task)
        row_rule.vectorize_inner(c.of(producer))


def _only_pads(body: Sequence[Node]) -> bool:
    work = [node for node in walk(body) if isinstance(node, Call | Reduce)]
    return all(isinstance(node, Call) and node.op in ("select", "and", "or", "not") for node in work)


def _default_tile(tiles: list[tuple[int, int]], length: int, across: int) -> tuple[int, int]:
    """The tile that needs the fewest loads of weights and halo, with enough accumulators to hide their latency.

    It is one vector wide if the row is long enough to fill it, since each vector tests for the border anew.
    """

    def cost(tile: tuple[int, int]) -> float:
        windows, vectors = tile
        return -(-length // windows) * -(-across // vectors) * (max(windows * vectors, 8) + 2 * vectors + 1)

    return min((tile for tile in tiles if tile[1] == 1 or length < 4), key=cost)
