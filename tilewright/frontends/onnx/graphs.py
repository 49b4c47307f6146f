"""An ONNX graph that has been read and checked: the model's own, or one that is an attribute of a node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.nodes import SourceNode, describe_operator, read_node
from tilewright.frontends.onnx.ordering import needed_nodes
from tilewright.frontends.onnx.tensors import to_array, to_dtype
from tilewright.frontends.problems import Refusals, blame
from tilewright.relay_like import TensorType, Value

MAX_NESTING = 24  # Of graphs in graphs.


@dataclass(frozen=True)
class Reader:
    """What reading a graph depends on, beside the graph."""

    opsets: Mapping[str, int]
    path: Path | None
    refusals: Refusals
    outer: tuple[frozenset[str], ...] = ()  # The names that each enclosing graph defines.

    def read(self, graph: onnx.GraphProto) -> SourceGraph:
        if len(self.outer) > MAX_NESTING:
            raise ModelError(f"graphs are nested more than {MAX_NESTING} deep")
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initialisers are not supported")
        own = frozenset(
            [x.name for x in (*graph.input, *graph.initializer)] + [x for n in graph.node for x in n.output]
        )
        inner, nodes = replace(self, outer=(*self.outer, own)), []
        for name, node in needed_nodes(graph, lambda value: any(value in names for names in self.outer)):
            with self.refusals.watch(name, describe_operator(node, self.opsets)):
                nodes.append(read_node(name, node, self.opsets, self.path, inner.read))
        outputs = tuple(value.name for value in graph.output)
        reads = Counter([name for node in nodes for name in (*node.inputs, *node.captures) if name] + list(outputs))
        # An input that has an initialiser is a weight, which is how older models list those.
        weights = {tensor.name for tensor in graph.initializer}
        return SourceGraph(
            tuple(value.name for value in graph.input if value.name not in weights),
            outputs,
            tuple(name for name in reads if name not in own),
            tuple(map(_declared, graph.output)),
            tuple(nodes),
            {} if self.refusals else {t.name: _read_weight(t, self.path) for t in graph.initializer if t.name in reads},
            reads,
        )


@dataclass(frozen=True, eq=False)
class SourceGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]  # What it reads of the enclosing graphs.
    declared: tuple[tuple[tuple[int, ...], str], ...]  # Each output's shape, with 0 for an open size, and its dtype.
    nodes: tuple[SourceNode, ...] = field(repr=False)
    weights: Mapping[str, Value] = field(repr=False)
    reads: Mapping[str, int] = field(repr=False)  # How often nodes and outputs use each value.

    def build(self, b: FoldingBuilder, inputs: Sequence[Any], captured: Mapping[str, Any], name: str = "") -> list[Any]:
        """Add the graph's nodes to `b`, and return its outputs. `name` is the model's, if this is its own graph."""
        if len(inputs) != len(self.inputs):
            raise ModelError(f"its graph takes {len(self.inputs)} inputs, and is given {len(inputs)}")
        values = {**{each: captured[each] for each in self.captures}, **self.weights, **dict(zip(self.inputs, inputs))}
        unread, refusals, caller = Counter(self.reads), Refusals(), b.sources
        b.stager.scopes.append(values)
        try:
            for node in self.nodes:
                read = [each for each in (*node.inputs, *node.captures) if each]
                # Nothing is known about what follows a refused node, so that is passed over.
                if all(each in values for each in read):
                    b.sources = (*caller[:1], node.name)
                    with blame(name), refusals.watch(node.name, node.operator):
                        self._convert(node, b, values)
                unread.subtract(read)
                for each in read:
                    if not unread[each]:
                        values.pop(each, None)
        finally:
            b.stager.scopes.pop()
            b.sources = caller
            # Also if the import stops at a question, so that the user need not run a stage to hear of these.
            refusals.raise_if_any(name or "its graph")
        return [values[each] for each in self.outputs]

    def _convert(self, node: SourceNode, b: FoldingBuilder, values: dict[str, Any]) -> None:
        keywords = dict(node.keywords)
        if "captured" in node.converter.keywords:
            keywords["captured"] = {name: values[name] for name in node.captures}
        results = node.converter.run(b, [values[name] if name else None for name in node.inputs], keywords)
        values.update((name, result) for name, result in zip(node.outputs, results) if name in self.reads)
        for position in range(len(results), len(node.outputs)):
            if node.outputs[position] in self.reads:
                raise UnsupportedError(f"its output number {position + 1} is used, but not supported")


def _declared(value: onnx.ValueInfoProto) -> tuple[tuple[int, ...], str]:
    tensor = value.type.tensor_type
    shape = tuple(max(dim.dim_value, 0) for dim in tensor.shape.dim)
    return shape, to_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)


def _read_weight(tensor: onnx.TensorProto, model_path: Path | None) -> Value:
    with blame(f'the initialiser "{tensor.name}"'):
        array = to_array(tensor, model_path)
        return Value(str(tensor.name), TensorType(array.shape, array.dtype.name), array)
