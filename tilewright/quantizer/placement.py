"""Which nodes compute in integers, and so which tensors are quantised.

A layer is what one integer kernel computes. Products are always layers. A convolution passes integers on, and so does
what lies between convolutions or follows on from one: additions, concatenations, averages and a classifier. Any other
product gives floats, and so does a convolution that only leads to those. Masks, normalisations and the residual stream
of a transformer are therefore never rounded.
A mover picks or rearranges values, so it can work on integers with the same scale on both sides.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import is_plain

PRODUCTS = ("conv", "matmul")
# Quantising before one of these costs about what quantising after it does, in work and in precision.
_REARRANGING = ("reshape", "transpose", "pad", "max_pool")
_SELECTING = ("slice", "gather", "broadcast_to", "reduce_max", "relu")
_CLAMPS = ("relu", "maximum", "minimum")


@dataclass(frozen=True, eq=False)
class Layer:
    nodes: tuple[Node, ...]  # The operator, then the addition of its bias, then any clamps.
    operands: tuple[Value, ...]  # The activations that it reads.
    weights: Value | None = None
    axis: int | None = None  # Of the weights' output channels.
    bias: Value | None = None
    convolutional: bool = True  # Part of a convolutional network. Only then is its result rounded.

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def name(self) -> str:
        return self.node.sources[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


@dataclass(frozen=True, eq=False)
class Plan:
    layers: tuple[Layer, ...]
    movers: tuple[Node, ...]

    def origins(self) -> Mapping[Value, Value]:
        """For each quantised tensor, the one whose range gives it its scale."""
        found = {value: value for layer in self.layers for value in layer.operands}
        found |= {layer.result: layer.result for layer in self.layers if layer.convolutional}
        for node in self.movers:
            found |= dict.fromkeys(node.outputs, found.setdefault(node.inputs[0], node.inputs[0]))
        return found


def find_layers(graph: Graph) -> tuple[Layer, ...]:
    candidates = [layer for node in graph.nodes if is_plain(node) and (layer := _candidate(graph, node))]
    layers = [layer for layer in candidates if layer.node.op == "conv"]
    while True:
        chosen, movers = set(layers), make_plan(graph, layers).movers
        read = {*(value for layer in layers for value in layer.operands), *(node.inputs[0] for node in movers)}
        # An input that is quantised anyway is as good as a layer's result. Any other may be a mask.
        ready = _results(layers, movers) | read.intersection(graph.inputs)
        for layer in candidates:
            integers = [value in ready for value in layer.operands]
            leads_on = layer.result in read and layer.node.op not in PRODUCTS
            if all(integers) or (leads_on and (any(integers) or layer.node.op != "add")):
                chosen.add(layer)
                ready.add(layer.result)
        if len(chosen) == len(layers):
            break
        layers = [layer for layer in candidates if layer in chosen]
    chosen -= _last_concatenations(layers, movers)
    layers = [layer for layer in layers if layer in chosen]
    others = [layer for layer in candidates if layer not in chosen and layer.node.op in PRODUCTS]
    stems = _stems(graph, layers, others)
    kept = (layer for layer in candidates if layer in chosen or layer in others)
    return tuple(replace(layer, convolutional=layer in chosen and layer not in stems) for layer in kept)


def _last_concatenations(layers: Sequence[Layer], movers: Sequence[Node]) -> set[Layer]:
    """Those that no layer reads. Their parts may be of unlike size, as boxes and scores are, and need no one scale."""
    moved_from = {value: node.inputs[0] for node in movers for value in node.outputs}
    read, found = set(), set()
    for layer in reversed(layers):
        if layer.node.op == "concat" and layer.result not in read:
            found.add(layer)
            continue
        for value in layer.operands:
            while value in moved_from:
                value = moved_from[value]
            read.add(value)
    return found


def _stems(graph: Graph, layers: Sequence[Layer], others: Iterable[Layer]) -> set[Layer]:
    """The convolutions that lead to the other products and to no more of these layers, as a patch embedding does."""
    ends = {layer.result for layer in layers}

    def sources(readers: Iterable[Layer]) -> set[Value]:
        found = {value for layer in readers for value in layer.operands}
        for node in reversed(graph.nodes):
            if found.intersection(node.outputs) and ends.isdisjoint(node.outputs):
                found.update(node.inputs)
        return found

    results = sources(others) - sources(layers)
    return {layer for layer in layers if layer.node.op == "conv" and layer.result in results}


def make_plan(graph: Graph, layers: Sequence[Layer], by_rows: Collection[Layer] = ()) -> Plan:
    """These layers in integers, with the movers that follow one or lead only to them.

    Those in `by_rows` take their left operand in float, and scale it themselves.
    """
    inside = {node for layer in layers for node in layer.nodes}
    candidates = [node for node in graph.nodes if node not in inside and _is_mover(node)]
    integers, chosen = _results(layers, ()), set()
    for node in candidates:
        if node.inputs[0] in integers:
            integers.update(node.outputs)
            chosen.add(node)
    floats = {layer.operands[0] for layer in layers if layer in by_rows}
    for node in reversed(candidates):
        if node.op not in _REARRANGING or node.output in floats:
            continue
        if _is_read_only_by(graph, node.output, inside | chosen):
            chosen.add(node)
    return Plan(tuple(layers), tuple(node for node in candidates if node in chosen))


def _results(layers: Iterable[Layer], movers: Iterable[Node]) -> set[Value]:
    rounded = (layer.result for layer in layers if layer.convolutional)
    return {*rounded, *(value for node in movers for value in node.outputs)}


def _is_read_only_by(graph: Graph, value: Value, nodes: Collection[Node]) -> bool:
    readers = [node for node in graph.users[value] if node.op != "sizes"]
    return bool(readers) and value not in graph.outputs and all(node in nodes for node in readers)


def _candidate(graph: Graph, node: Node) -> Layer | None:
    match node.op:
        case "conv" | "matmul" if len(node.inputs) == 2 and all(x.dtype == "float32" for x in node.inputs):
            return _product(graph, node)
        case "add" | "concat":
            operands = node.inputs
        case "average_pool":
            operands = node.inputs[:1]
        # A mean that is subtracted again belongs to a normalisation.
        case "reduce_mean" if all(reader.op != "sub" for reader in graph.users[node.output]):
            operands = node.inputs[:1]
        case _:
            return None
    return Layer(_with_clamps(graph, node), operands) if all(x.data is None for x in operands) else None


def _product(graph: Graph, node: Node) -> Layer | None:
    left, right = node.inputs
    if right.data is None and node.op == "matmul":
        operands, weights = ((left, right), None) if left.data is None else ((right,), left)
        return Layer(_with_clamps(graph, node), operands, weights)
    if left.data is not None or right.data is None or not right.data.size:
        return None
    axis = 0 if node.op == "conv" else 1 if right.data.ndim == 2 else None
    if axis is not None and (step := _next_step(graph, node, "add")):
        [bias] = (x for x in step.inputs if x.data is not None)
        by_channel = (right.shape[axis], *[1] * (right.data.ndim - 2))
        is_mask = np.isinf(np.asarray(bias.data)).any()
        if bias.shape == (1,) * (bias.type.rank - len(by_channel)) + by_channel and not is_mask:
            return Layer((node, *_with_clamps(graph, step)), (left,), right, axis, bias)
    return Layer(_with_clamps(graph, node), (left,), right, axis)


def _with_clamps(graph: Graph, node: Node) -> tuple[Node, ...]:
    clamp = _next_step(graph, node, *_CLAMPS)
    return (node, *_with_clamps(graph, clamp)) if clamp else (node,)


def _next_step(graph: Graph, node: Node, *ops: str) -> Node | None:
    """The node that alone sees this one's result, if it is one of `ops` and otherwise reads only constants."""
    match graph.users[node.output]:
        case [reader] if reader.op in ops and node.output not in graph.outputs:
            return reader if sum(x.data is None for x in reader.inputs) == 1 else None
    return None


def _is_mover(node: Node) -> bool:
    if node.op not in (*_REARRANGING, *_SELECTING) or node.inputs[0].data is not None:
        return False
    return node.op != "pad" or node.attrs["value"] == 0  # Only zero is sure to be in range.
