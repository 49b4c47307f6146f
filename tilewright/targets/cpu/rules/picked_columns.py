"""Sums of columns that data picks, as when all channels of an image are sampled at the same points.

Along the points a vector would have to gather. So vectors run down the columns, in a packed copy of as many rows as
they have lanes, and each tile of results is transposed in registers.
"""

from __future__ import annotations

from tilewright.schedule.constants import is_constant
from tilewright.targets.context import Access, estimate, volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context
from tilewright.te.expr import Axis
from tilewright.te.index import product

MIN_ROWS = 3  # With fewer, gathering costs no more.


def match(c: Context) -> tuple[Access, Axis, Axis] | None:
    """The read of the table, and the loops over its rows and over the points."""
    if not c.reducing or len(c.spatial) != 2 or c.stage.attachment or c.stage.relations or c.stage.scan:
        return None
    (rows, points), steps = c.spatial, {axis.var for axis in c.reducing}
    tables = [read for read in c.operands() if read.moves_with(rows)]
    if len(tables) != 1 or volume([rows]) < MIN_ROWS or not c.reads_once(tables[0].tensor):
        return None
    [table] = tables
    picks = frozenset().union(*[index.free for index in table.indices if index.opaque])
    plain = frozenset().union(*[index.free for index in table.indices if not index.opaque])
    if points.var not in picks - plain or rows.var in picks or steps & plain:
        return None
    # The copy takes all of the table, which is repaid only if much of that is read.
    reads_much = volume([rows, points, *c.reducing]) * 4 >= estimate(product(table.tensor.dims))
    return (table, rows, points) if c.choose("vectors_down", (False, True), reads_much) else None


def apply(c: Context, table: Access, rows: Axis, points: Axis) -> None:
    stage, work = c.stage, c.cost()
    blocks, lanes = stage.split(rows, min(c.lanes, 1 << (volume([rows]) - 1).bit_length()), tail="pad")
    tiles, tile = stage.split(points, min(c.lanes, c.cpu.registers // 2))
    c.order(blocks, tiles, *c.reducing, tile, lanes)
    packed = c.schedule.pack(table.tensor, stage)
    # A copy that several threads read has to travel between their caches, which can take longer than the sums.
    is_private = c.choose("pack_at", ("task", "root"), "task" if volume([blocks]) >= c.threads else "root") == "task"
    task = c.share([blocks] if is_private else [blocks, tiles], work)
    stage.unroll(tile)
    stage.vectorize(lanes)
    if is_private and task is not None and not is_constant(c.schedule[packed]):
        c.schedule[packed].compute_at(stage, task)
        row_rule.vectorize_inner(c.of(packed))
