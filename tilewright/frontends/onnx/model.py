"""An ONNX model that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from tilewright.errors import ModelError, OptionError, UnsupportedError
from tilewright.files import PathLike
from tilewright.frontends.onnx.folding import FoldingBuilder
from tilewright.frontends.onnx.nodes import SourceNode, describe_operator, read_node, read_opsets
from tilewright.frontends.onnx.ordering import needed_nodes
from tilewright.frontends.onnx.ports import read_ports
from tilewright.frontends.onnx.problems import Refusals, blame
from tilewright.frontends.onnx.storage import read_proto
from tilewright.frontends.onnx.tensors import to_array
from tilewright.relay_like import Graph, TensorType, Value
from tilewright.runtime.ports import Port


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """The shapes of `outputs` are what the model declares, which may be stale. Those of a graph are computed."""

    name: str  # What messages call the model.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _nodes: tuple[SourceNode, ...] = field(repr=False)
    _weights: Mapping[str, Value] = field(repr=False)
    _used: frozenset[str] = field(repr=False)  # The values that a node reads or the model returns.

    @classmethod
    def load(cls, source: PathLike | onnx.ModelProto) -> OnnxModel:
        """Read a model, and refuse whatever in it can be refused without knowing the shapes."""
        path = None if isinstance(source, onnx.ModelProto) else Path(source)
        name = "the model" if path is None else os.fspath(path)
        nodes, refusals = [], Refusals()
        with blame(name):
            proto = source if isinstance(source, onnx.ModelProto) else read_proto(Path(source))
            _check_graph(proto)
            opsets = read_opsets(proto)
            for node_name, node in needed_nodes(proto.graph):
                with refusals.watch(node_name, describe_operator(node, opsets)):
                    nodes.append(read_node(node_name, node, opsets, path))
        refusals.raise_if_any(name)
        with blame(name):
            inputs, outputs = read_ports(proto)
            used = frozenset([value for node in nodes for value in node.inputs if value] + [p.name for p in outputs])
            weights = {t.name: _read_weight(t, path) for t in proto.graph.initializer if t.name in used}
        return cls(name, inputs, outputs, tuple(nodes), weights, used)

    def to_graph(self, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
        """The graph for inputs of these shapes. Only those with open dimensions need one."""
        b, refusals = FoldingBuilder(), Refusals()
        values = dict(self._weights)
        with blame(self.name):
            for port in self.inputs:
                shape = shapes.get(port.name, port.shape if port.is_static else None)
                if shape is None:
                    raise OptionError(f"{self.name} needs a shape for its input {port}")
                values[port.name] = b.input(port.name, shape, port.dtype)
            for node in self._nodes:
                # Nothing is known about what follows a refused node, so that is passed over.
                if all(name in values for name in node.inputs if name):
                    with refusals.watch(node.name, node.operator):
                        self._convert(node, b, values)
        refusals.raise_if_any(self.name)
        for port in self.outputs:
            if (found := values[port.name].dtype) != port.dtype:
                raise ModelError(f'{self.name}: the output "{port.name}" is declared as {port.dtype}, but is {found}')
        return b.graph([port.name for port in self.outputs], [values[port.name] for port in self.outputs])

    def _convert(self, node: SourceNode, b: FoldingBuilder, values: dict[str, Value]) -> None:
        b.sources = (node.name,)
        results = node.converter.run(b, [values[name] if name else None for name in node.inputs], node.keywords)
        values.update(zip(node.outputs, results))
        for position in range(len(results), len(node.outputs)):
            if node.outputs[position] in self._used:
                raise UnsupportedError(f"its output number {position + 1} is used, but not supported")


def _check_graph(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph"):
        raise ModelError("there is no graph; this is not an ONNX model, or it is truncated")
    if not proto.graph.output:
        raise ModelError("the graph has no outputs")
    if proto.graph.sparse_initializer:
        raise UnsupportedError("sparse initialisers are not supported")


def _read_weight(tensor: onnx.TensorProto, model_path: Path | None) -> Value:
    with blame(f'the initialiser "{tensor.name}"'):
        array = to_array(tensor, model_path)
        return Value(str(tensor.name), TensorType(array.shape, array.dtype.name), array)
