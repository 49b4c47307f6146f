"""Attention over a cache of fixed length reads only as far as its mask lets any query see.

How far that is depends on values, so it is a *measured* size: a kernel works it out from the mask, and those after it
are given it. What lies beyond has a weight of exactly zero. It makes a difference only if it is NaN or infinite.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.rewrite import VIEWS, is_elementwise
from tilewright.te.index import Index, Var, as_index, minimum

# A key whose bias lies this far below its row's highest is hidden. Masks use -1e9, the lowest float, or -infinity.
HIDDEN_BELOW = 9e8
MAX_STEPS = 8  # Of arithmetic on the scores.


def trim_attention(graph: Graph, caches: set[Value]) -> tuple[Graph, dict[Var, int]]:
    """`caches` are inputs. Returns also each measured size with its limit; their values become the last outputs."""
    cached = set(caches)
    for node in graph.nodes:
        if node.op in (*VIEWS, "broadcast_to", "scatter_nd", "scatter_elements") and node.inputs[0] in cached:
            cached.update(node.outputs)
    if not any(node.op == "matmul" and node.inputs[1] in cached for node in graph.nodes):
        return graph, {}
    # Layers then share their mask, and with it its length.
    graph = eliminate_common_subexpressions(graph)
    b = _Trimmer(graph)
    for node in graph.nodes:
        if not (node.op == "matmul" and node.inputs[1] in cached and b.trim(node)):
            b.append(node)
    names = [symbol.name for symbol in b.limits]
    graph = Graph(graph.inputs, tuple(b.nodes), (*graph.outputs, *b.measures), (*graph.output_names, *names))
    return eliminate_dead_code(graph), b.limits


class _Trimmer(GraphBuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.inputs += graph.inputs
        self.limits: dict[Var, int] = {}
        self.measures: list[Value] = []
        self._lengths: dict[Hashable, Index] = {}

    def trim(self, product: Node) -> bool:
        """Add the product of weights and values in its shorter form, if it has one."""
        weights, values = product.inputs
        softmax, casts = self.producers.get(weights), []
        while softmax and softmax.op == "cast":
            casts.append(softmax)
            softmax = self.producers.get(softmax.inputs[0])
        if not softmax or softmax.op != "softmax" or softmax.attrs["axis"] % weights.type.rank != weights.type.rank - 1:
            return False
        self.sources, capacity = product.sources, weights.shape[-1]
        masking = self.producers.get(softmax.inputs[0])
        if not masking or not isinstance(capacity, int) or capacity < 2 or values.type.rank < 2:
            return False
        if (length := self._length(masking, capacity)) is None:
            return False
        shorter = self.call("softmax", self._shortened(masking.output, length), axis=-1)
        for cast in reversed(casts):
            shorter = self.cast(shorter, **cast.attrs)
        self.sources = product.sources
        self.matmul(shorter, self._prefix(values, -2, length))
        self.append(replace(self.nodes.pop(), outputs=product.outputs))
        return True

    def _is_scores(self, value: Value, steps: int = MAX_STEPS) -> bool:
        if (node := self.producers.get(value)) is None or not steps:
            return False
        if node.op == "matmul":
            return node.inputs[1].type.rank >= 2
        return is_elementwise(node) and any(self._is_scores(x, steps - 1) for x in node.inputs)

    def _length(self, masking: Node, capacity: int) -> Index | None:
        """`masking` adds a bias to the scores, or puts one in place of some."""
        scores = [x for x in masking.inputs if self._is_scores(x)]
        others = tuple(None if x in scores else x for x in masking.inputs)
        if masking.op not in ("add", "where") or len(scores) != 1 or scores[0].dtype != masking.output.dtype:
            return None
        if (masking.op, others) not in self._lengths:
            bias = self.call(masking.op, *[x or self.constant(0, scores[0].dtype) for x in others])
            if bias.shape[-1:] != (capacity,):
                return None
            bias = self.cast(bias, dtype="float32")
            # In a row that sees nothing no key lies below the rest, so all are read, as they would have been.
            is_hidden = self.less(bias, self.sub(self.reduce_max(bias, axes=(-1,), keepdims=True), HIDDEN_BELOW))
            counts = self.where(is_hidden, np.int64(0), np.arange(1, capacity + 1, dtype=np.int64))
            self.measures.append(self.maximum(self.reduce_max(counts), 0))
            symbol = Var(f"filled{len(self.limits)}", typical=capacity // 4 + 1)
            self.limits[symbol], self._lengths[masking.op, others] = (
                capacity,
                minimum(as_index(symbol), as_index(capacity)),
            )
        return self._lengths[masking.op, others]

    def _shortened(self, value: Value, length: Index) -> Any:
        if value.shape[-1:] in ((), (1,)):
            return value
        if not self._is_scores(value, MAX_STEPS + 1):
            return self._prefix(value, -1, length)
        node = self.producers[value]
        kept = node.inputs[:1] if node.op == "matmul" else ()
        inputs = [self._prefix(x, -1, length) if kept else self._shortened(x, length) for x in node.inputs[len(kept) :]]
        self.sources = node.sources
        return self.call(node.op, *kept, *inputs, **node.attrs)

    def _prefix(self, x: Value, axis: int, length: Index) -> Any:
        return self.slice(x, starts=(0,) * x.type.rank, sizes=replaced(x.shape, axis % x.type.rank, length))
