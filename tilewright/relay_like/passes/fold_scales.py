"""Folding constant scalar factors, such as those of attention, so that none needs a kernel of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.fold_batch_norm import constant_operands, scaled_product
from tilewright.relay_like.passes.rewrite import VIEWS, Pattern, Replacement, Rewriter, Rule, rewrite

# Scaling earlier or later moves the sums by this much at most, which is little beside the range of float32.
MAX_FACTOR = 2.0**16
MAX_VIEWS = 16  # Looking no further back than this keeps the pass linear.


def fold_scales(graph: Graph) -> Graph:
    """Results change by rounding only. 16-bit floats have too little range to spare, and are left alone."""
    with np.errstate(all="ignore"):
        return rewrite(graph, RULES)


def _into_weights(b: Rewriter, node: Node) -> Replacement:
    """`view(product(x, w) + bias) * c` is `view(product(x, w * c) + bias * c)`."""
    if (scaling := _scaling(node)) is None:
        return None
    scaled, factor = scaling
    source, reader, views = _behind_views(b, scaled, node)
    product = scaled_product(b, source, reader, np.multiply, np.array(factor, source.dtype), copy_shared=False)
    return product and _viewed(b, product, views)


def _behind_matmul(b: Rewriter, matmul: Node) -> Replacement:
    """`matmul(view(x * c), y)` is `matmul(view(x), y) * c`, where the factor is an epilogue."""
    operands, factors = [], []
    for operand in matmul.inputs:
        source, reader, views = _behind_views(b, operand, matmul)
        node = b.sole_producer(source, reader, "mul", "div")
        # A factor that directly follows a product is an epilogue already.
        products = "conv", "matmul", "packed_matmul"
        if node and (scaling := _scaling(node)) and not b.sole_producer(scaling[0], node, *products):
            operand = _viewed(b, scaling[0], views)
            factors.append(scaling[1])
        operands.append(operand)
    return b.mul(b.redo(matmul, *operands), math.prod(factors)) if factors else None


def _scaling(node: Node) -> tuple[Value, float] | None:
    """What a `mul` or `div` scales and by which factor, if that is one constant number of moderate size."""
    for value, constant in constant_operands(node):
        if constant.size == 1 and value.dtype in ("float32", "float64") and value.shape == node.output.shape:
            number = float(constant.item())
            if 1 / MAX_FACTOR <= abs(number) <= MAX_FACTOR:
                return value, number if node.op == "mul" else 1 / number
    return None


def _behind_views(b: Rewriter, value: Value, reader: Node) -> tuple[Value, Node, list[Node]]:
    """Go back through the views that only `reader` needs: the value behind them, its reader, and the views."""
    views: list[Node] = []
    while len(views) < MAX_VIEWS and (view := b.sole_producer(value, reader, *VIEWS)):
        value, reader = view.inputs[0], view
        views.insert(0, view)
    return value, reader, views


def _viewed(b: Rewriter, value: Value, views: Sequence[Node]) -> Value:
    for view in views:
        value = b.redo(view, value)
    return value


RULES: list[Rule] = [
    (Pattern("mul"), _into_weights),
    (Pattern("div"), _into_weights),
    (Pattern("matmul"), _behind_matmul),
]
