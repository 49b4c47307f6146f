"""The matrix product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.broadcasting import broadcast_dims, broadcast_index, check_stretches
from tilewright.relay_like.ops.checks import check_dtypes, check_same
from tilewright.relay_like.ops.stages import stage, widen
from tilewright.relay_like.registry import operator


@operator
def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """As `numpy.matmul`: axes before the last two broadcast, and a vector adds no axis to the result.

    If `a` is float32, `b` may be a 16-bit float.
    """
    if a.dtype != "float32" or b.dtype not in ("float16", "bfloat16"):
        check_dtypes("numbers", a, b)
    return multiply(a, b, a.dtype)


@operator
def masked_matmul(a: te.Tensor, b: te.Tensor, mask: te.Tensor) -> te.Tensor:
    """A `matmul` that leaves out the terms of each element of `a` whose `mask` is false, even if they are NaN."""
    check_dtypes("numbers", a, b)
    check_dtypes("bools", mask)
    check_stretches("the mask", mask.dims, a.dims)
    return multiply(a, b, a.dtype, lambda at: mask[broadcast_index(mask.dims, at)])


def multiply(a: te.Tensor, b: te.Tensor, dtype: str, counts: Callable[..., Any] = lambda _: None) -> te.Tensor:
    """A matrix product whose result is a `dtype`. `counts` says of an index into `a` whether its terms do."""
    if a.ndim == 0 or b.ndim == 0:
        raise ModelError("a scalar is not a matrix; use mul")
    rows = a.dims[-2:-1]
    depth, *columns = b.dims[-2:]
    check_same(a.dims[-1:], [depth], f"the left operand has {a.dims[-1]} columns, and the right one {depth} rows")
    batch = broadcast_dims(a.dims[:-2], b.dims[:-2])
    k = te.reduce_axis((0, depth), "k")

    def element(*index: te.Expr) -> Any:
        outer, inner = index[: len(batch)], index[len(batch) :]
        at = (*broadcast_index(a.dims[:-2], outer), *inner[: len(rows)], k)
        right = b[(*broadcast_index(b.dims[:-2], outer), k, *inner[len(rows) :])]
        return te.sum(widen(a[at].astype(dtype)) * widen(right.astype(dtype)), axis=k, where=counts(at)).astype(dtype)

    return stage("matmul", (*batch, *rows, *columns), element)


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
