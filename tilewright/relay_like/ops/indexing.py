"""Operators that read where another tensor says. An index out of range stops the kernel with an error."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_at_least, check_dtypes, check_same, to_axis
from tilewright.relay_like.ops.stages import replaced, stage
from tilewright.relay_like.registry import operator
from tilewright.te.index import Index, as_index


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
def mix_columns(table: te.Tensor, columns: te.Tensor, weights: te.Tensor) -> te.Tensor:
    """Column `j` of the result is the sum over `k` of column `columns[k, j]` of the table, times `weights[k, j]`.

    The numbers are unsigned, and one beyond the table stands for a column of zeros.
    """
    check_dtypes("floats", table, weights)
    if table.ndim != 2 or columns.ndim != 2 or columns.dtype not in ("uint32", "uint64"):
        raise ModelError("the table must be a matrix, and the columns a matrix of uint32 or uint64")
    check_same(weights.dims, columns.dims, "each column needs one weight")
    check_at_least(table.dims[1], as_index(1), "the table has no columns")
    k, bits = te.reduce_axis((0, columns.dims[0]), "k"), f"int{dtypes.BITS[table.dtype]}"
    last = te.cast(table.dims[1] - 1, columns.dtype)

    def element(i: te.Expr, j: te.Expr) -> Any:
        # Selecting the zero would branch around the read, and which way cannot be predicted.
        kept = te.reinterpret(table[i, te.min(columns[k, j], last)], bits) & -(columns[k, j] <= last).astype(bits)
        return te.sum(te.reinterpret(kept, table.dtype) * weights[k, j], axis=k)

    return stage("mix_columns", (table.dims[0], columns.dims[1]), element)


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
