"""Recognising a contraction: which two factors a stage multiplies, and which role each of its axes has.

Matmuls, convolutions and the products of attention are all a batch of matrix products:

    result[batch, row, column] = sum(left[batch, row, step] * right[batch, step, column] for each step)

A role may have any number of axes. A convolution's rows are its pixels, and its steps are its taps and channels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

from tilewright import dtypes
from tilewright.te.expr import Axis
from tilewright.te.index import Var
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp

Factor = TypeVar("Factor", bound=Node)


class Roles(NamedTuple):
    batch: list[Axis]  # Both factors move with these.
    rows: list[Axis]  # The right factor does not move with these.
    columns: list[Axis]  # Only the right factor does.
    steps: list[Axis]  # The axes of the sum.


def assign_roles(axes: Iterable[Axis], left: Set[Var], right: Set[Var]) -> Roles:
    """`left` and `right` are the variables that each factor moves with."""
    roles = Roles([], [], [], [])
    for axis in axes:
        if axis.is_reduction:
            roles.steps.append(axis)
        elif axis.var not in right:
            roles.rows.append(axis)
        else:
            (roles.batch if axis.var in left else roles.columns).append(axis)
    return roles


@dataclass(frozen=True)
class Contraction(Generic[Factor]):
    left: Factor
    right: Factor
    axes: Sequence[Axis]

    @property
    def roles(self) -> Roles:
        return assign_roles(self.axes, self.left.free, self.right.free)

    def swapped(self) -> Self:
        return replace(self, left=self.right, right=self.left)

    def oriented(self) -> Self:
        """With the factors in the order that makes the result's last axis a column, if either order does."""
        last = [axis for axis in self.axes if not axis.is_reduction][-1:]
        return self.swapped() if last and last[0] in self.swapped().roles.columns else self


def find_contraction(op: ComputeOp) -> Contraction[Node] | None:
    """The factors in the order in which they are written, if `op` sums a product."""
    match op.reduction:
        case Reduce(combiner, [Call("mul", (left, right))]) if combiner.name == "sum":
            return Contraction(left, right, [*op.axis, *op.reduce_axis])
    return None


def find_plain_contraction(op: ComputeOp) -> Contraction[Load] | None:
    """The two reads, if they are floats or integers that are widened to int32, and no index depends on data."""
    match found := find_contraction(op):
        case Contraction(Load(dtype="float32" | "float64") as left, Load() as right):
            pass
        case Contraction(Call("cast", (Load() as left,), dtype="int32"), Call("cast", (Load() as right,))):
            if not (dtypes.is_integer(left.dtype) and dtypes.is_integer(right.dtype)):
                return None
        case _:
            return None
    return None if left.children or right.children else Contraction(left, right, found.axes)
