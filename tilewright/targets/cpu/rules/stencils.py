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
from tilewright.te.tensor import ComputeOp

MAX_FUSED = 8  # Earlier stages. The window of each is as high as all the later ones' together.
USUAL_FUSED = 3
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
    if inner and volume(inner[:1]) >= 64 * c.lanes:
        # A window of each stage should stay in the L2 cache, and whole lines suit the prefetchers.
        line_bytes = volume(inner) * c.itemsize * 8 * (len(earlier) + 1)
        parts = c.choose("column_blocks", (1, 2, 3, 4, 6, 8, 12, 16), -(-line_bytes // (c.cpu.l2 // 2)))
        if parts > 1:
            blocks, inner[0] = c.stage.split(inner[0], -(-volume(inner[:1]) // (parts * c.lanes)) * c.lanes)
            outer.append(blocks)
    height = volume([row])
    usual = max(height // (4 * c.threads), 32) if sliding else 32 if inner else c.cpu.l1 // (8 * c.itemsize)
    strips, row = c.stage.split(row, c.choose("strip", sorted({*tile_counts(height), min(usual, height)}), usual))
    outer.append(strips)
    if sliding and (step := c.choose("step", (1, 2, 4, 8), 1)) > 1:
        row, lines = c.stage.split(row, step)
        inner.insert(0, lines)
    c.order(*outer, row, *inner, *c.reducing)
    task = c.share(outer, work)
    assert task is not None
    _vectorize(c, (inner or [row])[-1])
    for stage in earlier:
        stage.compute_at(c.stage, row if sliding else task)
        if sliding:
            stage.store_at(c.stage, task)
        _vectorize(c.of(stage), c.of(stage).spatial[-1])
    return True


def _vectorize(c: Context, vector: Axis) -> None:
    taps = c.reducing
    if taps:
        vector = c.stage.split(vector, c.choose("vectors", (1, 2, 4, 8), 4) * c.lanes)[1]
        c.order(*taps, vector)
    for axis in taps if volume(taps) <= MAX_UNROLLED_TAPS and not any(x.extent.terms for x in taps) else ():
        c.stage.unroll(axis)
    c.stage.vectorize(vector)
