"""Chains of stencils, such as the two passes of a blur, or several steps of a diffusion.

One at a time, each stage would go through memory. So a task takes a strip of the last one, and computes the part of
the earlier ones that it needs, which stays in the cache:

    parallel for each strip of rows, and each block of columns:
        for each few rows of the strip:
            the new rows of each earlier stage      a sliding window, in folded storage
            those rows of the last stage

The tuner may instead compute the whole strip of each stage in turn, inline the first, or fuse fewer or more stages.
"""

from __future__ import annotations

from tilewright.relay_like.patterns import reduced_reads, slides
from tilewright.schedule import Stage
from tilewright.schedule.lowering.regions import unclamped
from tilewright.targets import chains
from tilewright.targets.context import tile_counts, volume
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.expr import Axis
from tilewright.te.nodes import Load
from tilewright.te.tensor import ComputeOp, PlaceholderOp

MAX_FUSED = 8  # Earlier stages. The window of each is as high as all the later ones' together.
USUAL_FUSED = 3
BLOCK_VECTORS = 16
STRIP = 50  # Rows.
MAX_TAPS = 128
MAX_UNROLLED_TAPS = 25


def earlier_stages(c: Context) -> list[Stage]:
    """Those that can join the stage's loops, the last first. There are none unless a stencil reads a stencil."""
    chain = [c.stage]
    if c.stage.attachment or c.stage.relations or not _is_light(c.op):
        return []
    for stage in reversed(c.schedule.stages):
        readers = c.schedule.readers(stage) if stage not in chain and chains.is_unplaced(stage) else []
        if readers and len(chain) <= MAX_FUSED and all(reader in chain for reader in readers):
            reads = [(r.op, read) for r in readers for read in r.op.reads if read.source in stage.op.outputs]
            chain += [stage] * (_is_light(stage.op) and all(_shifts(op, read) for op, read in reads))
    fused = [stage for stage in chain[1:] if any(_spread(stage.op, tensor) for tensor in stage.op.inputs)]
    is_chain = any(_spread(r.op, stage.op.outputs[0]) for stage in fused for r in c.schedule.readers(stage))
    return chain[1:] if is_chain else []


def _is_light(op: ComputeOp) -> bool:
    """Whether it reduces over nothing but a window."""
    spatial = {axis.var for axis in op.axis}
    windowed = [any(slides(op, read)) for read in reduced_reads(op) if read.free & spatial]
    return all(windowed) and volume(op.reduce_axis) <= MAX_TAPS


def _shifts(op: ComputeOp, read: Load) -> bool:
    """Whether it reads near its own position."""
    taps = {axis.var for axis in op.reduce_axis}
    distances = [unclamped(i, dim) - axis.value for i, dim, axis in zip(read.indices, read.source.dims, op.axis)]
    return len(read.indices) == len(op.axis) and all(x.free <= taps and not x.opaque for x in distances)


def _spread(op: ComputeOp, tensor: object) -> list[int]:
    """The dimensions along which one element of `op` reads several of a tensor's."""
    reads = [read for read in op.reads if read.source is tensor]
    if not reads or not all(_shifts(op, read) for read in reads):
        return []
    columns = enumerate(zip(*(read.indices for read in reads)))
    return [n for n, indices in columns if len(set(indices)) > 1 or any(slides(op, read)[n] for read in reads)]


def apply(c: Context, earlier: list[Stage]) -> bool:
    """False if the tuner would rather not fuse them."""
    fits = c.op.outputs[0].nbytes * 3 <= c.cpu.l2
    earlier = earlier[: c.choose("fused", range(len(earlier) + 1), 0 if fits else USUAL_FUSED)]
    pairs = [(r.op, stage.op.outputs[0]) for stage in earlier for r in c.schedule.readers(stage)]
    spread = sorted({n for op, tensor in pairs for n in _spread(op, tensor) if c.op.axis[n] in c.spatial})
    if not spread:
        return False
    row, work = c.op.axis[spread[0]], sum(c.of(stage).cost() for stage in (c.stage, *earlier))
    outer, inner = c.spatial[: c.spatial.index(row)], c.spatial[c.spatial.index(row) + 1 :]
    if earlier[-1].op.reduction is None and c.choose("first", ("stored", "inline"), "stored") == "inline":
        earlier.pop().compute_inline()

    sliding = bool(inner) and c.choose("window", ("sliding", "strip"), "sliding") == "sliding"
    # Narrow blocks keep each window in the nearest cache. The CPU's prefetcher cannot follow them, so ours must.
    blocks, width, pixel = [], 0, volume(inner[1:])
    if inner and volume(inner) >= 64 * c.lanes and volume(inner[:1]) >= 8 * c.lanes:
        width = c.choose("block_vectors", (0, 8, 16, 32, 64, 128), BLOCK_VECTORS * (len(earlier) < USUAL_FUSED))
    if width:
        block, inner[0] = c.stage.split(inner[0], max(width // pixel, 1) * c.lanes)
        blocks = [block]
    height = volume([row])
    usual = STRIP if width else max(height // (4 * c.threads), 32) if sliding else 32 if inner else c.cpu.l1 // 32
    strips, row = c.stage.split(row, c.choose("strip", sorted({*tile_counts(height), min(usual, height)}), usual))
    outer += [strips, *blocks]
    if sliding and (step := c.choose("step", (1, 2, 4, 8), 1)) > 1:
        row, lines = c.stage.split(row, step)
        inner.insert(0, lines)
    c.order(*outer, row, *inner, *c.reducing)
    task = c.share(outer, work)
    assert task is not None
    ahead = c.choose("blocks_ahead", (0, 1, 2), 2) * width if width else 0
    _vectorize(c, inner or [row], ahead)
    for stage in earlier:
        stage.compute_at(c.stage, row if sliding else task)
        if sliding:
            stage.store_at(c.stage, task)
        _vectorize(c.of(stage), c.of(stage).spatial[-len(inner) :], ahead)
    return True


def _vectorize(c: Context, axes: list[Axis], ahead: int) -> None:
    """Along the last of these loops. If that is short, as the colours of a pixel are, the one before joins it.

    What the stage reads from memory or writes to it is prefetched so many vectors `ahead`.
    """
    taps, vector = c.reducing, axes[-1]
    if len(axes) > 1 and volume([vector]) < c.lanes:
        c.order(*axes[-2:], *taps)
        vector = c.stage.fuse(*axes[-2:])
    if taps or ahead:
        count = c.choose("vectors", (1, 2, 4, 8), 4 if taps else 1)
        steps, vector = c.stage.split(vector, count * c.lanes)
        c.order(*taps, vector)
        moving = [
            x.tensor for x in c.accesses(c.op.reads) if isinstance(x.tensor.op, PlaceholderOp) and x.moves_with(steps)
        ]
        for tensor in dict.fromkeys([*moving, *c.op.outputs * (not c.stage.attachment)]) if ahead else ():
            c.stage.prefetch(tensor, steps, ahead // count)
    for axis in taps if volume(taps) <= MAX_UNROLLED_TAPS and not any(x.extent.terms for x in taps) else ():
        c.stage.unroll(axis)
    c.stage.vectorize(vector)
