"""Quantised weights stay small all the way to the registers, where each lane unpacks its own part of a factor."""

from __future__ import annotations

from tilewright.schedule.constants import is_constant
from tilewright.targets.context import estimate
from tilewright.targets.cuda.rules.context import Context
from tilewright.targets.cuda.rules.fetches import fetch
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.fields import WORDS
from tilewright.te.nodes import Node
from tilewright.te.tensor import Tensor


def is_quantized(c: Context, factor: Node) -> bool:
    """Whether it is floats that are worked out from constant integers."""
    reads = nodes.loads([factor])
    is_fixed = all(isinstance(x.source, Tensor) and is_constant(c.schedule[x.source]) for x in reads)
    return factor.dtype == "float32" and is_fixed and any(read.dtype in WORDS for read in reads)


def unpack_in_registers(c: Context, reader: Context, at: Axis, threads: tuple[int, int], copies: int) -> None:
    """For the stage of such a factor. Only its words, scales and zero points pass through shared memory."""
    s = c.schedule
    c.stage.set_scope("local")
    c.stage.compute_at(reader.stage, at)
    tiles = [c.of(s.cache_read(tensor, "shared", [c.stage])) for tensor in c.op.inputs if tensor.ndim > 1]
    for tile in tiles:
        tile.stage.compute_at(reader.stage, at)
    for tile in tiles:
        rows, columns = (estimate(part.extent) for part in tile.nest().region[-2:])
        fetch(tile, (rows, columns), threads, copies, swizzles=False)
