"""Weights that are packed before the tile is chosen, in panels whose width follows from the CPU and the columns.

Then every variant of a kernel reads the same copy, whatever its tile and blocks. So can a table of embeddings that is
also the weights of a product, which the graph stores in that very form. Quantised weights take their scales along.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright import dtypes
from tilewright.relay_like.planning.shape_buckets import SHARES_WEIGHTS
from tilewright.targets.context import volume
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.te.index import Compound


def are_wanted(c: Context, gemm: GemmView) -> bool:
    reads = [operand.original for operand in (gemm.b, *gemm.b_scales)]
    plain = all(not read.children and c.reads_once(read.source) for read in reads)
    if not (gemm.has_weights and plain and c.op.reduction):
        return False
    unpacks = dtypes.is_float(c.op.reduction.dtype) and not dtypes.is_float(gemm.b.tensor.dtype)
    return unpacks or is_stored_so(c, gemm) or SHARES_WEIGHTS in c.schedule.notes


def is_stored_so(c: Context, gemm: GemmView) -> bool:
    last = gemm.b.original.indices[-1].atom
    return isinstance(last, Compound) and last.op == "%" and last.right == c.cpu.panel_width


def width(c: Context, gemm: GemmView) -> int:
    """Where the registers allow tiles of 8 rows by 3 vectors, those fit more numbers of rows than 6 by 4 do."""
    full, columns = c.cpu.panel_width * 4 // c.itemsize, volume(gemm.columns)
    narrower = full > 3 * c.lanes and columns % (3 * c.lanes) == 0 and not is_stored_so(c, gemm)
    return 3 * c.lanes if narrower else min(full, -(-columns // c.lanes) * c.lanes)


def pack(c: Context, gemm: GemmView) -> tuple[GemmView, int]:
    """The view after packing, with one loop for all columns, and the width of a panel."""
    stage, size = c.stage, width(c, gemm)
    columns = c.fuse(gemm.columns)
    assert columns is not None
    panels, within = stage.split(columns, size, tail="pad")
    steps = gemm.steps(c)
    c.order(*gemm.batch, panels, *steps, within)
    tensors = []
    for operand in c.accesses(each.original for each in (gemm.b, *gemm.b_scales)):
        moving = [axis for axis in (panels, *steps, within) if operand.moves_with(axis)]
        in_order = all(operand.stride(axis) == volume(moving[n + 1 :]) for n, axis in enumerate(moving))
        is_whole = volume(moving) * volume(gemm.batch) == operand.tensor.nbytes // dtypes.itemsize(operand.tensor.dtype)
        tensors.append(operand.tensor if in_order and is_whole else c.schedule.pack(operand.tensor, stage))
    c.order(panels, within)
    columns = stage.fuse(panels, within)
    [b] = c.accesses(read for read in c.op.reads if read.source is tensors[0])
    return replace(gemm, b=b, columns=[columns]), size
