"""Writing layers in ONNX's QDQ form: float operators between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.onnx.schemas import read_opsets
from tilewright.quantizer.grids import SMALLEST_SCALE, Grid, quantize_bias, quantize_weights
from tilewright.quantizer.network import Names, Network, kind, rewired
from tilewright.quantizer.outliers import RowScaling
from tilewright.quantizer.placement import Layer, make_plan

AXES_AS_INPUT = 18  # The opset from which ReduceMax takes them so.


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that is needed to write any of a network's layers in integers."""

    network: Network
    grids: Mapping[str, Grid]  # Of the activations.
    scalings: Mapping[Layer, RowScaling]  # Of the layers whose left operand has outliers.
    per_channel: bool


@dataclass(frozen=True)
class Switch:
    """The names around a layer that is computed both ways."""

    flag: str  # An input, which is true to pass on the integer result.
    exact: str
    rounded: str


def write_quantized(recipe: Recipe, layers: Sequence[Layer]) -> Network:
    """A result keeps its name for the value after rounding, so outputs and subgraphs need no change."""
    plan, writer = make_plan(recipe.network, layers, recipe.scalings), _Writer(recipe)
    # A layer is written where its last node stood, when all that it reads is there.
    ends = {layer.nodes[-1].name: layer for layer in layers}
    inside, movers = {node.name for layer in layers for node in layer.nodes}, {node.name for node in plan.movers}
    for node in recipe.network.nodes:
        if layer := ends.get(node.name):
            writer.layer(layer, layer.result)
        elif node.name in movers:
            results = [writer.names.fresh(f"{name}_float") for name in node.output]
            writer.nodes.append(rewired(node, [writer.rounded(node.input[0]), *node.input[1:]], results))
            for result, name in zip(results, node.output):
                writer.round_result(result, name, name)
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
        writer.layer(layer, switch.rounded)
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
        self._rows: dict[RowScaling, tuple[str, str]] = {}
        self._parameters: dict[Grid, list[str]] = {}

    def network(self) -> Network:
        return replace(self._recipe.network, nodes=tuple(self.nodes), constants=self._constants)

    def emit(self, operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        name = self.names.fresh(f"{output}/{operator}")
        self.nodes.append(helper.make_node(operator, inputs, [output], name, **attributes))
        return output

    def layer(self, layer: Layer, output: str) -> None:
        """Writes the layer's nodes on rounded operands."""
        if not all(np.isfinite(self._constants[name]).all() for name in (layer.weights, layer.bias) if name):
            raise ModelError(f'the weights or the bias of the layer "{layer.name}" hold NaN or infinity')
        scaling = self._recipe.scalings.get(layer)
        nodes, renamed = self._by_rows(layer, scaling) if scaling else self._by_grids(layer)
        for node in nodes:
            inputs = [renamed.get(name, name) for name in node.input]
            is_output = node is nodes[-1] and not layer.convolutional
            renamed[node.output[0]] = output if is_output else self.names.fresh(f"{node.output[0]}_float")
            self.nodes.append(rewired(node, inputs, [renamed[node.output[0]]]))
        if layer.convolutional:
            self.round_result(renamed[layer.result], layer.result, output)

    def rounded(self, name: str) -> str:
        """The activation as integer layers read it. Readers in float keep the original."""
        if name not in self._rounded:
            self._rounded[name] = self._pair(name, self._recipe.grids[name], name)
        return self._rounded[name]

    def round_result(self, source: str, tensor: str, output: str) -> None:
        self._rounded[output] = self._pair(source, self._recipe.grids[tensor], tensor, output)

    def _pair(self, source: str, grid: Grid, stem: str, output: str = "") -> str:
        parameters = self._stored(grid, stem)
        integers = self.emit("QuantizeLinear", [source, *parameters], self.names.fresh(f"{stem}_quantized"))
        return self.emit("DequantizeLinear", [integers, *parameters], output or self.names.fresh(f"{stem}_dequantized"))

    def _by_grids(self, layer: Layer) -> tuple[Sequence[NodeProto], dict[str, str]]:
        """The nodes to write, and what they read in place of the float tensors."""
        renamed = {name: self.rounded(name) for name in layer.operands}
        if layer.weights:
            operand, bias = self._recipe.grids[layer.operands[0]], self._constants.get(layer.bias)
            renamed[layer.weights], grid = self._weights(layer, operand, bias, None)
            if bias is not None:
                renamed[layer.bias] = self._dequantized(layer.bias, *quantize_bias(bias, operand, grid))
        return layer.nodes, renamed

    def _by_rows(self, layer: Layer, scaling: RowScaling) -> tuple[Sequence[NodeProto], dict[str, str]]:
        """Likewise. Each row of the product gets its size back before the bias is added, which stays in float."""
        product, *rest = layer.nodes
        left, peaks = self._scaled_rows(product.input[0], scaling)
        if layer.weights:
            right, _ = self._weights(layer, scaling.grid, None, scaling.gains)
        else:
            right = self.rounded(product.input[1])
        nodes = [rewired(product, [left, right], [self.names.fresh(f"{product.output[0]}_of_scaled_rows")])]
        steps = [("Mul", peaks), *([("Add", layer.bias)] if layer.bias and kind(product) == "Gemm" else [])]
        for n, (operator, operand) in enumerate(steps, 1):
            result = product.output[0] if n == len(steps) else self.names.fresh(f"{product.output[0]}_unbiased")
            name = self.names.fresh(f"{product.name}/{operator}")
            nodes.append(helper.make_node(operator, [nodes[-1].output[0], operand], [result], name))
        return [*nodes, *rest], {}

    def _scaled_rows(self, name: str, scaling: RowScaling) -> tuple[str, str]:
        """The tensor with each row over its largest magnitude, and rounded; and those magnitudes."""

        def step(operator: str, *inputs: str, **attributes: Any) -> str:
            return self.emit(operator, inputs, self.names.fresh(f"{name}_{operator}"), **attributes)

        if scaling not in self._rows:
            x = name if scaling.gains is None else step("Mul", name, self._constant(f"{name}_gains", scaling.gains))
            if read_opsets(self._recipe.network.shell.opset_import)[""] < AXES_AS_INPUT:
                peaks = step("ReduceMax", step("Abs", x), axes=[-1])
            else:
                peaks = step("ReduceMax", step("Abs", x), self._constant(f"{name}_axes", np.array([-1], np.int64)))
            # A row may be all zeros.
            peaks = step("Max", peaks, self._constant(f"{name}_least", np.array(SMALLEST_SCALE, np.float32)))
            self._rows[scaling] = self._pair(step("Mul", x, step("Reciprocal", peaks)), scaling.grid, name), peaks
        return self._rows[scaling]

    def _weights(self, layer: Layer, operand: Grid, bias: Array | None, gains: Array | None) -> tuple[str, Grid]:
        weights = self._constants[layer.weights]
        if gains is not None:  # A gain is zero where the weights are.
            weights = weights / np.expand_dims(np.where(gains, gains, np.inf), layer.axis or 0)
        steps, grid = quantize_weights(weights, layer.axis, bias, operand, per_channel=self._recipe.per_channel)
        key = layer.weights, grid.axis, grid.scale.tobytes(), None if gains is None else (layer.axis, gains.tobytes())
        if key not in self._rounded:  # Layers may share weights.
            self._rounded[key] = self._dequantized(layer.weights, steps, grid)
        return self._rounded[key], grid

    def _dequantized(self, name: str, steps: Array, grid: Grid) -> str:
        inputs = [self._constant(f"{name}_quantized", steps), *self._stored(grid, name)]
        return self.emit("DequantizeLinear", inputs, self.names.fresh(f"{name}_dequantized"), axis=grid.axis)

    def _stored(self, grid: Grid, name: str) -> list[str]:
        if grid not in self._parameters:
            scale, zero = self._constant(f"{name}_scale", grid.scale), self._constant(f"{name}_zero_point", grid.zero)
            self._parameters[grid] = [scale, zero]
        return self._parameters[grid]

    def _constant(self, stem: str, array: Array) -> str:
        self._constants[name := self.names.fresh(stem)] = array
        return name
