"""Scans. A task takes a tile of the lanes through all the steps, so that its state stays in the nearest cache.

parallel for each tile of lanes:
    for each step:
        the stages of the cell, on the tile
        the stage that reads the scan, if it can follow step by step
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Stage
from tilewright.schedule.online_softmax import find_softmax
from tilewright.targets import chains, scans
from tilewright.targets.context import volume
from tilewright.targets.cpu.rules import rows
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.tiles import MAX_ROWS
from tilewright.te.expr import Axis

TILES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512, 1024, 4096)
MIN_ONLINE_KEYS = 1024
PRODUCT_TILE = 96  # Where the lanes are the rows of a product, and share its other operand.
SCATTERED_TILE = 4  # Lanes that do not lie side by side are taken a few at a time, to hide each other's latency.


def apply(c: Context) -> None:
    """For a scan that is computed whole, or where its reader has placed it."""
    if not c.stage.attachment:
        time = c.stage.op.scan_axis
        _tile(c, c.stage, [time], [axis for axis in c.spatial if axis is not time])
    for stage in scans.cell(c.stage):
        if not reuses_elements(stage.op):
            _vectorize(c.of(stage), stage.op.axis[0])


def apply_following(c: Context, found: scans.Following) -> None:
    """For the stage that reads it."""
    task = _tile(c, found.scan, [found.time] if found.time is not None else [], found.lanes)
    _vectorize(c, found.time, task)
    scans.place(c, found, task)


def _tile(c: Context, scan: Stage, time: Sequence[Axis], lanes: list[Axis]) -> Axis | None:
    """Returns the loop over the tiles, which has `time` directly inside it."""
    work = sum(c.of(stage).cost() for stage in scans.cell(scan))
    if lanes:
        wanted = _default_tile(c, scan, lanes)
        while len(lanes) > 1 and 2 * volume(lanes[-1:]) <= wanted:
            wanted //= volume([lanes.pop()])
        options = [size for size in TILES if size < volume(lanes[-1:])] + [volume(lanes[-1:])]
        if (size := c.choose("lanes", options, wanted)) > 1:
            lanes[-1] = c.stage.split(lanes[-1], size)[0]
    c.stage.reorder(*lanes, *time, *(axis for axis in c.stage.leaves if axis not in (*lanes, *time)))
    return c.share(lanes, work)


def _default_tile(c: Context, scan: Stage, lanes: Sequence[Axis]) -> int:
    """In all of these lanes together."""
    op, cell = scan.op, [c.of(stage) for stage in scans.cell(scan)]
    for_each_thread = -(-volume(lanes) // c.threads)
    if any(reuses_elements(each.op) for each in cell):
        return min(for_each_thread, volume(lanes[-1:]), PRODUCT_TILE)
    if len(lanes) == len(op.lanes) and all(state.ndim == op.lanes[-1] + 1 for state in op.states):
        inputs = [(each, read) for each in cell for read in each.operands() if read.tensor not in op.cell]
        if any(read.stride(each.op.axis[op.lanes[-1]]) > 1 for each, read in inputs):
            return SCATTERED_TILE
    lane_bytes = sum(tensor.nbytes for tensor in op.cell - {*op.states, *op.starts}) // volume([op.scan_axis, *lanes])
    return max(min(c.cpu.l1 // 2 // max(lane_bytes, 1), for_each_thread), c.lanes if lane_bytes < 64 else 1)


def _vectorize(c: Context, time: Axis | None, task: Axis | None = None) -> None:
    inner = [axis for axis in c.spatial if axis not in (time, task)]
    if rows.reduces_in_lanes(c):
        rows.vectorize_inner(c, keep=time if task is None else task)
    elif inner:
        rows.vectorize_inner(c, inner[-1])


def offer_online_softmax(c: Context) -> None:
    """It makes a scan of attention over many keys. That is the default once a few rows of scores overflow the cache."""
    if c.stage.attachment or c.stage.relations or volume(c.reducing) < MIN_ONLINE_KEYS or not reuses_elements(c.op):
        return
    if (found := find_softmax(c.schedule, c.stage)) is None or not found.values:
        return
    fits = 2 * MAX_ROWS * volume(c.reducing) * c.itemsize <= c.cpu.l2
    if not (block := c.choose("online_block", (0, 128, 256, 512, 1024), 0 if fits else 512)):
        return
    online = c.schedule.online_softmax(c.op.outputs[0], block)
    scores, scan = c.schedule[online.scores], c.schedule[online.scan]
    rows.vectorize_inner(c.of(scores))
    for producer in map(c.schedule.__getitem__, scores.op.inputs):
        if chains.feeds_only(c, producer, scores):
            producer.compute_at(scan, scan.op.scan_axis)
