"""Operators that read where another tensor says. An index out of range stops the kernel with an error."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_at_least, check_dtypes, check_same, to_axis
from tilewright.relay_like.ops.stages import replaced, stage
from tilewright.relay_like.registry import operator
from tilewright.te.index import Index


@operator
def gather(x: te.Tensor, indices: te.Tensor, *, axis: int = 0) -> te.Tensor:
    """As `numpy.take`: the dimensions of `indices` take the place of `axis`."""
    check_dtypes("integers", indices)
    axis = to_axis(axis, x.ndim)
    stop = axis + indices.ndim

    def element(*i: te.Expr) -> Any:
        return x[(*i[:axis], from_front(indices[i[axis:stop]], x.dims[axis]), *i[stop:])]

    return stage("gather", replaced(x.dims, axis, *indices.dims), element)


@operator
def gather_elements(x: te.Tensor, indices: te.Tensor, *, axis: int = 0) -> te.Tensor:
    """As `torch.gather`: each element of the result has an index of its own along `axis`."""
    check_dtypes("integers", indices)
    axis = to_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ModelError(f"the indices have {indices.ndim} dimensions, and need the input's {x.ndim}")
    check_other_axes(x, indices, axis)
    return stage("gather_elements", indices.dims, lambda *i: x[replaced(i, axis, from_front(indices[i], x.dims[axis]))])


@operator
def mix_rows(table: te.Tensor, rows: te.Tensor, weights: te.Tensor) -> te.Tensor:
    """For each column of the matrices `rows` and `weights`, the weighted sum of those rows of `table`."""
    check_dtypes("floats", table, weights)
    check_dtypes("integers", rows)
    if table.ndim != 2 or rows.ndim != 2:
        raise ModelError("the table and the rows must be matrices")
    check_same(weights.dims, rows.dims, "each row needs one weight")
    k = te.reduce_axis((0, rows.dims[0]), "k")

    def element(i: te.Expr, j: te.Expr) -> Any:
        return te.sum(table[from_front(rows[k, i], table.dims[0]), j] * weights[k, i], axis=k)

    return stage("mix_rows", (rows.dims[1], table.dims[1]), element)


def check_other_axes(x: te.Tensor, indices: te.Tensor, axis: int) -> None:
    """Along those, each index stands for the element of `x` at its own position."""
    for other, (wanted, size) in enumerate(zip(indices.dims, x.dims)):
        if other != axis:
            check_at_least(size, wanted, f"along axis {other} there are {wanted} indices for {size} elements")


def from_front(index: te.Expr, size: Index) -> te.Expr:
    """A negative index counts from the back. It wraps only once, so one below `-size` stays out of range."""
    if not dtypes.is_signed(index.dtype):
        return index
    index = index.astype("int64")
    return te.select(index < 0, index + size, index)
