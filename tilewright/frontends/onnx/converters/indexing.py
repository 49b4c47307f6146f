"""Operators that choose elements by position."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes.indexing import triangle
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same, to_axis


@converter("Gather")
def gather(b: FoldingBuilder, x: Value, indices: Value, *, axis: int) -> Any:
    return b.take(x, indices, to_axis(axis, x.type.rank))


@converter("GatherND")
def gather_nd(b: FoldingBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    """A gather from `x` with its batch axes and its indexed axes flattened into one."""
    sizes, tuples = shape_of(x), shape_of(indices)[:-1]
    complaint = f"{x.type} and {indices.type} do not share {batch_dims} batch dimensions"
    if not 0 <= batch_dims < min(x.type.rank, indices.type.rank):
        raise ModelError(complaint)
    check_same(x.shape[:batch_dims], indices.shape[:batch_dims], complaint)
    stop = batch_dims + shape_of(indices)[-1]
    if not batch_dims < stop <= x.type.rank:
        raise ModelError(f"{x.type} cannot be indexed by tuples of {indices.shape[-1]}")
    batch = sizes[:batch_dims]
    row = b.reshape(b.positions(math.prod(batch)), shape=batch + (1,) * (len(tuples) - batch_dims))
    for component, size in enumerate(sizes[batch_dims:stop]):
        index = b.take(indices, b.constant(component), len(tuples))
        # Looking the index up wraps and checks it. In the flat index, one out of range would reach another row.
        row = b.add(b.mul(row, size), b.gather(b.positions(size), index))
    return b.gather(b.reshape(x, shape=(math.prod(sizes[:stop]), *sizes[stop:])), row)


@converter("Trilu")
def trilu(b: FoldingBuilder, x: Value, k: Value | None = None, *, upper: int) -> Any:
    if x.type.rank < 2:
        raise ModelError(f"{x.type} is not a matrix")
    return triangle(b, x, 0 if k is None else b.reshape(k, shape=()), upper=bool(upper))


def _one_hot(wraps: bool, b: FoldingBuilder, indices: Value, depth: Value, values: Value, *, axis: int) -> Any:
    axis, count = to_axis(axis, indices.type.rank + 1), b.number(b.convert(depth, "int64"), "the depth")
    if not assume(count > 0) or values.shape != (2,):
        raise ModelError(f"it needs a positive depth and two values, not {count} and {values.type}")
    indices = b.unsqueeze(b.convert(indices, "int64"), axis)
    wrapped = b.where(b.less(indices, 0), b.add(indices, count), indices) if wraps else indices
    hot = b.equal(wrapped, b.positions(count, trailing_axes=indices.type.rank - 1 - axis))
    off, on = (b.take(values, b.constant(position)) for position in (0, 1))
    return b.where(hot, on, off)


converter("OneHot")(partial(_one_hot, False))
converter("OneHot", since=11)(partial(_one_hot, True))
converter("GatherElements")(lambda b, x, at, *, axis: b.gather_elements(x, at, axis=to_axis(axis, x.type.rank)))
