"""The primitive that makes a plain matrix product of any sum of products, such as a convolution.

Each factor becomes a new tensor, [batch, row or column, step], padded with zeros to whole tiles. Computed a tile at a
time in a GPU's shared memory, the image's is never whole: that is an implicit GEMM.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.dtypes import HALVES
from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.contractions import Contraction, Roles, find_contraction
from tilewright.schedule.relations import invert
from tilewright.schedule.stage import Stage
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.index import Index, Var, as_index, ceil_div, digits_of, number_of, product
from tilewright.te.nodes import Call, Node, Reduce
from tilewright.te.tensor import ComputeOp, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


class Gemm(NamedTuple):
    left: Tensor
    right: Tensor
    batch: Axis | None  # The stage's loops now. One that would have a single iteration may be None.
    rows: Axis | None
    columns: Axis | None
    steps: Axis

    def __repr__(self) -> str:
        return f"the result of implicit_gemm ({', '.join(self._fields)})"


def find_gemm(stage: Stage) -> tuple[Contraction[Node], Roles] | None:
    """The stage's contraction in terms of its loops, and the loops that `implicit_gemm` would fuse for each role."""
    if (written := find_contraction(stage.op)) is None:
        return None
    values, guards = stage.in_loops()
    if guards:
        return None
    left, right = nodes.substitute([written.left, written.right], values)
    found = Contraction(
        left, right, [axis for axis in stage.leaves if axis.is_reduction or axis.extent != 1]
    ).oriented()
    _, rows, columns, steps = found.roles
    # A tile of the left factor would only repeat itself along a row that it does not move with.
    rows = [axis for axis in rows if axis.var in found.left.free]
    return found, Roles([axis for axis in found.axes if axis not in rows + columns + steps], rows, columns, steps)


def narrowest(factor: Node) -> Node:
    """The factor before it is converted for the product."""
    return factor.args[0] if isinstance(factor, Call) and factor.op == "cast" else factor


class Matrices(NamedTuple):
    left: Tensor
    right: Tensor
    roles: Roles
    position: list[Index]  # Of the stage's element: its batch, row and column.
    steps: Axis
    term: Node  # Of its sum, in terms of the new tensors.


def implicit_gemm(
    schedule: Schedule, stage: Stage, multiples: Sequence[int], steps_last: Sequence[bool], dtype: str | None
) -> Gemm:
    left, right, roles, _, steps, term = as_matrices(schedule, stage, multiples, steps_last, dtype)
    total = nodes.reduction(stage.op.reduction.combiner, [term], [steps.var])
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda n: total if isinstance(n, Reduce) else n))
    replace_reduction_axes(stage, [steps])
    moving = [axis for group in roles[:3] for axis in group]
    stage.reorder(*[axis for axis in stage.leaves if axis not in moving and axis is not steps], *moving, steps)
    batch, rows, columns = (stage.fuse(*group) if group else None for group in roles[:3])
    return Gemm(left, right, batch, rows, columns, steps)


def as_matrices(
    schedule: Schedule, stage: Stage, multiples: Sequence[int], steps_last: Sequence[bool], dtype: str | None
) -> Matrices:
    """Adds a stage for each factor, which nothing reads yet."""
    stage.check_computed()
    if (found := find_gemm(stage)) is None:
        raise ScheduleError(f"{stage} is not a sum of products, or one of its loops has been split with a tail")
    if stage.tensorized or stage.prefetches:
        raise ScheduleError(f"the computation in {stage} has been scheduled already; make it a matrix product first")
    for axis in stage.leaves:
        stage.check_loose(axis)
    factors, roles = found
    if dtype is not None and (dtype not in HALVES or factors.left.dtype != "float32"):
        raise ScheduleError(
            f'factors in float32 can be rounded to "float16" or "bfloat16", not {factors.left.dtype} to {dtype!r}'
        )
    position, length = invert(stage.relations, stage.roots), _size(roles.steps)
    steps = Axis("step", ceil_div(length, multiples[2]) * multiples[2], is_reduction=True)

    def operand(name: str, factor: Node, side: list[Axis], multiple: int, last: bool) -> tuple[Tensor, Node]:
        groups = roles.batch, side, roles.steps
        extents = _size(roles.batch), ceil_div(_size(side), multiple) * multiple, steps.extent
        axes = [Axis(each, extent) for each, extent in zip(("batch", name, "step"), extents)]
        values: dict[Var, Index] = {}
        inside = []
        for axis, group in zip(axes, groups):
            values |= dict(zip([each.var for each in group], digits_of(as_index(axis.var), _extents(group))))
            inside.append(nodes.holds(_size(group) - 1 - axis.var))
        element = (
            nodes.cast(factor, dtype) if dtype and narrowest(factor).dtype != dtype else narrowest(factor)
        ).substitute(values)
        body = nodes.call("select", nodes.all_of(inside), element, nodes.const(0, element.dtype))
        at = [
            *(number_of([position[each] for each in group], _extents(group)) for group in groups[:2]),
            as_index(steps.var),
        ]
        order = (0, 1, 2) if last else (0, 2, 1)
        op = ComputeOp(f"{stage.name}.{name}s", [axes[n] for n in order], [body])
        schedule.add_part(op, "global", stage)
        return op.outputs[0], nodes.cast(nodes.load(op.outputs[0], [at[n] for n in order]), factor.dtype)

    left, a = operand("row", factors.left, roles.rows, multiples[0], steps_last[0])
    right, b = operand("column", factors.right, roles.columns, multiples[1], steps_last[1])
    place = [number_of([position[each] for each in group], _extents(group)) for group in roles[:3]]
    return Matrices(left, right, roles, place, steps, nodes.call("mul", a, b))


def _extents(axes: Sequence[Axis]) -> list[Index]:
    return [axis.extent for axis in axes]


def _size(axes: Sequence[Axis]) -> Index:
    return product(_extents(axes))
