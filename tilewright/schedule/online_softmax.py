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

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.schedule.caches import replace_reduction_axes
from tilewright.schedule.stage import Stage
from tilewright.te import nodes, reducers
from tilewright.te.expr import Axis, Expr, is_unbounded
from tilewright.te.functions import exp, if_then_else
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, ceil_div
from tilewright.te.nodes import Call, Const, Load, Node, Reduce
from tilewright.te.recurrence import ScanOp, StateOp
from tilewright.te.tensor import ComputeOp, Tensor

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
    cleaned: bool = False  # Whether a row whose weights are NaN has zeros in their place.


def find_softmax(schedule: Schedule, stage: Stage, *, rounded: bool = False) -> Softmax | None:
    """With `rounded`, the weights may pass through 16 bits, or have their NaN replaced, on their way to the sum."""
    reduction = stage.op.reduction
    if reduction is None or reduction.combiner.name != "sum" or len(stage.op.reduce_axis) != 1:
        return None
    [key] = stage.op.reduce_axis
    condition, term = _term(schedule, reduction)
    parts, cleaned = _factors(term, "mul"), False
    for n, (op, part) in enumerate(parts if rounded else ()):
        bare, is_cleaned = _bare(part)
        if op == "mul" and any(isinstance(x, Call) and x.op == "exp" for _, x in _factors(bare, op)):
            parts, cleaned = parts[:n] + _factors(bare, op) + parts[n + 1 :], is_cleaned
            break
    for n, (op, part) in enumerate(parts):
        match part:
            case Call("exp", (Call("sub", (score, peak)),)) if op == "mul" and part.dtype in ("float32", "float64"):
                found = _reduces(schedule, peak, "max", key)
                if (
                    found
                    and found[1:] == (condition, score)
                    and isinstance(found[0], Reduce)
                    and not is_unbounded(key.extent)
                ):
                    others = parts[:n] + parts[n + 1 :]
                    values, factors = (
                        [x for x in others if (key.var in x[1].free) == moves] for moves in (True, False)
                    )
                    return Softmax(key, condition, score, part, values, factors, cleaned)
    return None


def _bare(weight: Node) -> tuple[Node, bool]:
    match weight:
        case Call("cast", (inner,)) if dtypes.is_float(inner.dtype):
            return _bare(inner)
        case Call("select", (Call("ne", (a, b)), Const(0), inner)) if a is b is inner:
            return _bare(inner)[0], True
    return weight, False


def expanded(schedule: Schedule, root: Node) -> Node:
    """With every stage that does not reduce substituted into it, so that no way of writing it down matters."""

    def expand(node: Node) -> Node:
        if not (isinstance(node, Load) and isinstance(node.source, Tensor)):
            return node
        stage = schedule[node.source]
        is_plain = isinstance(stage.op, ComputeOp) and stage.op.reduction is None and not stage.scan
        return expanded(schedule, stage.op.at(node.indices, node.source.position)) if is_plain else node

    return nodes.rewrite([root], expand)[0]


def _term(schedule: Schedule, reduction: Reduce) -> tuple[Node, Node]:
    """The condition of a reduction's range, and its term."""
    match source := expanded(schedule, reduction.sources[0]):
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


def _reduces(schedule: Schedule, node: Node, name: str, key: Axis) -> tuple[Node, Node, Node] | None:
    """If `node` reads a reduction of that name over as many keys: its formula, its condition and its term.

    The last two are in terms of `key`.
    """
    if not (isinstance(node, Load) and isinstance(node.source, Tensor)) or key.var in node.free:
        return None
    op = schedule[node.source].op
    if (
        not isinstance(op, ComputeOp)
        or len(op.outputs) > 1
        or (found := op.reduction) is None
        or found.combiner.name != name
    ):
        return None
    if [axis.extent for axis in op.reduce_axis] != [key.extent]:
        return None
    ours = {axis.var: index for axis, index in zip(op.axis, node.indices)} | {found.axes[0]: as_index(key.var)}
    condition, term = nodes.substitute(_term(schedule, found), ours)
    return op.at(node.indices, 0), condition, term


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
    weighted = if_then_else(has_terms, Expr(multiplied((sums + undefined).node, found.factors)), 0)
    finish(schedule, stage, found, weighted, total + undefined)
    scan = schedule[result.scan]
    schedule[result.scores].compute_at(scan, scan.op.scan_axis)
    return result


def finish(schedule: Schedule, stage: Stage, found: Softmax, weighted: Expr, total: Expr) -> None:
    """Make the stage read the results of the pass, in place of its own sum and of that of the weights."""

    def with_total(node: Node) -> Node:
        if (read := _reduces(schedule, node, "sum", found.key)) is None or read[1:] != (found.condition, found.weight):
            return node
        return nodes.rewrite(read[:1], lambda x: total.node if isinstance(x, Reduce) else x)[0]

    marker = nodes.load(reducers.Parameter("sum", weighted.dtype), ())
    epilogue = nodes.rewrite(stage.op.body, lambda node: marker if isinstance(node, Reduce) else node)
    body = nodes.rewrite([expanded(schedule, x) for x in epilogue], lambda x: weighted.node if x is marker else x)
    stage.op = stage.op.with_body(nodes.rewrite(body, with_total))
    replace_reduction_axes(stage, [])
    schedule.drop_unread()


def add_scan(
    schedule: Schedule,
    stage: Stage,
    states: Sequence[Tensor],
    starts: Sequence[float],
    updates: Sequence[Tensor],
    tensors: Sequence[Tensor],
) -> ScanOp:
    """Put a scan before the stage. `tensors` are all that lead to the updates, in the order to compute them in."""
    firsts = [
        ComputeOp(
            f"{state.name}.start",
            [Axis(f"i{n}", dim) for n, dim in enumerate((ONE, *state.dims[1:]))],
            [nodes.const(start, state.dtype)],
        ).outputs[0]
        for state, start in zip(states, starts)
    ]
    scan = ScanOp(f"{stage}.scan", [*states, *firsts, *updates])
    for tensor in (*states, *firsts, *tensors, scan.outputs[0]):
        schedule.add_stage(tensor.op, "global", schedule.stages.index(stage))
    return scan


def multiplied(first: Node, others: Sequence[tuple[str, Node]]) -> Node:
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
                return Expr(multiplied(weights[*at[:rank], key].node, values))

            return before(states[2], at) * scale[at[:rank]] + over_keys(reducers.total, at, term)

        scores = self._tensor("scores", keys, score)
        peak = self._tensor("peak", [], new_peak)
        weights = self._tensor("weights", keys, lambda at: exp(scores[at] - peak[at[:-1]]))
        scale = self._tensor("scale", [], rescaling)
        total, sums = self._tensor("total", [], new_total), self._tensor("sums", self.others, new_sums)
        order = scores, peak, scale, weights, total, sums
        scan = add_scan(self.schedule, self.stage, states, (-math.inf, 0, 0), [peak, total, sums], order)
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
