"""The determinant."""

from __future__ import annotations

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_dtypes
from tilewright.relay_like.ops.looping import Variable, each_index, in_vectors, sharing
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View
from tilewright.te.index import Index, product


@operator
def det(x: te.Tensor) -> te.Tensor:
    """Of each matrix in the last two axes, by Gaussian elimination with partial pivoting, in float64."""
    check_dtypes("floats", x)
    if x.ndim < 2 or x.dims[-1] != x.dims[-2]:
        raise ModelError("the last two axes must be those of a square matrix")
    batch, size = x.dims[:-2], x.dims[-1]

    def eliminate(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        with each_index(builder, batch, sharing(product(x.dims) * size)) as which:
            matrix = builder.allocate("float64", (size, size), "matrix")
            with in_vectors(builder, (size, size)) as at:
                matrix[at] = ins[0][(*which, *at)].astype("float64")
            total = Variable(builder, te.const(1, "float64"), "total")
            with builder.for_range(0, size, "column") as column:
                swapped = _raise_pivot(builder, matrix, column, size)
                pivot = builder.let(matrix[column, column], "pivot")
                total.set(total.now * te.select(swapped, -pivot, pivot))
                with builder.for_range(column + 1, size, "row") as row:
                    # Under a pivot of zero there is nothing to eliminate, but a NaN must still reach the result.
                    factor = builder.let(matrix[row, column] / te.select(pivot == 0, 1, pivot), "factor")
                    with builder.for_range(column + 1, size, kind="vectorize") as j:
                        matrix[row, j] -= factor * matrix[column, j]
            outs[0][which] = total.now.astype(x.dtype)

    result: te.Tensor = te.extern(batch, [x], eliminate, "det")
    return result


def _raise_pivot(builder: te.LoopBuilder, matrix: View, column: te.Expr, size: Index) -> te.Expr:
    """Bring the largest of the column's remaining elements to the diagonal. The result is whether that took a swap."""
    best = Variable(builder, column, "best")
    with builder.for_range(column + 1, size, "row") as row:
        best.set(te.select(abs(matrix[row, column]) > abs(matrix[best.now, column]), row, best.now))
    with builder.for_range(column, size) as j:
        held = builder.let(matrix[column, j], "held")
        matrix[column, j] = matrix[best.now, j]
        matrix[best.now, j] = held
    return best.now != column
