"""Fitting integer products to the target's instruction for them.

If that multiplies only bytes, the zero points move out of the sum:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)

With constant weights the corrections are a constant, which joins the bias. All of it is exact, even where it wraps.
"""

from __future__ import annotations

from functools import partial
from typing import Protocol

import numpy as np

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, Rule, is_all, rewrite
from tilewright.relay_like.patterns import is_channelwise

FEW_CHANNELS = 7


class ByteProducts(Protocol):
    pads_sizes: bool  # If so, a sum of dynamic length gets a fixed one later.

    @property
    def dot_depth(self) -> int:
        """The neighbouring steps of a sum that one lane takes at once."""

    def byte_operand(self, dtype: str, *, channelwise: bool) -> str | None:
        """The dtype in which the target multiplies an activation with int8, or None if it is better centred."""


def fit_integer_products(graph: Graph, target: ByteProducts) -> Graph:
    if not any(node.op in ("integer_conv", "integer_matmul") for node in graph.nodes):
        return graph
    rules: list[Rule] = [
        (Pattern("integer_conv"), partial(_wider_window, target.dot_depth)),
        (Pattern("integer_conv"), partial(_conv, target)),
        (Pattern("integer_matmul"), partial(_matmul, target)),
    ]
    return rewrite(fold_constants(rewrite(graph, rules)), [(Pattern("add"), _one_bias)])


def _wider_window(depth: int, b: Rewriter, node: Node) -> Replacement:
    """With too few channels, steps are taken together along the row. Taps of zero make its length divide."""
    x, weights, zero, *weights_zero = node.inputs
    if weights.data is None or weights_zero or is_channelwise(node) or (node.attrs["dilations"] or (1,))[-1] != 1:
        return None
    _, channels, *others, taps = weights.data.shape
    if channels % depth == 0 or channels > FEW_CHANNELS or taps == 1 or not (extra := -taps % depth):
        return None
    *pads, (before, after) = node.attrs["pads"] or [(0, 0)] * (len(others) + 1)
    wider = np.pad(weights.data, [(0, 0)] * (len(others) + 2) + [(0, extra)])
    return b.redo(node, x, b.adopt(wider, weights.name), zero, pads=(*pads, (before, after + extra)))


def _conv(target: ByteProducts, b: Rewriter, node: Node) -> Replacement:
    x, weights, zero, *weights_zero = node.inputs
    dtype = target.byte_operand(x.dtype, channelwise=is_channelwise(node))
    if dtype is None or weights_zero:
        return None  # That would take a second convolution, to sum the windows.
    x, zero, rank = _signed_as(b, x, dtype), _signed_as(b, zero, dtype), x.type.rank
    sums = b.reshape(_sums(b, weights, range(1, rank)), shape=(weights.shape[0], *[1] * (rank - 2)))
    return _less(b, b.byte_conv(x, weights, zero, **node.attrs), zero, sums)


def _matmul(target: ByteProducts, b: Rewriter, node: Node) -> Replacement:
    left, right, left_zero, *given = node.inputs
    dtype = target.byte_operand(left.dtype, channelwise=False)
    depth = left.shape[-1]
    if dtype is None or min(left.type.rank, right.type.rank) < 2 or not (isinstance(depth, int) or target.pads_sizes):
        return None
    left, left_zero = _signed_as(b, left, dtype), _signed_as(b, left_zero, dtype)
    right_zero = _signed_as(b, given[0] if given else b.constant(0, right.dtype), "int8")
    right = _signed_as(b, right, "int8")
    total = _less(b, b.byte_matmul(left, right), left_zero, _sums(b, right, [right.type.rank - 2]))
    if is_all(right_zero, 0):
        return total
    steps = depth if isinstance(depth, int) else b.cast(b.sizes(values=(depth,)), dtype="int32")
    rows = b.sub(_sums(b, left, [left.type.rank - 1]), b.mul(b.cast(left_zero, dtype="int32"), steps))
    return _less(b, total, right_zero, rows)


def _signed_as(b: Rewriter, x: Value, dtype: str) -> Value:
    """Flipping the top bit of an operand and of its zero point moves both by 128."""
    if x.dtype == dtype:
        return x
    if x.data is not None:
        return b.adopt((x.data.view(np.uint8) ^ np.uint8(0x80)).view(dtype), x.name)
    return b.add(b.cast(x, dtype=dtype), 128 if dtype == "uint8" else -128)


def _sums(b: Rewriter, x: Value, axes: range | list[int]) -> Value:
    if x.data is not None:
        return b.adopt(x.data.sum(tuple(axes), np.int32, keepdims=True))
    return b.byte_sum(x, axes=tuple(axes), keepdims=True)


def _less(b: Rewriter, total: Value, zero: Value, sums: Value) -> Value:
    return total if is_all(zero, 0) else b.add(total, b.mul(b.neg(b.cast(zero, dtype="int32")), sums))


def _one_bias(b: Rewriter, node: Node) -> Replacement:
    for total, bias in (node.inputs, node.inputs[::-1]):
        inner = b.sole_producer(total, node, "add")
        if not inner or total.dtype != "int32" or bias.data is None or (other := inner.inputs[1].data) is None:
            continue
        if np.broadcast(other, bias.data).size <= max(other.size, bias.data.size):
            return b.add(inner.inputs[0], b.adopt(np.add(other, bias.data)))
    return None
