"""Storing float32 weights in 16 bits where that loses nothing, as with a checkpoint that was trained in 16 bits.

A product of a few rows takes as long as reading its weights does. They are widened in registers, so the arithmetic and
the results are those of float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, rewrite
from tilewright.te.index import as_index, product

FEW_ROWS = 8
MIN_ELEMENTS = 1 << 16  # Smaller matrices stay in the cache.


def shrink_weights(graph: Graph, halves: Sequence[str]) -> Graph:
    """`halves` are the dtypes that the target widens cheaply. Dynamic rows count as few if the graph has state."""

    @cache
    def shrunk(b: Rewriter, x: Value) -> Value | None:
        if x.data is None or x.dtype != "float32" or x.data.ndim != 2 or x.data.size < MIN_ELEMENTS:
            return None
        found = next((each for dtype in halves if (each := _exactly(x.data, dtype)) is not None), None)
        return None if found is None else b.adopt(found, x.name)

    def has_few_rows(node: Node) -> bool:
        if node.op != "matmul":
            return False
        rows = product(map(as_index, node.output.shape[:-1]))
        return rows.hi <= FEW_ROWS or bool(rows.terms and graph.state)

    def multiply(b: Rewriter, node: Node) -> Replacement:
        x, weights = node.inputs
        is_only_copy = weights in graph.users and all(has_few_rows(each) for each in graph.users[weights])
        return b.redo(node, x, half) if is_only_copy and (half := shrunk(b, weights)) else None

    def look_up(b: Rewriter, node: Node) -> Replacement:
        """A table may be the weights of a product too."""
        table, indices = node.inputs
        return b.cast(b.redo(node, half, indices), dtype=table.dtype) if (half := shrunk(b, table)) else None

    if not any(map(has_few_rows, graph.nodes)):
        return graph
    return rewrite(graph, [(Pattern("matmul"), multiply), (Pattern("gather"), look_up)])


def _exactly(matrix: Array, dtype: str) -> Array | None:
    with np.errstate(over="ignore"):
        for part in (matrix[:1], matrix):  # The first row rules out nearly all that do not fit.
            if not np.array_equal((half := part.astype(dtypes.to_numpy(dtype))).astype(np.float32), part):
                return None
    return half
