"""The primitive that computes a softmax's weighted sum in one pass over the keys, as flash attention does.

    peak = max(score[k])        total = sum(exp(score[k] - peak))        result = sum(exp(score[k] - peak) * value[k])

These take two passes, since the peak is needed first. One pass can do with the peak so far, if it multiplies its sums
by `exp(old peak - new peak)` whenever that rises. The pass is a scan whose steps are blocks of keys, so its other
axes are scheduled as any scan's, and a block's products as any matmul.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.stage import Stage
from tilewright.te import nodes, reducers
from tilewright.te.expr import Axis, Expr, is_unbounded
from tilewright.te.functions import exp, if_then_else
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, ceil_div
from tilewright.te.nodes import Call, Const, Load, Node, Reduce
from tilewright.te.recurrence import ScanOp, StateOp
from tilewright.te.tensor import ComputeOp, Tensor, operations

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule


class OnlineSoftmax(NamedTuple):
    """The new tensors. The first dimension of each is the step, and then come the *rows*: the axes of the peak."""

    scan: Tensor  # The sums after each step. Its stage has the loops over the steps and the rows.
    scores: Tensor  # [.., key]: one block of them.
    peak: Tensor
    weights: Tensor  # [.., key]: their exponentials.
    scale: Tensor  # What the sums so far are multiplied by.
    total: Tensor
    sums: Tensor  # [.., the result's other axes]

    def __repr__(self) -> str:
        return f"the result of online_softmax ({', '.join(self._fields)})"


@dataclass(frozen=True)
class Softmax:
    """A reduction as `sum(exp(score - peak) * value where condition) * factor`, in terms of its stage's axes."""

    key: Axis
    condition: Node
    score: Node
    weight: Node  # The exponential.
    values: Sequence[tuple[str, Node]]  # Each multiplies or divides, and changes with the key.
    factors: Sequence[tuple[str, Node]]  # These do not.


def find_softmax(schedule: Schedule, stage: Stage) -> Softmax | None:
    reduction = stage.op.reduction
    if reduction is None or reduction.combiner.name != "sum" or len(stage.op.reduce_axis) != 1:
        return None
    [key] = stage.op.reduce_axis
    condition, term = _term(schedule, reduction)
    parts = _factors(term, "mul")
    for n, (op, part) in enumerate(parts):
        match part:
            case Call("exp", (Call("sub", (score, peak)),)) if op == "mul" and part.dtype in ("float32", "float64"):
                if _reduces(schedule, peak, "max", key) == (condition, score) and not is_unbounded(key.extent):
                    others = parts[:n] + parts[n + 1 :]
                    values, factors = (
                        [x for x in others if (key.var in x[1].free) == moves] for moves in (True, False)
                    )
                    return Softmax(key, condition, score, part, values, factors)
    return None


def _expanded(schedule: Schedule, root: Node) -> Node:
    """With every stage that does not reduce substituted into it, so that no way of writing it down matters."""

    def expand(node: Node) -> Node:
        if not (isinstance(node, Load) and isinstance(node.source, Tensor)):
            return node
        stage = schedule[node.source]
        is_plain = isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not stage.scan
        return _expanded(schedule, stage.op.at(node.indices, node.source.position)) if is_plain else node

    return nodes.rewrite([root], expand)[0]


def _term(schedule: Schedule, reduction: Reduce) -> tuple[Node, Node]:
    """The condition of a reduction's range, and its term."""
    match source := _expanded(schedule, reduction.sources[0]):
        case Call("select", (condition, term, otherwise)) if otherwise is reduction.combiner.identity[0]:
            # A mask that puts -infinity among the scores looks the same, but is a part of the score.
            if isinstance(written := reduction.sources[0], Call) and written.op == "select":
                return condition, term
    return nodes.TRUE, source


def _factors(node: Node, op: str) -> list[tuple[str, Node]]:
    match node:
        case Call("mul" | "div" as inner, (a, b)):
            return _factors(a, op) + _factors(b, op if inner == "mul" else "div" if op == "mul" else "mul")
    return [(op, node)]


def _reduces(schedule: Schedule, node: Node, name: str, key: Axis) -> tuple[Node, Node] | None:
    """If `node` reads a plain reduction of that name over as many keys: its condition and term, in terms of `key`."""
    if not (isinstance(node, Load) and isinstance(node.source, Tensor)) or key.var in node.free:
        return None
    op = schedule[node.source].op
    if not isinstance(op, ComputeOp) or not isinstance(found := op.body[0], Reduce) or found.combiner.name != name:
        return None
    if [axis.extent for axis in op.reduce_axis] != [key.extent]:
        return None
    ours = {axis.var: index for axis, index in zip(op.axis, node.indices)} | {found.axes[0]: as_index(key.var)}
    condition, term = nodes.substitute(_term(schedule, found), ours)
    return condition, term


def online_softmax(schedule: Schedule, stage: Stage, block: int) -> OnlineSoftmax:
    stage.check_computed()
    if stage.scan or (found := find_softmax(schedule, stage)) is None:
        raise ScheduleError(
            f"{stage} is not a sum over one axis, in float32 or float64, of exp(score - peak) and other factors,\n"
            "  where peak is a te.max of that very score over the same range. The range must have a known limit."
        )
    if stage.tensorized or stage.prefetches or found.key not in stage.leaves:
        raise ScheduleError(f"the computation in {stage} has been scheduled already; call online_softmax first")
    if any(axis.extent == 0 for axis in (*stage.op.axis, found.key)):
        raise ScheduleError(f"{stage} is empty, or sums nothing")
    stage.check_loose(found.key)

    builder = _Builder(schedule, stage, found, block)
    result = builder.steps()
    peak, total, sums = builder.last_step(result.scan)
    # Where every score is -infinity the two passes give NaN, and where there is no score at all they give 0.
    has_terms, nan = peak != -math.inf, Expr(nodes.const(math.nan, peak.dtype))
    undefined = if_then_else(has_terms & (total == 0), nan, 0)

    def with_total(node: Node) -> Node:
        is_total = _reduces(schedule, node, "sum", found.key) == (found.condition, found.weight)
        return (total + undefined).node if is_total else node

    weighted = if_then_else(has_terms, Expr(_product((sums + undefined).node, found.factors)), 0).node
    marker = nodes.load(reducers.Parameter("sum", weighted.dtype), ())
    epilogue = nodes.rewrite(stage.op.body, lambda node: marker if isinstance(node, Reduce) else node)
    body = nodes.rewrite([_expanded(schedule, node) for node in epilogue], lambda x: weighted if x is marker else x)
    stage.op = stage.op.with_body(nodes.rewrite(body, with_total))
    replace_reduction_axes(stage, [])
    schedule.drop_unread()
    scan = schedule[result.scan]
    schedule[result.scores].compute_at(scan, scan.op.scan_axis)
    return result


def _product(first: Node, others: Sequence[tuple[str, Node]]) -> Node:
    for op, node in others:
        if not (isinstance(node, Const) and node.value == 1):
            first = nodes.call(op, first, node)
    return first


class _Builder:
    def __init__(self, schedule: Schedule, stage: Stage, softmax: Softmax, block: int) -> None:
        self.schedule, self.stage, self.softmax, self.block = schedule, stage, softmax, block
        moving = softmax.weight.free | softmax.condition.free
        self.rows = [axis for axis in stage.op.axis if axis.var in moving]
        self.others = [axis for axis in stage.op.axis if axis.var not in moving]
        self.count = ceil_div(softmax.key.extent, block) + 1  # The first step is that of the initial values.

    def steps(self) -> OnlineSoftmax:
        softmax, dtype, keys = self.softmax, self.softmax.score.dtype, [Axis("key", as_index(self.block))]
        names = "peak", "total", "sums"
        dims = [[self.count, *(axis.extent for axis in (*self.rows, *more))] for more in ([], [], self.others)]
        states = [StateOp(f"{self.stage}.{name}", shape, dtype).outputs[0] for name, shape in zip(names, dims)]
        least, rank = Expr(nodes.const(-math.inf, dtype)), 1 + len(self.rows)

        def before(state: Tensor, at: Sequence[Index]) -> Expr:
            return Expr(nodes.load(state, [at[0] - 1, *at[1:]]))

        def over_keys(reducer: reducers.Reducer, at: Sequence[Index], term: Callable[[Index], Expr]) -> Expr:
            key = Axis("key", as_index(self.block), is_reduction=True)
            result: Expr = reducer(term(key.value), axis=key, where=Expr(self._exists(at, key.value, first=True)))
            return result

        def score(at: Sequence[Index]) -> Expr:
            exists = self._exists(at[:-1], at[-1], first=False)
            return Expr(nodes.call("select", exists, self._at(softmax.score, at[:-1], at[-1]), least.node))

        def new_peak(at: Sequence[Index]) -> Expr:
            # Any score makes the peak finite, so no weight is `exp(-inf + inf)`.
            lowest = float(np.finfo(dtype).min)
            block = over_keys(reducers.largest, at, lambda key: reducers.largest(scores[*at, key], lowest))
            result: Expr = reducers.largest(before(states[0], at), block)
            return result

        def rescaling(at: Sequence[Index]) -> Expr:
            return if_then_else(peak[at] > least, exp(before(states[0], at) - peak[at]), 1)

        def new_total(at: Sequence[Index]) -> Any:
            return before(states[1], at) * scale[at] + over_keys(reducers.total, at, lambda key: weights[*at, key])

        def new_sums(at: Sequence[Index]) -> Any:
            def term(key: Index) -> Expr:
                values = [(op, self._at(node, at, key)) for op, node in softmax.values]
                return Expr(_product(weights[*at[:rank], key].node, values))

            return before(states[2], at) * scale[at[:rank]] + over_keys(reducers.total, at, term)

        scores = self._tensor("scores", keys, score)
        peak = self._tensor("peak", [], new_peak)
        weights = self._tensor("weights", keys, lambda at: exp(scores[at] - peak[at[:-1]]))
        scale = self._tensor("scale", [], rescaling)
        total, sums = self._tensor("total", [], new_total), self._tensor("sums", self.others, new_sums)
        starts = [
            ComputeOp(f"{state.name}.start", [Axis(f"i{n}", dim) for n, dim in enumerate((ONE, *state.dims[1:]))], [x])
            for state, x in zip(states, [least.node, *[nodes.const(0, dtype)] * 2])
        ]
        scan = ScanOp(f"{self.stage}.scan", [*states, *(op.outputs[0] for op in starts), peak, total, sums])
        for op in operations([scan]):
            if op.outputs[0] in (*scan.cell, scores, *scan.outputs):
                self.schedule.add_stage(op, "global", self.schedule.stages.index(self.stage))
        return OnlineSoftmax(scan.outputs[2], scores, peak, weights, scale, total, sums)

    def last_step(self, scan: Tensor) -> list[Expr]:
        at = [self.count - 1, *(as_index(axis.var) for axis in (*self.rows, *self.others))]
        return [Expr(nodes.load(state, at[: state.ndim])) for state in scan.op.outputs]

    def _tensor(self, name: str, more: Sequence[Axis], element: Callable[[Sequence[Index]], Expr]) -> Tensor:
        axes = [Axis("step", self.count), *(Axis(axis.name, axis.extent) for axis in (*self.rows, *more))]
        return ComputeOp(f"{self.stage}.{name}", axes, [element([axis.value for axis in axes]).node]).outputs[0]

    def _position(self, at: Sequence[Index], key: Index) -> Index:
        return (at[0] - 1) * self.block + key

    def _at(self, node: Node, at: Sequence[Index], key: Index) -> Node:
        values: dict[Var, Index] = {axis.var: index for axis, index in zip((*self.rows, *self.others), at[1:])}
        return node.substitute(values | {self.softmax.key.var: self._position(at, key)})

    def _exists(self, at: Sequence[Index], key: Index, *, first: bool) -> Node:
        """Whether a key of a block is a term. With `first`, the block is known not to be the step before the first."""
        position = self._position(at, key)
        ends = [ZERO if first else at[0] - 1, self.softmax.key.extent - 1 - position]
        return nodes.all_of([*map(nodes.holds, ends), self._at(self.softmax.condition, at, key)])
