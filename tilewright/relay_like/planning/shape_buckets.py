"""Shape buckets for the kernels whose sizes are symbolic.

No one schedule suits both one row and a thousand. So a contraction becomes several tasks, which differ only in the
sizes that they are scheduled and tuned for, and each call runs the one whose sizes are nearest to its own.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise

from tilewright.relay_like.dimensions import MIDDLE, POSITIONS, DynamicShapes, typical_value
from tilewright.relay_like.graph import Node
from tilewright.relay_like.patterns import reuses_elements
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.relay_like.sampling import GraphSampler
from tilewright.runtime.sizing import Dimension
from tilewright.schedule.sampling import Decision
from tilewright.te.canonical import symbols_in_order
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, minimum, product
from tilewright.te.sizes import evaluate_size, with_sizes
from tilewright.te.tensor import ComputeOp, operations

MIN_RATIO = 2  # Between the rows of two buckets.
FAR = 4  # A default bucket stays only if no sample has rows within this factor of its own.
MAX_TRIED = 2048  # Values of a dimension, to find the range that some guards leave it.
BUCKETS, MAX_POINTS = "buckets", 3
# The note on tasks that must all read one copy of their weights, whatever else their schedules decide.
SHARES_WEIGHTS = "shared weights"


def bucket_points(samples: Sequence[Mapping[str, int]]) -> list[dict[str, int]]:
    """Of the sizes in some calls: small ones, the usual ones, and those at which half of the work is done."""
    ordered = sorted((dict(x) for x in samples if math.prod(x.values()) > 1), key=lambda x: math.prod(x.values()))
    work = list(accumulate(math.prod(each.values()) for each in ordered))
    picks = {len(ordered) // 6, len(ordered) // 2, bisect_left(work, work[-1] / 2)} if ordered else set()
    return [ordered[n] for n in sorted(picks)]


def with_bucket_points(
    sizes: DynamicShapes | None, nodes: Sequence[Node], sampler: GraphSampler
) -> DynamicShapes | None:
    """With those that the tuner has taken from samples, as far as they still lie in the ranges."""
    if not (sizes and sizes.dimensions):
        return sizes
    name, points = sampler.recall(BUCKETS, nodes)
    if points is None:
        return sizes
    ranges = {each.name: range(max(each.least, 1), each.most + 1) for each in sizes.usual.values()}
    given = [point for point in points if isinstance(point, dict)][:MAX_POINTS] if isinstance(points, list) else []
    known = [{dim: n for dim, n in point.items() if dim in ranges} for point in given]
    fitting = [x for x in known if all(type(n) is int and n in ranges[dim] for dim, n in x.items())]
    sampler.decisions[name] = Decision(name, (points,), points)
    return replace(sizes, points=tuple(fitting))


def with_shape_buckets(graph: KernelGraph, *, several: bool = True) -> KernelGraph:
    """Each task gets symbols of its own. The buckets of a call follow each other, for the smallest sizes first.

    Without `several`, one task serves all sizes, and a call may have a condition already.
    """
    assert graph.sizes is not None
    sizes = graph.sizes
    buckets = cache(lambda task, ranges: _buckets(task, replace(sizes, usual={**sizes.usual, **dict(ranges)}), several))
    calls: list[KernelCall] = []
    moved = []
    for call, ranges in zip(graph.calls, _ranges_in_regions(graph)):
        moved.append(len(calls))
        undoes = None if call.undoes is None else moved[call.undoes]
        for task, inputs, symbols, when in buckets(call.task, ranges):
            values = tuple(call.inputs[position] for position in inputs)
            calls.append(replace(call, task=task, inputs=values, sizes=symbols, when=when + call.when, undoes=undoes))
    moved.append(len(calls))
    return replace(graph, calls=tuple(calls), flow=tuple(x._replace(before=moved[x.before]) for x in graph.flow))


def _ranges_in_regions(graph: KernelGraph) -> list[tuple[tuple[Var, Dimension], ...]]:
    """For each call, the dimensions that the guards of the regions around it narrow."""
    assert graph.sizes is not None
    found: list[dict[Var, Dimension]] = [{} for _ in graph.calls]
    blocks: list[tuple[int, list[Index]]] = [(0, [])]  # Those that are open, each with its start and its claims.
    for control in graph.flow:
        if control.op in ("require", "assume"):
            blocks[-1][1].append(control.sizes[0])
        if control.op in ("else", "end"):
            start, claims = blocks.pop()
            for symbol, dimension in graph.sizes.usual.items():
                own = [claim for claim in claims if claim.free == {symbol}]
                tried = range(dimension.least, min(dimension.most, MAX_TRIED) + 1) if own else ()
                if allowed := [n for n in tried if all(evaluate_size(x, {symbol: n}) >= 0 for x in own)]:
                    most = allowed[-1] if allowed[-1] < MAX_TRIED else dimension.most
                    for ranges in found[start : control.before]:
                        ranges.setdefault(symbol, replace(dimension, least=allowed[0], most=most))
        if control.op in ("if", "else", "while"):
            blocks.append((control.before, []))
    return [tuple(ranges.items()) for ranges in found]


def _buckets(task: Task, sizes: DynamicShapes, several: bool) -> list[tuple[Task, list[int], tuple[Var, ...], Index]]:
    """Each with the positions of its inputs among the task's, what its symbols stand for, and when it runs."""
    symbols = symbols_in_order(task.outputs) if task.symbols else []
    ranges = {s: sizes.usual.get(s) or Dimension(s.name, s.typical, s.typical, "history") for s in symbols}
    # What sets the number of results. The length of a reduction changes little in a schedule.
    counted = [s for s in symbols if ranges[s].role != "history" and s in product(task.outputs[0].dims).free]
    stages = [op for op in operations(tensor.op for tensor in task.outputs) if isinstance(op, ComputeOp)]
    sampled = [{s: point.get(ranges[s].name) or typical_value(ranges[s]) for s in symbols} for point in sizes.points]
    if not (several and counted) or not any(op.reduction and reuses_elements(op) for op in stages):
        return [(*_for_sizes(task, sampled[-1] if sampled else {s: typical_value(ranges[s]) for s in symbols}), ZERO)]

    def rows_at(point: Mapping[Var, int]) -> int:
        return math.prod(point[symbol] for symbol in counted)

    shared = replace(task, notes=(*task.notes, (SHARES_WEIGHTS, True)))
    defaults = [{s: typical_value(ranges[s], at if s in counted else MIDDLE) for s in symbols} for at in POSITIONS]
    far = [x for x in defaults if not any(rows_at(x) / FAR < rows_at(y) < rows_at(x) * FAR for y in sampled)]
    points: list[dict[Var, int]] = []
    for point in sorted([*sampled, *far], key=rows_at, reverse=True):
        if not points or rows_at(points[0]) >= MIN_RATIO * rows_at(point):
            points.insert(0, point)
    counts = list(map(rows_at, points))
    rows, borders = product(map(as_index, counted)), [math.isqrt(a * b) for a, b in pairwise(counts)]
    tests = [
        [rows - low - 1 for low in borders[:n][-1:]] + [high - rows for high in borders[n : n + 1]]
        for n in range(len(points))
    ]
    found = []
    # One row, as in decoding or a batch of one, is common enough for a kernel whose sizes are plain numbers.
    if _can_be_one(counted, sizes, stages):
        is_one = minimum(rows - 1, 1 - rows)
        found.append((*_for_sizes(replace(shared, bucket="one"), points[0], counted), is_one))
        tests[0].append(-1 - is_one)
    for at, count, test in zip(points, counts, tests):
        found.append((*_for_sizes(replace(shared, bucket=str(count)), at), reduce(minimum, test or [ZERO])))
    return found


def _can_be_one(symbols: Sequence[Var], sizes: DynamicShapes, stages: Sequence[ComputeOp]) -> bool:
    ones = dict.fromkeys(symbols, ONE)
    in_range = all(sizes.usual[symbol].least <= 1 <= sizes.usual[symbol].most for symbol in symbols)
    claims = [*sizes.guards, *(dim for op in stages for dim in op.outputs[0].dims)]
    return in_range and all(index.substitute(ones).hi >= 0 for index in claims)


def _for_sizes(
    task: Task, typical: Mapping[Var, int], ones: Sequence[Var] = ()
) -> tuple[Task, list[int], tuple[Var, ...]]:
    if not typical:
        return task, list(range(len(task.inputs))), ()
    own = {symbol: Var(symbol.name, typical=value) for symbol, value in typical.items() if symbol not in ones}
    values = {symbol: as_index(own.get(symbol, 1)) for symbol in typical}
    tensors = with_sizes([*task.outputs, *task.inputs], values)
    new, meanings = replace(task, outputs=tuple(tensors[: len(task.outputs)])), {b: a for a, b in own.items()}
    inputs = [tensors[len(task.outputs) :].index(tensor) for tensor in new.inputs]
    return new, inputs, tuple(meanings[symbol] for symbol in new.symbols)
