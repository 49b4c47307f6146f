"""Products in which each row has its own choice of weights, as in a mixture of experts."""

from __future__ import annotations

from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_dtypes, check_same
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import operator


@operator
def picked_matmul(x: te.Tensor, weights: te.Tensor, picks: te.Tensor) -> te.Tensor:
    """Row `i` is `x[i] @ weights[picks[i]]`, or zeros if the pick is negative. The weights are read where they lie."""
    check_dtypes("numbers", x, weights)
    check_dtypes("integers", picks)
    if (x.ndim, weights.ndim, picks.ndim) != (2, 3, 1):
        raise ModelError("it takes a matrix, a stack of matrices, and a vector of picks")
    (rows, width), (_, depth, columns) = x.dims, weights.dims
    check_same([width], [depth], f"the left operand has {width} columns, and the right one {depth} rows")
    check_same([rows], picks.dims, f"there are {rows} rows, and {picks.dims[0]} picks")
    k = te.reduce_axis((0, depth), "k")

    def element(i: te.Expr, j: te.Expr) -> Any:
        return te.sum(widen(x[i, k]) * widen(weights[picks[i], k, j]), axis=k, where=picks[i] >= 0).astype(x.dtype)

    return stage("picked_matmul", (rows, columns), element)


def groups_of(b: FoldingBuilder, count: int, ends: Value) -> Any:
    """For each of `count` positions, the number of the run that it lies in, or -1 if it lies behind the last."""
    is_past = b.less_equal(b.convert(ends, "int64"), b.positions(count, trailing_axes=1))
    passed = b.reduce_sum(b.convert(is_past, "int64"), axes=(1,))
    return b.where(b.less(passed, b.constant(shape_of(ends)[0], "int64")), passed, -1)


def grouped_product(b: FoldingBuilder, x: Value, weights: Value, ends: Value) -> Any:
    """The rows from `ends[g - 1]` up to `ends[g]` times `weights[g]`. Any further rows give zeros."""
    return b.picked_matmul(x, weights, groups_of(b, shape_of(x)[0], ends))
