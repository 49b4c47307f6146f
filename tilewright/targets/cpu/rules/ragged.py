"""Reductions whose range or weights come from data: sparse products, embedding bags, ragged batches, experts.

Each row has a range of its own, so rows cannot share a vector. Vectors run along the columns that the result has for
each row, and if it has none, along the range.
"""

from __future__ import annotations

from tilewright.schedule.grouping import find_picked_product
from tilewright.targets.context import estimate, volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context

MOST_VECTORS = 8
MIN_GROUP = 3  # Rows for each choice, on average.


def apply(c: Context) -> None:
    stage, work, rows = c.stage, c.cost(), c.ragged_rows
    columns = [axis for axis in c.spatial if axis not in rows]
    if columns:
        across = -(-volume(columns[-1:]) // c.lanes)
        vectors = c.choose("vectors", range(1, min(across, MOST_VECTORS) + 1), -(-across // -(-across // MOST_VECTORS)))
        tiles, lanes = stage.split(columns[-1], vectors * c.lanes)
        # With the columns outermost, a narrower part of the operand that they come from has to stay in the cache.
        by_rows = volume([tiles]) == 1 or c.choose("outermost", ("rows", "columns"), "rows") == "rows"
        outer = [*rows, *columns[:-1], tiles] if by_rows else [tiles, *rows, *columns[:-1]]
        c.order(*outer, *c.reducing, lanes)
        stage.vectorize(lanes)
    else:
        outer = rows
        c.order(*outer, *c.reducing)
        widths = (1,) if stage.order_matters else (1, c.lanes, 2 * c.lanes)
        in_vectors = row_rule.reduces_in_lanes(c) or c.cpu.vector_bytes == 64  # Narrower gathers are no gain.
        if (width := c.choose("lanes", widths, c.lanes * in_vectors)) > 1:
            stage.vectorize(stage.split(c.reducing[-1], width, tail="mask")[1])
    if not stage.attachment:
        c.share(outer[: len(rows) + (outer[:1] != rows[:1])], work)


def offer_groups(c: Context) -> None:
    """Rows that pick the same weights can share their loads, if there are enough of them to fill a register tile."""
    if c.stage.attachment or c.stage.relations or (found := find_picked_product(c.op)) is None:
        return
    if all(axis.var not in found.pick.free for axis in [x for x in found.rows if x.extent != 1][-1:]):
        return  # Neighbouring rows share their weights as it is, as those of a group do.
    each = volume(found.rows) / estimate(found.choices)
    if each < 2 or volume(found.columns) < c.lanes or volume(c.reducing) < c.lanes:
        return
    # Half a group is wasted for each choice.
    usual = 0 if each < MIN_GROUP else 3 if each < 8 else 6 if each < 200 else 24
    if size := c.choose("group", (0, 2, 3, 4, 6, 12, 24, 48), usual):
        c.schedule.group_rows(c.op.outputs[0], size)
