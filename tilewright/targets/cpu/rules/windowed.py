"""Windows whose lanes never mix: depthwise convolution and pooling.

A register tile is a few neighbouring windows by a few vectors of the last axis. The taps along the row are
unrolled with it, so a value that several windows cover is loaded once.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reduced_reads, reuses_elements, slides
from tilewright.schedule import Stage
from tilewright.schedule.constants import is_constant
from tilewright.targets import chains
from tilewright.targets.context import Access, estimate, tile_counts, volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules import winograd
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.index import product

MAX_UNROLLED_TAPS = 11
LONG_WINDOW = 16
MIN_STRIP = 10  # Lines. Shorter strips compute too much twice.


def match(c: Context) -> bool:
    if len(c.spatial) < 2 or not c.operands() or not any(any(slides(c.op, read)) for read in reduced_reads(c.op)):
        return False
    image = _image(c)
    if volume(c.reducing) >= LONG_WINDOW and volume(c.stage.leaves) <= 2 * estimate(product(image.tensor.dims)):
        return False  # Windows that hardly overlap, such as the parts of a long sum, have no loads to share.
    # If the last axis is scattered but a long reduction axis is not, vectors do better along that.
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
    tiles = [
        (w, v)
        for w in range(1, min(length, c.cpu.registers // 2) + 1)
        for v in range(1, min(across, 4) + 1)
        if w * v <= spare
    ]
    windows, vectors = c.choose(
        "tile",
        [t for t in tiles if 3 * t[0] * t[1] >= max(w * v for w, v in tiles)],
        _default_tile(tiles, length, across),
    )
    padding, source = _feeders(c, image)
    place = "root"
    if padding is not None:
        # Testing each tile against the border costs less than a copy. Other work would be repeated for every tap.
        places = ("task", "root") if padding.op.reduction else ("inline", "task", "root")
        place = c.choose("padding_at", places, "inline" if chains.only_pads(padding) else "task")
    if not outer or (padding is not None and place == "root"):
        source = None
    strip = None if source is None else _default_strip(c, source)
    if source is not None and c.choose("source_at", ("task", "root"), "task" if strip else "root") == "root":
        source = None
    if source is not None and strip:
        lines, channels = strip
    else:
        # A task takes whole pixels, unless lines are too few for the threads.
        lines = 1 if place == "inline" else 4
        channels = max(across * volume(outer) // (lines * 2 * c.threads), 1)

    row_steps, tile_windows = stage.split(row, windows)
    last_steps, tile_lanes = stage.split(last, vectors * c.lanes)
    if outer:
        outer[-1], within = stage.split(outer[-1], c.choose("lines", tile_counts(volume(outer[-1:])), lines))
        sizes = [size for size in (2, 3, 4, 6, 8, 12, 16, 24) if size % vectors == 0 and size < across]
        block, last_steps = stage.split(last_steps, -(-c.choose("channels", [*sizes, across], channels) // vectors))
        outer, inner = [*outer, block], [within, row_steps, last_steps]
    else:
        outer, inner = [row_steps], [last_steps]
    if len(inner) > 1 and c.choose("innermost", ("vectors", "windows"), "vectors") == "windows":
        inner[-2:] = reversed(inner[-2:])
    c.order(*outer, *inner, *taps, tile_windows, tile_lanes)
    for operand in c.operands():
        plain = not operand.original.children and c.reads_once(operand.tensor)
        if plain and operand.stride(tile_lanes) > 1 and is_constant(c.schedule[operand.tensor]):
            c.schedule.pack(operand.tensor, stage)
    task = c.share(outer, work + (c.of(source).cost() if source else 0))

    fixed = [axis for axis in taps if axis.extent.value is not None]
    depths = [depth for depth in range(len(fixed) + 1) if volume(fixed[len(fixed) - depth :]) <= MAX_UNROLLED_TAPS]
    for axis in fixed[len(fixed) - c.choose("unrolled_taps", depths, 1) :]:
        stage.unroll(axis)
    stage.unroll(tile_windows)
    stage.vectorize(tile_lanes)

    if padding is not None and place == "inline":
        padding.compute_inline()
    elif padding is not None and place == "task" and task is not None:
        padding.compute_at(stage, task)
        row_rule.vectorize_inner(c.of(padding))
    if source is not None and task is not None:
        chains.attach(c, [source], task, most_work=1.5)


def _feeders(c: Context, image: Access) -> tuple[Stage | None, Stage | None]:
    """The light stage that makes the image, and the contraction before that, as far as nothing else reads them."""
    reader, padding, stages = c.stage, None, [c.schedule[image.tensor]]
    if chains.feeds_only(c, stages[0], reader) and not reuses_elements(stages[0].op):
        reader = padding = stages[0]
        stages = [c.schedule[tensor] for tensor in padding.op.inputs]
    return padding, next((s for s in stages if chains.feeds_only(c, s, reader) and reuses_elements(s.op)), None)


def _default_strip(c: Context, source: Stage) -> tuple[int, int] | None:
    """The lines and the vectors of channels in a task that computes its own image, which should stay in the cache.

    Strips overlap by the window's height, and that is computed twice. So tasks take few channels, and long strips.
    None if that leaves threads without a task, or if Winograd's method, which needs loops of its own, saves more.
    """
    if winograd.tile_options(c.of(source))[1] > 1:
        return None
    *_, lines, row, last = c.spatial
    across, count = -(-volume([last]) // c.lanes), volume([lines])
    vectors = next((size for size in (2, 3) if across % size == 0), 2)
    others = volume(c.spatial) // volume([lines, row, last])
    image_bytes = volume(source.op.axis) // (others * volume([last])) * vectors * c.cpu.vector_bytes
    blocks = others * -(-across // vectors)
    strips = min(max(-(-image_bytes // (c.cpu.l2 // 3)), -(-2 * c.threads // blocks)), max(count // MIN_STRIP, 1))
    return (-(-count // strips), vectors) if blocks * strips >= 2 * c.threads else None


def _default_tile(tiles: list[tuple[int, int]], length: int, across: int) -> tuple[int, int]:
    """The tile that needs the fewest loads of weights and halo, with enough accumulators to hide their latency.

    It is one vector wide if the row is long enough to fill it, since only neighbouring windows share their loads.
    """

    def cost(tile: tuple[int, int]) -> float:
        windows, vectors = tile
        return -(-length // windows) * -(-across // vectors) * (max(windows * vectors, 8) + 2 * vectors + 1)

    return min((tile for tile in tiles if tile[1] == 1 or length < 4), key=cost)
