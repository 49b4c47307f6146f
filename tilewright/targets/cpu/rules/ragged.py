"""Reductions whose range comes from data: sparse products, embedding bags, ragged batches.

Each row has a range of its own, so rows cannot share a vector. Vectors run along the columns that the result has for
each row, and if it has none, along the range.
"""

from __future__ import annotations

from tilewright.targets.context import volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context

MOST_VECTORS = 8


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
        if (width := c.choose("lanes", widths, c.lanes * row_rule.reduces_in_lanes(c))) > 1:
            stage.vectorize(stage.split(c.reducing[-1], width)[1])
    if not stage.attachment:
        c.share(outer[: len(rows) + (outer[:1] != rows[:1])], work)
