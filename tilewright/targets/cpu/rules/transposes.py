"""Stages that read along one axis and write along another: transposes, changes of layout, and packing.

They go in square tiles, which code generation turns around in registers.
"""

from __future__ import annotations

from tilewright import dtypes
from tilewright.targets.context import Access, volume
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.llvm_ir.expressions import NEAR
from tilewright.te.expr import Axis


def sides(c: Context) -> tuple[list[Axis], list[Axis]] | None:
    """The loops down a tile and across it, or None if the stage is not of this kind."""
    if c.reducing or len(c.spatial) < 2 or c.stage.kinds or any(map(c.stage.attached_at, c.stage.leaves)):
        return None
    reads = [read for read in c.accesses(c.op.reads) if dtypes.itemsize(read.tensor.dtype) == 4]
    apart = [read for read in reads if read.stride(c.spatial[-1]) > NEAR and not read.offset.opaque]
    read = max(apart, key=lambda each: each.tensor.nbytes, default=None)
    if read is None or not (down := _run(read, c.spatial[:-1])):
        return None
    both = list(filter(read.moves_with, _run(c.output(), [axis for axis in c.spatial if axis not in down])))
    across = _run(read, both, read.stride(c.spatial[-1])) or c.spatial[-1:]
    if volume(down) * volume(across) < 4 * c.lanes or any(axis.extent.terms for axis in (*down[1:], *across[1:])):
        return None
    return (across, down) if volume(across) < c.lanes // 2 else (down, across)  # Vectors take the longer one.


def tile(c: Context) -> list[Axis] | None:
    """Returns the loops that threads may share, or None if the stage is not of this kind."""
    if (found := sides(c)) is None:
        return None
    stage, (down, across) = c.stage, found
    c.order(*down, *across)
    rows, columns = stage.fuse(*down), stage.fuse(*across)
    outer = [axis for axis in c.spatial if axis not in (rows, columns)]
    row_tiles, rows = stage.split(rows, c.lanes)
    column_tiles, columns = stage.split(columns, c.lanes)
    # A few tiles take the lines that they share while those are in the nearest cache.
    blocks, row_tiles = stage.split(
        row_tiles, c.choose("tiles_down", (1, 2, 4, 8), 8 if volume(down) <= 16 * c.lanes else 1)
    )
    c.order(*outer, blocks, column_tiles, row_tiles, rows, columns)
    stage.unroll(rows)
    stage.vectorize(columns)
    return [*outer, blocks, *[column_tiles] * (volume([*outer, blocks]) < 4 * c.threads)]


def _run(access: Access, axes: list[Axis], step: float = 1) -> list[Axis]:
    """Those of the loops that together walk the tensor by even steps, outermost first."""
    run: list[Axis] = []
    for axis in reversed(axes):
        if access.stride(axis) == step * volume(run):
            run.insert(0, axis)
        elif run:
            break
    return run
