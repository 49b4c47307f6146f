"""The primitive that sorts the rows of a product by the matrix that each picks, as in a mixture of experts.

    result[row, column] = sum(left[row, k] * weights[picks[row], k, column])

As written, no two rows share a load of the weights. In groups that all pick the same, they are a batch of matmuls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.stage import Stage
from tilewright.te import nodes
from tilewright.te.builder import LoopBuilder, View, extern
from tilewright.te.expr import Axis, is_unbounded
from tilewright.te.index import Index, Var, digits_of, minimum, number_of, product
from tilewright.te.nodes import Call, Load, Node, Reduce
from tilewright.te.tensor import ComputeOp, Tensor

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


class Groups(NamedTuple):
    left: Tensor  # [group, row, *steps]: the rows' own factor, in sorted order.
    products: Tensor  # [group, row, *columns]

    def __repr__(self) -> str:
        return f"the result of group_rows ({', '.join(self._fields)})"


@dataclass(frozen=True)
class PickedProduct:
    left: Node
    right: Node
    weights: Load  # Inside `right`.
    dimension: int  # Of the weights, along which the rows pick.
    pick: Node  # With the check that the weights' read has, if any.
    is_kept: Node  # False for a row whose sum has no terms, as for a token that no expert takes.
    rows: Sequence[Axis]
    columns: Sequence[Axis]

    @property
    def choices(self) -> Index:
        return self.weights.source.dims[self.dimension]


def find_picked_product(op: ComputeOp) -> PickedProduct | None:
    if op.reduction is None or op.reduction.combiner.name != "sum":
        return None
    if any(is_unbounded(axis.extent) for axis in op.reduce_axis):
        return None
    term, is_kept = op.reduction.sources[0], nodes.TRUE
    if isinstance(term, Call) and term.op == "select" and term.args[2] is op.reduction.combiner.identity[0]:
        is_kept, term = term.args[:2]
    if not (isinstance(term, Call) and term.op == "mul"):
        return None
    return _picked(op, *term.args, is_kept=is_kept) or _picked(op, *term.args[::-1], is_kept=is_kept)


def _picked(op: ComputeOp, *factors: Node, is_kept: Node) -> PickedProduct | None:
    left, right = factors
    read = right.args[0] if isinstance(right, Call) and right.op == "cast" else right
    weights = read.args[-1] if isinstance(read, Call) and read.op == "require" else read
    if not isinstance(weights, Load) or len(loaded := [n for n, i in enumerate(weights.indices) if i.opaque]) != 1:
        return None
    [dimension] = loaded
    if any(checked != dimension for checked, _, _ in nodes.checked_indices(read)):
        return None
    pick = nodes.index_value(weights.indices[dimension])
    if isinstance(read, Call):
        pick = nodes.call("require", *read.args[:-1], pick)
    others = frozenset().union(*(index.free for n, index in enumerate(weights.indices) if n != dimension))
    rows, columns = ([axis for axis in op.axis if (axis.var in others) == is_column] for is_column in (False, True))
    is_row = {var for var in pick.free | is_kept.free if not var.is_size} <= {axis.var for axis in rows}
    if not (rows and is_row and left.free.isdisjoint(axis.var for axis in columns)):
        return None
    return PickedProduct(left, right, weights, dimension, pick, is_kept, rows, columns)


def group_rows(schedule: Schedule, stage: Stage, size: int) -> Groups:
    stage.check_computed()
    if stage.scan or (found := find_picked_product(stage.op)) is None:
        raise ScheduleError(
            f"{stage} is not a sum of products in which each row picks its weights by one loaded index, as in "
            "X[t, k] * W[picks[t], k, n]"
        )
    if stage.tensorized or stage.prefetches or any(axis not in stage.leaves for axis in stage.op.reduce_axis):
        raise ScheduleError(f"the computation in {stage} has been scheduled already; call group_rows first")
    for axis in stage.op.reduce_axis:
        stage.check_loose(axis)
    extents = [axis.extent for axis in found.rows]
    count, steps = product(extents), stage.op.reduce_axis
    groups = count // size + minimum(found.choices, count)  # The last group of each choice may not be full.

    def add(name: str, axes: Sequence[Axis], element: Node) -> Tensor:
        return added(ComputeOp(f"{stage}.{name}", axes, [element]).outputs[0])

    def added(tensor: Tensor) -> Tensor:
        schedule.add_stage(tensor.op, "global", schedule.stages.index(stage))
        return tensor

    def in_row(number: Index) -> dict[Var, Index]:
        return dict(zip([axis.var for axis in found.rows], digits_of(number, extents)))

    def copies(axes: Sequence[Axis], **kind: bool) -> tuple[list[Axis], dict[Var, Index]]:
        new = [Axis(axis.name, axis.extent, **kind) for axis in axes]
        return new, {axis.var: copy.value for axis, copy in zip(axes, new)}

    def if_kept(node: Node) -> Node:
        return nodes.call("select", found.is_kept, node, nodes.const(0, node.dtype))

    number = Axis("row", count)
    picks = add("picks", [number], if_kept(found.pick).substitute(in_row(number.value)))
    shapes = [(groups, size), (groups,), (count,)]
    members, choice, place = extern(shapes, [picks], partial(_sort, found.choices), f"{stage}.groups")
    added(place)

    group, row = Axis("group", groups), Axis("row", Index({}, size))
    own, at = copies(steps)
    member = nodes.load(members, [group.value, row.value]).as_index()
    left = add("rows", [group, row, *own], if_kept(found.left).substitute(at | in_row(member)))

    group, row = Axis("group", groups), Axis("row", row.extent)
    (own, at), (columns, moved) = copies(steps, is_reduction=True), copies(found.columns)
    indices = [index.substitute(at | moved) for index in found.weights.indices]
    indices[found.dimension] = nodes.load(choice, [group.value]).as_index()
    right = nodes.cast(nodes.load(found.weights.source, indices), found.right.dtype)
    term = nodes.call("mul", nodes.load(left, [group.value, row.value, *(axis.value for axis in own)]), right)
    total = nodes.reduction(stage.op.reduction.combiner, [term], [axis.var for axis in own])
    products = add("products", [group, row, *columns], total)

    where = nodes.load(place, [number_of([axis.value for axis in found.rows], extents)]).as_index()
    result = if_kept(nodes.load(products, [where // size, where % size, *(axis.value for axis in found.columns)]))
    stage.op = stage.op.with_body(nodes.rewrite(stage.op.body, lambda x: result if isinstance(x, Reduce) else x))
    replace_reduction_axes(stage, [])
    return Groups(left, products)


def _sort(choices: Index, b: LoopBuilder, ins: list[View], outs: list[View]) -> None:
    """A counting sort. Places that no row takes keep the 0 that they start with, and so repeat the first row."""
    [picks], (members, choice, place) = ins, outs
    size, free = members.shape[1], b.allocate("int64", [choices], "free")
    with b.for_range(0, choices) as each:
        free[each] = 0
    with b.for_range(0, picks.shape[0]) as row:
        free[picks[row]] += 1
    start = b.allocate("int64", (), "start")
    start[()] = 0
    with b.for_range(0, choices) as each:
        needed = b.let((free[each] + size - 1) // size * size)
        free[each] = start[()]
        start[()] += needed
    with b.for_range(0, picks.shape[0]) as row:
        at = b.let(free[picks[row]])
        place[row], members[at // size, at % size], choice[at // size] = at, row, picks[row]
        free[picks[row]] = at + 1
