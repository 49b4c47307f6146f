"""Writing layers in ONNX's QDQ form: float operators between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, helper

from tilewright.driver.quantize.grids import Grid, quantize_bias, quantize_weights
from tilewright.driver.quantize.network import Names, Network, rewired
from tilewright.driver.quantize.placement import Layer, make_plan
from tilewright.dtypes import Array
from tilewright.errors import ModelError


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that is needed to write any of a network's layers in integers."""

    network: Network
    grids: Mapping[str, Grid]  # Of the activations.
    per_channel: bool


@dataclass(frozen=True)
class Switch:
    """The names around a layer that is computed both ways."""

    flag: str  # An input, which is true to pass on the integer result.
    exact: str
    rounded: str


def write_quantized(recipe: Recipe, layers: Sequence[Layer]) -> Network:
    """A result keeps its name for the value after rounding, so outputs and subgraphs need no change."""
    plan, writer = make_plan(recipe.network, layers), _Writer(recipe)
    # A layer is written where its last node stood, when all that it reads is there.
    ends = {layer.nodes[-1].name: layer for layer in layers}
    inside, movers = {node.name for layer in layers for node in layer.nodes}, {node.name for node in plan.movers}
    for node in recipe.network.nodes:
        if layer := ends.get(node.name):
            writer.round_result(writer.layer(layer), layer.result)
        elif node.name in movers:
            results = [writer.names.fresh(f"{name}_float") for name in node.output]
            writer.nodes.append(rewired(node, [writer.rounded(node.input[0]), *node.input[1:]], results))
            for result, name in zip(results, node.output):
                writer.round_result(result, name)
        elif node.name not in inside:
            writer.nodes.append(node)
    return writer.network()


def write_switchable(recipe: Recipe, layers: Sequence[Layer]) -> tuple[Network, dict[Layer, Switch]]:
    """A network that computes each layer in float and in integers, and is told at run time which to pass on.

    One compilation of it stands in for every mixture of precisions. Movers stay in float: they commute with rounding.
    """
    writer, switches = _Writer(recipe), {}
    ends = {layer.nodes[-1].name: layer for layer in layers}
    for node in recipe.network.nodes:
        if not (layer := ends.get(node.name)):
            writer.nodes.append(node)
            continue
        roles = ("flag", "exact", "rounded")
        switches[layer] = switch = Switch(*(writer.names.fresh(f"{layer.result}_{role}") for role in roles))
        writer.nodes.append(rewired(node, node.input, [switch.exact]))
        writer.pair(writer.layer(layer), layer.result, switch.rounded)
        writer.emit("Where", [switch.flag, switch.rounded, switch.exact], layer.result)
    shell = onnx.ModelProto()
    shell.CopyFrom(recipe.network.shell)
    shell.graph.input.extend(
        helper.make_tensor_value_info(s.flag, onnx.TensorProto.BOOL, ()) for s in switches.values()
    )
    return replace(writer.network(), shell=shell), switches


class _Writer:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._constants = recipe, dict(recipe.network.constants)
        self.names = Names.beside(recipe.network)
        self.nodes: list[NodeProto] = []
        self._rounded: dict[Hashable, str] = {}
        self._parameters: dict[Grid, list[str]] = {}

    def network(self) -> Network:
        return replace(self._recipe.network, nodes=tuple(self.nodes), constants=self._constants)

    def emit(self, operator: str, inputs: Sequence[str], output: str, axis: int | None = None) -> str:
        self.nodes.append(
            helper.make_node(operator, inputs, [output], self.names.fresh(f"{output}/{operator}"), axis=axis)
        )
        return output

    def layer(self, layer: Layer) -> str:
        """Writes the layer's nodes on rounded operands. Returns the name of their result, which is not yet rounded."""
        renamed = {name: self.rounded(name) for name in layer.operands} | self._weights(layer)
        for node in layer.nodes:
            inputs = [renamed.get(name, name) for name in node.input]
            renamed[node.output[0]] = self.names.fresh(f"{node.output[0]}_float")
            self.nodes.append(rewired(node, inputs, [renamed[node.output[0]]]))
        return renamed[layer.result]

    def rounded(self, name: str) -> str:
        """The activation as integer layers read it. Readers in float keep the original."""
        if name not in self._rounded:
            self._rounded[name] = self.pair(name, name, self.names.fresh(f"{name}_dequantized"))
        return self._rounded[name]

    def round_result(self, source: str, name: str) -> None:
        self._rounded[name] = self.pair(source, name, name)

    def pair(self, source: str, tensor: str, output: str) -> str:
        """Rounds `source` to the grid of the activation `tensor`."""
        parameters = self._stored(self._recipe.grids[tensor], tensor)
        integers = self.emit("QuantizeLinear", [source, *parameters], self.names.fresh(f"{tensor}_quantized"))
        return self.emit("DequantizeLinear", [integers, *parameters], output)

    def _weights(self, layer: Layer) -> dict[str, str]:
        if not layer.weights:
            return {}
        weights, bias = self._constants[layer.weights], self._constants.get(layer.bias)
        if not all(np.isfinite(each).all() for each in (weights, bias) if each is not None):
            raise ModelError(f'the weights or the bias of the layer "{layer.name}" hold NaN or infinity')
        operand = self._recipe.grids[layer.operands[0]]
        steps, grid = quantize_weights(weights, layer.axis, bias, operand, per_channel=self._recipe.per_channel)
        if (key := (layer.weights, grid.axis, grid.scale.tobytes())) not in self._rounded:  # Layers may share weights.
            self._rounded[key] = self._dequantized(layer.weights, steps, grid)
        found = {layer.weights: self._rounded[key]}
        if bias is not None:
            found[layer.bias] = self._dequantized(layer.bias, *quantize_bias(bias, operand, grid))
        return found

    def _dequantized(self, name: str, steps: Array, grid: Grid) -> str:
        inputs = [self._constant(f"{name}_quantized", steps), *self._stored(grid, name)]
        return self.emit("DequantizeLinear", inputs, self.names.fresh(f"{name}_dequantized"), grid.axis)

    def _stored(self, grid: Grid, name: str) -> list[str]:
        if grid not in self._parameters:
            scale, zero = self._constant(f"{name}_scale", grid.scale), self._constant(f"{name}_zero_point", grid.zero)
            self._parameters[grid] = [scale, zero]
        return self._parameters[grid]

    def _constant(self, stem: str, array: Array) -> str:
        self._constants[name := self.names.fresh(stem)] = array
        return name
