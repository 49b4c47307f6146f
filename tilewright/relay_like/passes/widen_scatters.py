"""A write through a view of the state, as in `cache[layer, :, :, positions] = new`, as one scatter into all of it.

It is imported as a slice, a scatter into that, and a concatenation with the rest, which would copy the whole. This
follows which *box* of the state each of those values holds, until the boxes add up to the state again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code


@dataclass(frozen=True)
class _Box:
    """The part of `whole` that a value holds. The value may have more or fewer axes of size 1."""

    whole: Value
    spans: tuple[range, ...]

    def axes(self, shape: Sequence[Any]) -> dict[int, int] | None:
        """For each longer axis of a value of that shape, the axis of the whole. None if it has other sizes."""
        theirs = [axis for axis, size in enumerate(shape) if size != 1]
        ours = [axis for axis, span in enumerate(self.spans) if len(span) != 1]
        return dict(zip(theirs, ours)) if [shape[n] for n in theirs] == [len(self.spans[n]) for n in ours] else None

    def is_full(self, first: int = 0) -> bool:
        return tuple(map(len, self.spans[first:])) == self.whole.shape[first:]

    def meets(self, other: _Box) -> bool:
        return all(a.start < b.stop and b.start < a.stop for a, b in zip(self.spans, other.spans))


def widen_scatters(graph: Graph) -> Graph:
    for taken, given in graph.state_pairs:
        state, last = graph.inputs[taken], graph.producers.get(graph.outputs[given])
        if not (state.type.is_static and state.type.size and last and last.op in ("concat", "reshape")):
            continue
        b = _Widener(graph, state)
        for node in graph.nodes:
            b.add_node(node)
        # A scatter into a part that is not put back is better left small.
        if (result := b.wholes.get(last.output)) in b.written:
            outputs = replaced(graph.outputs, given, result)
            graph = eliminate_dead_code(replace(graph, nodes=tuple(b.nodes), outputs=outputs))
    return graph


class _Widener(GraphBuilder):
    def __init__(self, graph: Graph, state: Value) -> None:
        super().__init__()
        self.inputs += graph.inputs
        self.wholes: dict[Value, Value] = {}  # For the values that have turned out to be all of a scatter's result.
        self.written: dict[Value, _Box] = {}  # For each such result: the box of its operand that it may differ in.
        self._boxes = {state: _Box(state, tuple(map(range, _sizes(state))))}

    def add_node(self, node: Node) -> None:
        self.sources = node.sources
        node = node.substitute(self.wholes)
        box = self._box(node) if node.inputs and node.inputs[0] in self._boxes else None
        if box is None or box.axes(node.output.shape) is None:
            self.append(node)
        elif box.is_full() and node.output.shape == box.whole.shape:
            self.wholes[node.output] = box.whole
            self.append(Node("reshape", (box.whole,), {"shape": box.whole.shape}, node.outputs, node.sources))
        else:
            self._boxes[node.output] = box
            part = self.slice(box.whole, starts=tuple(x.start for x in box.spans), sizes=tuple(map(len, box.spans)))
            self.append(Node("reshape", (part,), {"shape": node.output.shape}, node.outputs, node.sources))

    def _box(self, node: Node) -> _Box | None:
        box = self._boxes[node.inputs[0]]
        axes = box.axes(node.inputs[0].shape) or {}
        if not (node.outputs[0].type.is_static and node.outputs[0].type.size):
            return None
        match node.op:
            case "reshape":
                return box
            case "slice" if set(node.attrs["steps"] or ()) <= {1}:
                return _sliced(box, axes, node)
            case "concat" if all(x in self._boxes for x in node.inputs):
                return self._joined([self._boxes[x] for x in node.inputs], node)
            case "scatter_nd" if node.inputs[1].shape[-1] == 1 and node.inputs[1].dtype != "uint64":
                axis = axes.get(node.attrs["axis"] % node.output.type.rank)
                return None if axis is None or not box.is_full(axis) else self._scattered(box, axis, node)
        return None

    def _scattered(self, box: _Box, axis: int, node: Node) -> _Box:
        """Each index is preceded by those of the box along the axes before it."""
        _, indices, updates = node.inputs
        rows, outer = indices.shape[:-1], tuple(map(len, box.spans[:axis]))
        grid = np.stack(np.meshgrid(*box.spans[:axis], [0], indexing="ij"), -1).astype(np.int64)
        grid = grid.reshape(*outer, *[1] * len(rows), axis + 1)
        places = self.where(np.arange(axis + 1) == axis, self.cast(indices, dtype="int64"), grid)
        updates = self.reshape(updates, shape=(*outer, *rows, *box.whole.shape[axis + 1 :]))
        result = self.scatter_nd(box.whole, places, updates, reduction=node.attrs["reduction"])
        self.written[result], self._boxes[result] = box, _Box(result, tuple(map(range, _sizes(result))))
        return _Box(result, box.spans)

    def _joined(self, parts: Sequence[_Box], node: Node) -> _Box | None:
        first, last = parts[0].spans, parts[-1].spans
        if len(differing := [n for n in range(len(first)) if first[n] != last[n]]) != 1:
            return None
        [axis], stop = differing, first[differing[0]].start
        for part in parts:
            if part.spans != replaced(first, axis, range(stop, part.spans[axis].stop)):
                return None
            stop = part.spans[axis].stop
        for whole in dict.fromkeys(part.whole for part in parts):
            box = _Box(whole, replaced(first, axis, range(first[axis].start, stop)))
            is_along = (box.axes(node.output.shape) or {}).get(node.attrs["axis"] % node.output.type.rank) == axis
            if is_along and all(self._is_unchanged(part, whole) for part in parts):
                return box
        return None

    def _is_unchanged(self, part: _Box, whole: Value) -> bool:
        """Whether `whole` holds in that box what the part does."""
        while whole is not part.whole and whole in self.written and not self.written[whole].meets(part):
            whole = self.written[whole].whole
        return whole is part.whole


def _sliced(box: _Box, axes: dict[int, int], node: Node) -> _Box | None:
    spans, starts = list(box.spans), node.attrs["starts"]
    if not all(isinstance(start, int) for start in starts):
        return None
    for own, axis in axes.items():
        spans[axis] = spans[axis][starts[own] :][: _sizes(node.output)[own]]
    return _Box(box.whole, tuple(spans))


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape if isinstance(size, int)]
