"""An ONNX model that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from tilewright.errors import ModelError, OptionError, UnsupportedError
from tilewright.files import PathLike
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.function import Function
from tilewright.frontends.onnx.functions import read_functions
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.labels import in_numbers
from tilewright.frontends.onnx.ports import UNKNOWN, read_ports
from tilewright.frontends.onnx.reading import Reader
from tilewright.frontends.onnx.schemas import read_opsets
from tilewright.frontends.onnx.storage import ExternalData, read_proto
from tilewright.frontends.onnx.values import KINDS
from tilewright.frontends.problems import blame
from tilewright.frontends.specialising import import_for_values
from tilewright.relay_like import Graph, Value
from tilewright.runtime.ports import Port


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """The shapes of `outputs` are what the model declares, which may be stale. Those of a graph are computed."""

    name: str  # What messages call the model.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _graph: SourceGraph = field(repr=False)
    _files: ExternalData = field(repr=False)

    @classmethod
    def load(cls, source: PathLike | onnx.ModelProto) -> OnnxModel:
        """Read a model, and refuse whatever in it can be refused without knowing the shapes."""
        path = None if isinstance(source, onnx.ModelProto) else Path(source)
        name = "the model" if path is None else os.fspath(path)
        with blame(name):
            proto = source if isinstance(source, onnx.ModelProto) else read_proto(Path(source))
        files, (proto, labels) = ExternalData(path), in_numbers(proto)
        graph = read_graph(proto, files, name)
        with blame(name):
            inputs, outputs = read_ports(proto)
        return cls(name, inputs, tuple(replace(x, labels=labels.get(x.name)) for x in outputs), graph, files)

    @property
    def function(self) -> Function:
        return Function(self.inputs, self._build, self._graph.outputs, draws=self._graph.draws, names_bind=False)

    def to_graph(self, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
        """The graph for inputs of these shapes, if the model is one. Only those with dynamic shapes need one."""
        if lacking := [port for port in self.inputs if port.name not in shapes and not port.is_static]:
            raise OptionError(f"{self.name} needs a shape for its input {lacking[0]}")
        fixed = {port.name: tuple(map(int, shapes.get(port.name, port.shape or ()))) for port in self.inputs}
        return import_for_values(self.function, fixed).whole_graph()

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        with blame(self.name):
            self._files.check_unchanged()
        outputs = self._graph.build(b, inputs, {}, self.name)
        for port, value in zip(self.outputs, outputs):
            with blame(f'{self.name}: the output "{port.name}"'):
                if not isinstance(value, Value):
                    raise UnsupportedError(f"it is {KINDS[type(value)]}, and only tensors are supported")
                if port.dtype not in (value.dtype, UNKNOWN):
                    raise ModelError(f"it is declared as {port.dtype}, but is {value.dtype}")
        return outputs


def read_graph(proto: onnx.ModelProto, files: ExternalData, name: str) -> SourceGraph:
    """The model's own graph. `name` is what messages call the model."""
    with blame(name):
        _check_whole(proto)
        opsets = read_opsets(proto.opset_import)
        reader = Reader(opsets, files, read_functions(proto, opsets))
        graph = reader.read(proto.graph)
    reader.refusals.raise_if_any(name)
    return graph


def _check_whole(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph"):
        raise ModelError("there is no graph; this is not an ONNX model, or it is truncated")
    if not proto.graph.output:
        raise ModelError("the graph has no outputs")
    if not proto.opset_import:
        raise ModelError("the model declares no opset; it may be truncated")
