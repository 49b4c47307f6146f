"""The arithmetic and the memory traffic of a scheduled kernel: the two numbers that place it under a roofline."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.schedule.constants import is_constant
from tilewright.schedule.lowering.ragged import data_ranges
from tilewright.targets.lowered import Lowered
from tilewright.te import nodes
from tilewright.te.index import Index, Var
from tilewright.te.nodes import Call, Load, Node, Reduce, Storage
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor

# Any other operation on floats counts as one, be it an addition or an exponential.
_FLOPS = {"fma": 2, "select": 0, "require": 0, "cast": 0, "bitcast": 0}


@dataclass(frozen=True)
class Work:
    """Of one call, with typical sizes. What a schedule computes or reads a second time is not counted again."""

    flops: int | None  # None if the kernel has hand-written loops, or ranges that data decides.
    nbytes: int
    weight_bytes: int  # The part of `nbytes` that is constant.


def count_work(kernel: Lowered) -> Work:
    # Readers come first, because a stage computes no more elements than they ask for.
    reads: dict[Storage, list[tuple[Load, int]]] = defaultdict(list)
    whole = set(kernel.task.outputs)

    def needed(tensor: Tensor) -> int:
        return _size(tensor) if tensor in whole else _elements_read(tensor, reads[tensor])

    flops, countable = 0, True
    for stage in reversed(kernel.schedule.stages):
        op = stage.op
        if isinstance(op, PlaceholderOp) or op.outputs[0] in kernel.inputs or stage.is_sparse:
            continue
        if not isinstance(op, ComputeOp):
            whole.update(op.inputs)
            countable = False
            continue
        countable &= not any(test.opaque for test in data_ranges(op))
        points = max(map(needed, op.outputs))
        terms = points * _combinations(op.reduction.axes if op.reduction else ())
        for read in op.reads:
            reads[read.source].append((read, max(points, terms)))
        if not is_constant(stage):
            flops += points * _flops(op.body)
            if stage.arithmetic:
                flops += 2 * terms
            elif op.reduction:
                flops += terms * (_flops(op.reduction.sources) + _flops(op.reduction.combiner.results))

    weights, activations = 0, sum(tensor.nbytes for tensor in kernel.task.outputs)
    for tensor in kernel.inputs:
        packed = not isinstance(tensor.op, PlaceholderOp)
        gathered = any(index.opaque for read, _ in reads[tensor] for index in read.indices)
        nbytes = (
            tensor.nbytes
            if packed and reads[tensor] and not gathered
            else needed(tensor) * dtypes.itemsize(tensor.dtype)
        )
        if isinstance(tensor.op, PlaceholderOp) and not tensor.op.constant:
            activations += nbytes
        else:
            weights += nbytes
    return Work(flops if countable else None, weights + activations, weights)


def _size(tensor: Tensor) -> int:
    return math.prod(dim.typical for dim in tensor.dims)


def _flops(roots: Sequence[Node]) -> int:
    """Of evaluating `roots` once, without their reduction. A select costs what its dearer side does."""

    def cost(calls: Iterable[Call]) -> int:
        return sum(_FLOPS.get(call.op, 1) for call in calls)

    # Sets rather than sums, because a subexpression that is used twice is computed once.
    evaluated: dict[Node, frozenset[Call]] = {}
    for node in nodes.walk(roots):
        parts = [] if isinstance(node, Reduce) else [evaluated[child] for child in nodes.operands(node)]
        if isinstance(node, Call) and node.op == "select":
            condition, *sides = parts
            parts = [condition, max((side - condition for side in sides), key=cost)]
        elif isinstance(node, Call) and dtypes.is_float(node.args[0].dtype):
            parts.append(frozenset([node]))
        evaluated[node] = frozenset().union(*parts)
    return cost(frozenset().union(*[evaluated[root] for root in roots]))


def _elements_read(tensor: Tensor, reads: Sequence[tuple[Load, int]]) -> int:
    """At most how many distinct elements some reads touch. Each comes with the number of times that it runs."""
    if not reads:
        return 0
    columns = zip(*[read.indices for read, _ in reads])
    box = math.prod(
        _positions(min(index.lo for index in column), max(index.hi for index in column), dim)
        for column, dim in zip(columns, tensor.dims)
    )
    return min(box, sum(min(_distinct(read), times) for read, times in reads))


def _distinct(read: Load) -> int:
    """Dimensions that share variables have no more combinations of positions than those variables have of values."""
    groups: list[tuple[frozenset[Var], int]] = []
    for index, dim in zip(read.indices, read.source.dims):
        variables = index.free
        count = min(-(-_positions(index.lo, index.hi, dim) // max(index.step, 1)), _combinations(variables))
        for group in [group for group in groups if group[0] & variables]:
            groups.remove(group)
            variables, count = variables | group[0], count * group[1]
        groups.append((variables, count))
    return math.prod(min(count, _combinations(variables)) for variables, count in groups)


def _positions(lo: float, hi: float, dim: Index) -> int:
    """How many positions from `lo` to `hi` exist in a dimension."""
    return int(max(min(hi, dim.typical - 1) - max(lo, 0) + 1, 0))


def _combinations(variables: Iterable[Var]) -> int:
    return math.prod(var.extent.typical for var in variables if var.extent is not None)
