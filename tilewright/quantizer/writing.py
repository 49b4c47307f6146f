"""Writing layers in QDQ form: float operators between `dequantize` and `quantize`, which the compiler then folds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.quantizer.grids import SMALLEST_SCALE, Grid, quantize_bias, quantize_weights
from tilewright.quantizer.outliers import RowScaling
from tilewright.quantizer.placement import Layer, make_plan
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.runtime.ports import Port


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that is needed to write any of a graph's layers in integers."""

    graph: Graph
    grids: Mapping[Value, Grid]  # Of the activations.
    scalings: Mapping[Layer, RowScaling]  # Of the layers whose left operand has outliers.
    per_channel: bool


@dataclass(frozen=True)
class Switch:
    """The values around a layer that is computed both ways."""

    flag: Value  # An input, which is true to pass on the integer result.
    exact: Value
    rounded: Value


def write_quantized(recipe: Recipe, layers: Sequence[Layer]) -> Graph:
    """A result is the same `Value` after rounding, so its readers need no change, and it is found in both graphs."""
    plan, b = make_plan(recipe.graph, layers, recipe.scalings), _Writer(recipe)
    # A layer is written where its last node stood, when all that it reads is there.
    ends = {layer.nodes[-1]: layer for layer in layers}
    inside, movers = {node for layer in layers for node in layer.nodes}, set(plan.movers)
    for node in recipe.graph.nodes:
        if layer := ends.get(node):
            b.define(layer.result, b.layer(layer))
        elif node in movers:
            b.sources = node.sources
            for value, moved in zip(node.outputs, b.copy(node, [b.rounded(node.inputs[0]), *node.inputs[1:]])):
                b.define(value, b.on_grid(moved, recipe.grids[value]))
        elif node not in inside:
            b.append(node)
    return replace(recipe.graph, nodes=tuple(b.nodes))


def write_switchable(recipe: Recipe, layers: Sequence[Layer]) -> tuple[Graph, dict[Layer, Switch]]:
    """A graph that computes each layer in float and in integers, and is told at run time which to pass on.

    One compilation of it stands in for every mixture of precisions. Movers stay in float: they commute with rounding.
    """
    b, switches, sizes = _Writer(recipe), dict[Layer, Switch](), recipe.graph.sizes
    ends = {layer.nodes[-1]: layer for layer in layers}
    for node in recipe.graph.nodes:
        if layer := ends.get(node):
            flag = b.input(f"<switch {len(switches)}>", (), "bool")
            [exact], rounded = b.copy(node, node.inputs), b.layer(layer)
            b.define(layer.result, b.where(flag, rounded, exact))
            switches[layer] = Switch(flag, exact, rounded)
        else:
            b.append(node)
    flags, inputs = [each.flag for each in switches.values()], recipe.graph.inputs
    at = len(inputs) - len(recipe.graph.state)  # The state stays last.
    if sizes:
        sizes = replace(sizes, ports=(*sizes.ports[:at], *(Port(x.name, (), "bool") for x in flags), *sizes.ports[at:]))
    return replace(
        recipe.graph, inputs=(*inputs[:at], *flags, *inputs[at:]), nodes=tuple(b.nodes), sizes=sizes
    ), switches


class _Writer(GraphBuilder):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe, self.inputs = recipe, list(recipe.graph.inputs)
        self._rounded: dict[Hashable, Value] = {}
        self._rows: dict[RowScaling, tuple[Value, Value]] = {}
        self._parameters: dict[Grid, tuple[Value, Value]] = {}

    def copy(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Adds the node with other inputs, and returns its new results."""
        self.append(replace(node, inputs=tuple(inputs), outputs=tuple(Value("", x.type) for x in node.outputs)))
        return self.nodes[-1].outputs

    def define(self, value: Value, result: Value) -> None:
        """Puts a value of the float graph in the place of the last node's result."""
        node = self.nodes.pop()
        assert node.output is result
        self.append(replace(node, outputs=(value,)))
        if node.op == "dequantize":
            self._rounded[value] = value

    def layer(self, layer: Layer) -> Value:
        """Adds the layer's nodes on rounded operands, and returns its result."""
        if not all(np.isfinite(np.asarray(x.data)).all() for x in (layer.weights, layer.bias) if x):
            raise ModelError(f'the weights or the bias of the layer "{layer.name}" hold NaN or infinity')
        self.sources, scaling = layer.node.sources, self._recipe.scalings.get(layer)
        new = self._by_rows(layer, scaling) if scaling else self._by_grids(layer)
        for node in layer.nodes:
            if node.output not in new:
                [new[node.output]] = self.copy(node, [new.get(x, x) for x in node.inputs])
        result = new[layer.result]
        return self.on_grid(result, self._recipe.grids[layer.result]) if layer.convolutional else result

    def rounded(self, value: Value) -> Value:
        """An activation on its own grid. All who read it so share one rounding."""
        if value not in self._rounded:
            self._rounded[value] = self.on_grid(value, self._recipe.grids[value])
        return self._rounded[value]

    def on_grid(self, value: Value, grid: Grid) -> Any:
        parameters = self._stored(grid, value.name or self.sources[0])
        return self.dequantize(self.quantize(value, *parameters), *parameters)

    def _by_grids(self, layer: Layer) -> dict[Value, Value]:
        """What stands in for the float values that the layer reads."""
        new = {value: self.rounded(value) for value in layer.operands}
        if layer.weights:
            operand, bias = self._recipe.grids[layer.operands[0]], layer.bias.data if layer.bias else None
            new[layer.weights], grid = self._weights(layer.weights, layer.axis, operand, bias=bias)
            if layer.bias and bias is not None:
                new[layer.bias] = self._dequantized(layer.bias.name, *quantize_bias(bias, operand, grid))
        return new

    def _by_rows(self, layer: Layer, scaling: RowScaling) -> dict[Value, Value]:
        """What stands in for the product. Each row gets its size back before the bias, which stays in float."""
        left, right = layer.node.inputs
        left, peaks = self._scaled_rows(left, scaling)
        if layer.weights:
            right, _ = self._weights(right, layer.axis, scaling.grid, gains=scaling.gains)
        else:
            right = self.rounded(right)
        [product] = self.copy(layer.node, [left, right])
        return {layer.node.output: self.mul(product, peaks)}

    def _scaled_rows(self, x: Value, scaling: RowScaling) -> tuple[Value, Value]:
        """The tensor with each row over its largest magnitude, and rounded; and those magnitudes."""
        if scaling not in self._rows:
            if scaling.gains is not None:
                x = self.mul(x, self.constant(scaling.gains, name=f"{self.sources[0]}_gains"))
            peaks = self.reduce_max(self.abs(x), axes=(-1,), keepdims=True)
            peaks = self.maximum(peaks, SMALLEST_SCALE)  # A row may be all zeros.
            self._rows[scaling] = self.on_grid(self.mul(x, self.div(1, peaks)), scaling.grid), peaks
        return self._rows[scaling]

    def _weights(
        self, value: Value, axis: int | None, operand: Grid, *, bias: Array | None = None, gains: Array | None = None
    ) -> tuple[Value, Grid]:
        weights = np.asarray(value.data)
        if gains is not None:  # A gain is zero where the weights are.
            weights = weights / np.where(gains, gains, np.inf)[:, None]
        steps, grid = quantize_weights(weights, axis, bias, operand, per_channel=self._recipe.per_channel)
        key = value, grid.scale.shape, grid.scale.tobytes(), None if gains is None else gains.tobytes()
        if key not in self._rounded:  # Layers may share weights.
            self._rounded[key] = self._dequantized(value.name, steps, grid)
        return self._rounded[key], grid

    def _dequantized(self, name: str, steps: Array, grid: Grid) -> Any:
        return self.dequantize(self.constant(steps, name=f"{name}_quantized"), *self._stored(grid, name))

    def _stored(self, grid: Grid, name: str) -> tuple[Value, Value]:
        if grid not in self._parameters:
            scale = self.constant(grid.scale, name=f"{name}_scale")
            self._parameters[grid] = scale, self.constant(grid.zero, name=f"{name}_zero_point")
        return self._parameters[grid]
