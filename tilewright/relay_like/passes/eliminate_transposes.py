"""Transpose elimination. A transpose moves every element, and converters between NHWC and NCHW leave many pairs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, Rule, is_elementwise, rewrite


def eliminate_transposes(graph: Graph) -> Graph:
    """Merge transposes that follow each other, or have elementwise operators or a reshape of the batch between them."""
    # A transpose is moved only towards another, so a graph in which none can merge stays as it is.
    on_the_way: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op == "transpose" or (is_elementwise(node) and node.output in on_the_way):
            on_the_way.update(node.inputs)
    rules: list[Rule] = [
        (Pattern("transpose", of="transpose"), _merge),
        (Pattern("transpose"), _without_movement),
        (Pattern("transpose", of="reshape"), _across_batch_reshape),
        (Pattern(lambda node: is_elementwise(node) and node.output in on_the_way), _transpose_last),
    ]
    return rewrite(graph, rules)


def _order(transpose: Node) -> list[int]:
    perm = transpose.attrs["perm"]
    return [axis % len(perm) for axis in perm]


def _merge(b: Rewriter, outer: Node, inner: Node) -> Replacement:
    first = _order(inner)
    return b.redo(outer, *inner.inputs, perm=[first[axis] for axis in _order(outer)])


def _across_batch_reshape(b: Rewriter, outer: Node, reshape: Node) -> Replacement:
    """A transpose can go before a reshape that regroups only leading axes which it leaves in place.

    PyTorch's exporter swaps the last two axes of attention's keys in this way, on a view that has three.
    """
    [x], order = reshape.inputs, _order(outer)
    fixed = next((n for n, axis in enumerate(order) if axis != n), len(order))
    batch = x.type.rank - (len(order) - fixed)
    if not b.producer(x, "transpose") or batch < 0 or x.shape[batch:] != reshape.output.shape[fixed:]:
        return None
    perm = [*range(batch), *(axis - fixed + batch for axis in order[fixed:])]
    return b.redo(reshape, b.redo(outer, x, perm=perm), shape=outer.output.shape)


def _without_movement(b: Rewriter, node: Node) -> Replacement:
    """Where an axis of size 1 stands makes no difference to the order of the elements."""
    [x] = node.inputs
    others = [axis for axis in _order(node) if x.shape[axis] != 1]
    if others != sorted(others):
        return None
    return x if x.shape == node.output.shape else b.reshape(x, shape=node.output.shape)


def _transpose_last(b: Rewriter, node: Node) -> Replacement:
    """`f(transpose(x), transpose(y), constant)` is `transpose(f(x, y, other constant))`."""
    transposes = (b.producer(x, "transpose") for x in node.inputs if x.shape == node.output.shape)
    lead = next(filter(None, transposes), None)
    if lead is None:
        return None
    operands = [operand for x in node.inputs if (operand := _before_transpose(b, x, _order(lead)))]
    return b.redo(lead, b.redo(node, *operands)) if len(operands) == len(node.inputs) else None


def _before_transpose(b: Rewriter, x: Value, order: Sequence[int]) -> Value | None:
    """What gives `x` when its axes are put in this order, if that can be had without moving elements at run time."""
    if x.type.size == 1:
        return x
    if (transpose := b.producer(x, "transpose")) and _order(transpose) == order:
        return transpose.inputs[0]
    missing, inverse = len(order) - x.type.rank, np.argsort(order).tolist()
    if x.data is not None:
        return b.adopt(x.data.reshape((1,) * missing + x.data.shape).transpose(inverse), x.name)
    if sum(size != 1 for size in x.shape) == 1:
        shape = (1,) * missing + x.shape
        return b.reshape(x, shape=[shape[axis] for axis in inverse])
    return None
