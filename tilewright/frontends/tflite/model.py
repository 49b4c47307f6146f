"""A TFLite model that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.files import PathLike
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.function import Function
from tilewright.frontends.problems import blame
from tilewright.frontends.tflite.reading import read_subgraph
from tilewright.frontends.tflite.resource_state import ResourceVariable, resource_variables
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.subgraphs import Subgraph
from tilewright.frontends.tflite.tensors import COMPLEX, Tensor
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.state import StateSlot


@dataclass(frozen=True, eq=False)
class TfliteModel:
    """The shapes of `outputs` are what the model declares, which may be stale. Those of a graph are computed.

    The variable tensors and then the resource variables are state, and so the last inputs and outputs.
    """

    name: str  # What messages call the model.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Subgraph = field(repr=False)
    resources: tuple[ResourceVariable, ...] = field(repr=False)

    @classmethod
    def load(cls, path: PathLike, signature: str | None = None) -> TfliteModel:
        name = os.fspath(path)
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise ModelError(f"{name}: the file cannot be read: {error.strerror or error}") from None
        graph = read_subgraph(content, signature, name)
        with blame(name):
            inputs, outputs = (
                tuple(_port(label, graph.tensors[index]) for label, index in side)
                for side in (graph.inputs, graph.outputs)
            )
            kept = tuple(_variable_port(label, index, graph) for label, index in graph.variables)
            resources = resource_variables(graph)
        for variable in (each for each in resources if each.is_assigned):
            label, taken = variable.name, {port.name for port in inputs + outputs + kept}
            while label in taken:
                label += f"#{variable.number}"
            kept += (Port(label, variable.initial.shape, variable.initial.dtype.name),)
        return cls(name, inputs + kept, outputs + kept, graph, resources)

    @property
    def function(self) -> Function:
        offsets, function = self.offsets, self.returning([*self.graph.outputs, *self.graph.variables])
        initial = [None if name in offsets else _initial(self.graph.tensors[n]) for name, n in self.graph.variables]
        initial += [each.initial for each in self.resources if each.is_assigned]

        def moved(op: Callable[..., Value], ports: Sequence[Port], values: Sequence[Value]) -> list[Value]:
            return [op(x, offsets[port.name]) if port.name in offsets else x for port, x in zip(ports, values)]

        def build(b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
            return moved(b.sub, self.outputs, function.build(b, moved(b.add, self.inputs, inputs)))

        return replace(function, build=build, state=tuple(map(StateSlot, initial)))

    @property
    def offsets(self) -> dict[str, int]:
        """State of a dynamic shape can only start as zeros, so it is kept less these zero points, wrapping."""
        dynamic = {port.name for port in self.inputs if any(isinstance(size, str) for size in port.shape or ())}
        initial = {name: _initial(self.graph.tensors[index]) for name, index in self.graph.variables if name in dynamic}
        return {name: int(first.flat[0]) for name, first in initial.items() if first is not None and first.size}

    @property
    def default_shapes(self) -> dict[str, tuple[int, ...]]:
        """Converters leave every batch dynamic, and LiteRT runs the stored size of it unless it is told otherwise."""
        tensors = {name: self.graph.tensors[index] for name, index in self.graph.inputs}
        return {name: x.shape for name, x in tensors.items() if x.dynamic_axes == (0,) and len(x.shape) > 1}

    def returning(self, outputs: Sequence[tuple[str, int]]) -> Function:
        """The model with these tensors as its outputs, under these names, and then the resource variables."""
        names, indices = zip(*outputs)
        count = len(self.graph.inputs) + len(self.graph.variables)

        def build(b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
            changing = dict(zip([each.number for each in self.resources if each.is_assigned], inputs[count:]))
            fixed = {each.number: b.constant(each.initial) for each in self.resources if not each.is_assigned}
            return self.graph.build(b, inputs[:count], indices, self.name, Resources(changing, fixed))

        names += tuple(port.name for port in self.inputs[count:])
        return Function(self.inputs, build, names, draws=self.graph.draws)


def _initial(variable: Tensor) -> Array | None:
    """LiteRT fills a variable of int8 with its zero point, and any other with zeros."""
    if variable.dtype != "int8" or variable.quantization is None or not variable.quantization.zero.any():
        return None
    return np.full(variable.shape, variable.quantization.zero.flat[0], np.int8)


def _variable_port(name: str, index: int, graph: Subgraph) -> Port:
    """The state of a recurrent layer has a row for each sequence, so a dynamic batch is its size too."""
    variable = graph.tensors[index]
    port = _port(name, replace(variable, dynamic_axes=()))
    node = next((each for each in graph.nodes if index in each.updates.values()), None)
    if node is None or len(variable.shape) != 2:
        return port
    batch = 1 if node.options.get("time_major") else 0
    inputs = {number: (label, graph.tensors[number]) for label, number in graph.inputs}
    if node.inputs[0] in inputs:
        choices = [(*inputs[node.inputs[0]], batch)]
    else:
        is_symbolic = batch in graph.tensors[node.inputs[0]].dynamic_axes
        choices = [(*each, axis) for axis in (0, 1) for each in inputs.values() if is_symbolic]
    for label, x, axis in choices:
        if axis in x.dynamic_axes and x.shape[axis] == variable.shape[0]:
            return replace(port, shape=(f"{label}_{axis}", variable.shape[1]))
    return port


def _port(name: str, tensor: Tensor) -> Port:
    if tensor.dtype == COMPLEX:
        raise UnsupportedError(f'"{name}" is {COMPLEX}, and inputs and outputs must be real')
    dims = (f"{name}_{axis}" if axis in tensor.dynamic_axes else size for axis, size in enumerate(tensor.shape))
    return Port(name, tuple(dims), tensor.dtype)
