"""Attention over a cache of fixed length reads only as far as its mask lets any query see.

A prompt also skips the scores above the last diagonal on which any is seen, which under a causal mask is half of them.
How far that is depends on values, so it is a *measured* size: a kernel works it out from the mask, and those after it
are given it. What lies beyond has a weight of exactly zero, whether or not it was ever written. It would make a
difference only if it were NaN or infinite, or had a score that outweighs a finite mask.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.control import control_node
from tilewright.relay_like.dimensions import typical_value
from tilewright.relay_like.graph import MEASURE, Graph, Node, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.rewrite import VIEWS, is_elementwise
from tilewright.relay_like.passes.skip_masked_keys import MIN_QUERIES
from tilewright.relay_like.registry import attribute_key
from tilewright.runtime.sizing import Dimension
from tilewright.te.expr import from_index
from tilewright.te.index import Index, Var, as_index, minimum

# A key whose bias lies this far below its row's highest is hidden. Masks use -1e9, the lowest float, or -infinity.
HIDDEN_BELOW = 9e8
MAX_STEPS = 10  # Of arithmetic on the scores.
# Through these, a score stays near what a score of zero gives, so long as it is none of the operands listed.
_STEADY = {"div": (1,), "where": (0,)} | dict.fromkeys(("add", "sub", "mul", "cast", "tanh", "minimum", "maximum"), ())


def trim_attention(graph: Graph) -> Graph:
    """The caches are the state."""
    caches = {graph.inputs[n] for n, _ in graph.state_pairs}
    cached = _from_caches(graph, caches)
    if not any(x.op == "matmul" and x.inputs[1] in cached for x in graph.nodes):
        return graph
    # Layers then share their mask, and with it its length.
    graph = eliminate_common_subexpressions(graph)
    b = _Trimmer(graph, cached := _from_caches(graph, caches))
    for node in graph.nodes:
        if not (node.op == "matmul" and node.inputs[1] in cached and b.trim(node)):
            b.append(node)
    return eliminate_dead_code(replace(graph, nodes=tuple(b.nodes)))


def _from_caches(graph: Graph, caches: set[Value]) -> set[Value]:
    """The caches, and what they become by writes, views, and arithmetic such as a scale or a cast."""
    cached = set(caches)
    for node in graph.nodes:
        moves = node.op in (*VIEWS, "broadcast_to", "scatter_nd", "scatter_elements")
        computes = is_elementwise(node) and dtypes.is_float(node.outputs[0].dtype)
        if (moves or computes) and not cached.isdisjoint(node.inputs[:1] if moves else node.inputs):
            cached.update(node.outputs)
    return cached


class _Trimmer(GraphBuilder):
    def __init__(self, graph: Graph, cached: set[Value]) -> None:
        super().__init__()
        self._cached = cached
        self.inputs += graph.inputs
        self._sizes: dict[tuple[str, Value], Index] = {}
        self._biases: dict[Hashable, Value] = {}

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
        [scores] = softmax.inputs
        if not self._is_scores(scores) or not isinstance(capacity, int) or capacity < 2 or values.type.rank < 2:
            return False
        if (bias := self._bias(scores)) is None or bias.shape[-1:] != (capacity,):
            return False
        length, rows = self._measure("filled", bias, capacity), weights.shape[-2:-1]
        is_prompt = bool(rows) and bias.shape[-2:-1] == rows and as_index(rows[0]).hi >= MIN_QUERIES
        band = {"band": (None, from_index(self._measure("reach", bias, capacity)))} if is_prompt else {}
        shorter = self._shortened(scores, length)
        shorter = self.banded_softmax(shorter, **band) if band else self.softmax(shorter, axis=-1)
        for cast in reversed(casts):
            shorter = self.cast(shorter, **cast.attrs)
        self.sources = product.sources
        self.call("banded_matmul" if band else "matmul", shorter, self._prefix(values, -2, length), **band)
        self.append(replace(self.nodes.pop(), outputs=product.outputs))
        return True

    def _is_scores(self, value: Value, steps: int = MAX_STEPS) -> bool:
        if (node := self.producers.get(value)) is None or not steps:
            return False
        if node.op == "matmul":
            return node.inputs[1] in self._cached and node.inputs[1].type.rank >= 2
        return is_elementwise(node) and any(self._is_scores(x, steps - 1) for x in node.inputs)

    def _bias(self, value: Value, steps: int = MAX_STEPS) -> Value | None:
        """What `value` would be if every product of queries and keys were zero: all its masks, taken together."""
        if not self._is_scores(value, steps):
            return value
        if (node := self.producers[value]).op == "matmul":
            return self._biases.setdefault(value.dtype, self.constant(0, value.dtype))
        if node.op not in _STEADY or any(self._is_scores(node.inputs[n], steps - 1) for n in _STEADY[node.op]):
            return None
        if None in (inputs := [self._bias(x, steps - 1) for x in node.inputs]):
            return None
        if (key := (node.op, *inputs, attribute_key(node.attrs))) not in self._biases:
            self._biases[key] = self.call(node.op, *inputs, **node.attrs)
        return self._biases[key]

    def _measure(self, what: str, bias: Value, capacity: int) -> Index:
        """The keys up to the last that is seen ("filled"), or the highest diagonal on which one is ("reach")."""
        if (what, bias) not in self._sizes:
            floats = self.cast(bias, dtype="float32")
            # In a row that sees nothing no key lies below the rest, so all are read, as they would have been.
            is_hidden = self.less(floats, self.sub(self.reduce_max(floats, axes=(-1,), keepdims=True), HIDDEN_BELOW))
            counts = self.where(is_hidden, np.int64(0), np.arange(1, capacity + 1, dtype=np.int64))
            counts = self.reduce_max(counts, axes=(-1,))
            if what == "reach":
                counts = self.sub(counts, self.add(self.arange(count=bias.shape[-2]), 1))
            symbol = Var(f"{what}{len(self._sizes)}", typical=typical_value(Dimension(what, 0, capacity, "history")))
            found = [self.maximum(self.reduce_max(counts), 0)]
            self.append(control_node(MEASURE, found, (), (), self.sources, limit=capacity, defines=[symbol]))
            self._sizes[what, bias] = minimum(as_index(symbol), as_index(capacity))
        return self._sizes[what, bias]

    def _shortened(self, value: Value, length: Index, steps: int = MAX_STEPS) -> Any:
        if value.shape[-1:] in ((), (1,)):
            return value
        if not self._is_scores(value, steps):
            return self._prefix(value, -1, length)
        if (node := self.producers[value]).op == "matmul":
            inputs = [node.inputs[0], self._prefix(node.inputs[1], -1, length)]
        else:
            inputs = [self._shortened(x, length, steps - 1) for x in node.inputs]
        self.sources = node.sources
        return self.call(node.op, *inputs, **node.attrs)

    def _prefix(self, x: Value, axis: int, length: Index) -> Any:
        return self.slice(x, starts=(0,) * x.type.rank, sizes=replaced(x.shape, axis % x.type.rank, length))
