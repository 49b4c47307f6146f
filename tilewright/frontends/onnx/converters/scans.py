"""Operators that work through one axis in order."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.selection import checked_lengths
from tilewright.relay_like import Value


def _cumulative(kind: str, b: FoldingBuilder, x: Value, axis: Value, *, exclusive: Flag, reverse: Flag) -> Any:
    if not dtypes.is_integer(axis.dtype):
        raise ModelError(f"the axis must be an integer, not {axis.type}")
    return b.cumulative(
        x, axis=read_axis(b, axis, x.type.rank), kind=kind, exclusive=bool(exclusive), reverse=bool(reverse)
    )


converter("CumSum")(partial(_cumulative, "sum"))
converter("CumProd")(partial(_cumulative, "prod"))


@converter("ReverseSequence")
def reverse_sequence(b: FoldingBuilder, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Any:
    """A gather from `x` with its first two axes flattened into one."""
    if {batch_axis, time_axis} != {0, 1} or x.type.rank < 2:
        raise ModelError(f"the axes {batch_axis} and {time_axis} are not the first two of {x.type}")
    shape = shape_of(x)
    lengths = checked_lengths(b, lengths, shape[batch_axis], shape[time_axis])
    lengths = b.reshape(lengths, shape=(shape[batch_axis], *[1] * time_axis))
    index = [b.positions(shape[0], trailing_axes=1), b.positions(shape[1])]
    time = index[time_axis]
    index[time_axis] = b.where(b.less(time, lengths), b.sub(b.sub(lengths, 1), time), time)
    return b.gather(b.reshape(x, shape=(shape[0] * shape[1], *shape[2:])), b.add(b.mul(index[0], shape[1]), index[1]))
