"""Products with too few columns to fill a vector, such as a convolution to three colours.

If A is contiguous along the sum, the vectors run along that. A register tile is then a few rows by all the columns,
with a vector of partial sums for each pair.
"""

from __future__ import annotations

from tilewright.schedule.constants import is_constant
from tilewright.schedule.contractions import find_plain_contraction
from tilewright.targets import chains
from tilewright.targets.context import volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context


def apply(c: Context) -> bool:
    """False if the stage is not of this kind."""
    stage, found = c.stage, find_plain_contraction(c.op)
    if found is None or found.left.dtype != "float32" or stage.attachment or found.left is found.right:
        return False
    a, b = sorted(c.accesses([found.left, found.right]), key=lambda x: -volume(filter(x.moves_with, c.spatial)))
    rows, columns = ([x for x in c.spatial if p.moves_with(x) and not q.moves_with(x)] for p, q in ((a, b), (b, a)))
    along = next((axis for axis in c.reducing if a.stride(axis) == 1), None)
    if along is None or not rows or volume([along]) < c.lanes or any(axis.extent.terms for axis in columns):
        return False
    is_packable = c.reads_once(b.tensor) and (is_constant(c.schedule[b.tensor]) or volume(rows) >= 4 * c.lanes)
    if not 1 < volume(columns) <= c.lanes * 3 // 8 or not (b.stride(along) == 1 or is_packable):
        return False
    if volume(c.reducing) < 4 * c.lanes or c.choose("vectors_along", ("sum", "result"), "sum") == "result":
        return False

    work, fitting = c.cost(), (c.cpu.registers - 1) // volume(columns) - 1
    heights = [height for height in (1, 2, 4, 8) if height == 1 or height <= min(fitting, volume(rows[-1:]))]
    if volume(c.spatial) // volume(columns) <= heights[-1] and b.stride(along) == 1 and row_rule.share_the_sum(c, work):
        return True
    others = [axis for axis in c.spatial if axis not in (*columns, rows[-1])]
    tiles, tile = stage.split(rows[-1], c.choose("height", heights, heights[-1]))
    taps = sorted((axis for axis in c.reducing if axis is not along), key=a.stride, reverse=True)
    steps, lanes = stage.split(along, c.lanes)
    c.order(*others, tiles, *taps, steps, *columns, tile, lanes)
    if b.stride(along) != 1:
        c.schedule.pack(b.tensor, stage)
    is_lines = volume(others) >= 4 * c.threads
    task = c.share(others if is_lines else [*others, tiles], work)
    for axis in (*columns, tile):
        stage.unroll(axis)
    stage.vectorize(lanes)
    if chains.feeds_only(c, padding := c.schedule[a.tensor], stage) and chains.only_pads(padding) and task is not None:
        padding.compute_inline()
    return True
