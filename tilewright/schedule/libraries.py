"""The primitive that hands a sum of products to a library such as BLAS, as one call of its matrix product.

A factor that lies as a matrix already is read there. Any other, such as the windows of an image, is first copied into
one. The stage keeps its epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.dtypes import HALVES
from tilewright.errors import ScheduleError
from tilewright.runtime.libraries import MatrixProduct
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.gemm import as_matrices, find_gemm, narrowest
from tilewright.schedule.stage import Stage
from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, is_nonnegative, maximum
from tilewright.te.loops import Native
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule

GEMM = "gemm"  # The name of the call in the loop IR.


class LibraryCall(NamedTuple):
    starts: list[Load]  # The first elements of the result and of the factors.
    sizes: MatrixProduct[Index]


def factor_dtype(stage: Stage) -> str | None:
    """None unless the stage sums products of one float type, in float32."""
    if stage.scan or stage.attachment or len(stage.op.outputs) > 1 or (found := find_gemm(stage)) is None:
        return None
    left, right = narrowest(found[0].left), narrowest(found[0].right)
    is_float = found[0].left.dtype == "float32" and left.dtype in ("float32", *HALVES)
    return left.dtype if is_float and left.dtype == right.dtype else None


def library_gemm(schedule: Schedule, stage: Stage) -> Tensor:
    stage.check_computed()
    if (dtype := factor_dtype(stage)) is None:
        raise ScheduleError(f"{stage} must be computed at the root, and sum products of one float type in float32")
    matrices = as_matrices(schedule, stage, (1, 1, 1), (True, False), None)
    (batches, rows, steps), columns = matrices.left.dims, matrices.right.dims[2]
    batch, row, column, step = (as_index(Var(*x)) for x in zip("bijk", (batches, rows, columns, steps)))
    factors = [
        _where_it_lies(matrices.left, (batch, row, step), (rows, steps)),
        _where_it_lies(matrices.right, (batch, step, column), (steps, columns)),
    ]
    # If the sum is rounded at once, the library does that.
    users = [x for x in nodes.walk(stage.op.body) if any(isinstance(each, Reduce) for each in x.children)]
    is_rounded = bool(users) and all(isinstance(x, Call) and x.op == "cast" and x.dtype == dtype for x in users)
    inputs = [x.source for x in factors if isinstance(x.source, Tensor)]
    op = ExternOp(
        f"{stage}.sums", [*dict.fromkeys(inputs)], [((batches, rows, columns), dtype if is_rounded else "float32")]
    )
    positions = (nodes.index_value(each) for each in (batch, row, column, step, batches, rows, columns, steps))
    op.body = (Native(GEMM, "", (nodes.load(op.outputs[0], (batch, row, column)), *factors), tuple(positions)),)
    schedule.add_part(op, "global", stage)
    total = nodes.cast(nodes.load(op.outputs[0], matrices.position), "float32")
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda x: total if isinstance(x, Reduce) else x))
    replace_reduction_axes(stage, [])
    schedule.drop_unread()
    return op.outputs[0]


def read_call(call: Native) -> LibraryCall:
    """The call has an element of each matrix, then the four indices that those are in terms of, and their extents."""
    values = [value.as_index() for value in call.values]
    (batch, row, column, step), (_, rows, columns, steps) = values[:4], values[4:]
    at = (batch, row, column), (batch, row, step), (batch, step, column)
    layouts = [_layout(*each) for each in zip(call.addresses, at, ((rows, columns), (rows, steps), (steps, columns)))]
    result, left, right = layouts
    if result is None or left is None or right is None or result[0] != 0:
        raise ScheduleError("a library needs matrices whose rows or columns are contiguous")
    zeros = {var: ZERO for index in values[:4] if isinstance(var := index.atom, Var)}
    starts = [nodes.load(x.source, [index.substitute(zeros) for index in x.indices]) for x in call.addresses]
    return LibraryCall(starts, MatrixProduct._make((*values[4:], *result[1:], *left, *right)))


def _where_it_lies(matrix: Tensor, at: Sequence[Index], extents: Sequence[Index]) -> Load:
    element: Node = matrix.op.at(at, 0)  # type: ignore[attr-defined]
    is_matrix = isinstance(element, Load) and not element.children and _layout(element, at, extents)
    return element if isinstance(element, Load) and is_matrix else nodes.load(matrix, at)


def _layout(element: Load, at: Sequence[Index], extents: Sequence[Index]) -> tuple[Index, Index, Index] | None:
    """Whether it is transposed, and its strides between lines and between matrices, if BLAS can read it."""
    offset = loops.offset(element)
    between, down, across = (offset.stride(var) if isinstance(var := x.atom, Var) else ZERO for x in at)
    if between is None or down is None or across is None or not is_nonnegative(between):
        return None
    if not all(var.is_size for stride in (between, down, across) for var in stride.free):
        return None
    for flag, (along, length), (apart, lines) in (
        (ZERO, (across, extents[1]), (down, extents[0])),
        (ONE, (down, extents[0]), (across, extents[1])),
    ):
        if (along == 1 or length == 1) and (lines == 1 or is_nonnegative(apart - length)):
            return flag, maximum(length if lines == 1 else apart, ONE), between
    return None
