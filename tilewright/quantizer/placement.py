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

from onnx import NodeProto

from tilewright.quantizer.absorbing import channel_axis
from tilewright.quantizer.network import Network, attribute, kind, operand

PRODUCTS = ("Conv", "Gemm", "MatMul")
# Quantising before one of these costs about what quantising after it does, in work and in precision.
_REARRANGING = (
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity"),
    *("DepthToSpace", "SpaceToDepth", "Pad", "MaxPool"),
)
_SELECTING = ("Slice", "Split", "Gather", "Expand", "Tile", "Resize", "GlobalMaxPool", "Relu")


@dataclass(frozen=True, eq=False)
class Layer:
    nodes: tuple[NodeProto, ...]  # The operator, then the Add of a MatMul's bias, then any Relu or Clip.
    operands: tuple[str, ...]  # The activations that it reads.
    weights: str = ""
    axis: int | None = None  # Of the weights' output channels.
    bias: str = ""
    convolutional: bool = True  # Part of a convolutional network. Only then is its result rounded.

    @property
    def name(self) -> str:
        return str(self.nodes[0].name)

    @property
    def operator(self) -> str:
        return kind(self.nodes[0])

    @property
    def result(self) -> str:
        return str(self.nodes[-1].output[0])


@dataclass(frozen=True, eq=False)
class Plan:
    layers: tuple[Layer, ...]
    movers: tuple[NodeProto, ...]

    def origins(self) -> Mapping[str, str]:
        """For each quantised tensor, the one whose range gives it its scale."""
        found = {name: name for layer in self.layers for name in layer.operands}
        found |= {layer.result: layer.result for layer in self.layers if layer.convolutional}
        for node in self.movers:
            found |= dict.fromkeys(node.output, found.setdefault(node.input[0], node.input[0]))
        return found


def find_layers(network: Network) -> tuple[Layer, ...]:
    candidates = [layer for node in network.nodes if (layer := _product(network, node) or _joint(network, node))]
    layers = [layer for layer in candidates if layer.operator == "Conv"]
    while True:
        chosen, movers = set(layers), make_plan(network, layers).movers
        read = {*(name for layer in layers for name in layer.operands), *(node.input[0] for node in movers)}
        # An input that is quantised anyway is as good as a layer's result. Any other may be a mask.
        ready = _results(layers, movers) | read.intersection(network.inputs)
        for layer in candidates:
            integers = [name in ready for name in layer.operands]
            leads_on = layer.result in read and layer.operator not in PRODUCTS
            if all(integers) or (leads_on and (any(integers) or layer.operator != "Add")):
                chosen.add(layer)
                ready.add(layer.result)
        if len(chosen) == len(layers):
            break
        layers = [layer for layer in candidates if layer in chosen]
    chosen -= _last_concatenations(layers, movers)
    layers = [layer for layer in layers if layer in chosen]
    others = [layer for layer in candidates if layer not in chosen and layer.operator in PRODUCTS]
    stems = _stems(network, layers, others)
    kept = (layer for layer in candidates if layer in chosen or layer in others)
    return tuple(replace(layer, convolutional=layer in chosen and layer not in stems) for layer in kept)


def _last_concatenations(layers: Sequence[Layer], movers: Sequence[NodeProto]) -> set[Layer]:
    """Those that no layer reads. Their parts may be of unlike size, as boxes and scores are, and need no one scale."""
    moved_from = {name: node.input[0] for node in movers for name in node.output}
    read, found = set(), set()
    for layer in reversed(layers):
        if layer.operator == "Concat" and layer.result not in read:
            found.add(layer)
            continue
        for name in layer.operands:
            while name in moved_from:
                name = moved_from[name]
            read.add(name)
    return found


def _stems(network: Network, layers: Sequence[Layer], others: Iterable[Layer]) -> set[Layer]:
    """The convolutions that lead to the other products and to no more of these layers, as a patch embedding does."""
    ends = {layer.result for layer in layers}

    def sources(readers: Iterable[Layer]) -> set[str]:
        found = {name for layer in readers for name in layer.operands}
        for node in reversed(network.nodes):
            if found.intersection(node.output) and ends.isdisjoint(node.output):
                found.update(node.input)
        return found

    results = sources(others) - sources(layers)
    return {layer for layer in layers if layer.operator == "Conv" and layer.result in results}


def make_plan(network: Network, layers: Sequence[Layer], by_rows: Collection[Layer] = ()) -> Plan:
    """These layers in integers, with the movers that follow one or lead only to them.

    Those in `by_rows` take their left operand in float, and scale it themselves.
    """
    inside = {node.name for layer in layers for node in layer.nodes}
    candidates = [node for node in network.nodes if node.name not in inside and _is_mover(network, node)]
    integers, chosen = _results(layers, ()), set()
    for node in candidates:
        if node.input[0] in integers:
            integers.update(node.output)
            chosen.add(node.name)
    floats = {layer.operands[0] for layer in layers if layer in by_rows}
    for node in reversed(candidates):
        if kind(node) not in _REARRANGING or node.output[0] in floats:
            continue
        if _is_read_only_by(network, node.output[0], inside | chosen):
            chosen.add(node.name)
    return Plan(tuple(layers), tuple(node for node in candidates if node.name in chosen))


def _results(layers: Iterable[Layer], movers: Iterable[NodeProto]) -> set[str]:
    rounded = (layer.result for layer in layers if layer.convolutional)
    return {*rounded, *(name for node in movers for name in node.output)}


def _is_read_only_by(network: Network, name: str, nodes: Collection[str]) -> bool:
    readers = [node for node in network.readers[name] if kind(node) not in ("Shape", "Size")]
    return bool(readers) and name not in network.outputs and all(node.name in nodes for node in readers)


def _product(network: Network, node: NodeProto) -> Layer | None:
    if kind(node) not in PRODUCTS or not any(map(network.is_float32, node.input)):
        return None
    constants, (left, right), bias, nodes = network.constants, node.input[:2], operand(node, 2), [node]
    if right not in constants or left in constants:
        if kind(node) == "Conv" or bias or right in constants:
            return None
        operands, weights = ((right,), left) if left in constants else ((left, right), "")
        return Layer(_with_activations(network, nodes), operands, weights)
    axis = channel_axis(node, constants[right])

    def is_bias(name: str) -> bool:
        return axis is not None and name in constants and constants[name].shape == (constants[right].shape[axis],)

    if not constants[right].size or (bias and not is_bias(bias)):
        return None
    reader = network.sole_reader(node.output[0])
    if kind(node) == "MatMul" and reader and kind(reader) == "Add" and is_bias(reader.input[1]):
        nodes, bias = [node, reader], reader.input[1]
    return Layer(_with_activations(network, nodes), (left,), right, axis, bias)


def _joint(network: Network, node: NodeProto) -> Layer | None:
    match kind(node):
        case "Add" | "Concat":
            operands = tuple(node.input)
        case "AveragePool" | "GlobalAveragePool":
            operands = (node.input[0],)
        # A mean that is subtracted again belongs to a normalisation.
        case "ReduceMean" if all(kind(reader) != "Sub" for reader in network.readers[node.output[0]]):
            operands = (node.input[0],)
        case _:
            return None
    if any(name in network.constants for name in operands):
        return None
    return Layer(_with_activations(network, [node]), operands)


def _with_activations(network: Network, nodes: list[NodeProto]) -> tuple[NodeProto, ...]:
    while (reader := network.sole_reader(nodes[-1].output[0])) and kind(reader) in ("Relu", "Clip"):
        if not all(name in network.constants for name in reader.input[1:] if name):
            break
        nodes = [*nodes, reader]
    return tuple(nodes)


def _is_mover(network: Network, node: NodeProto) -> bool:
    if kind(node) not in (*_REARRANGING, *_SELECTING) or node.input[0] in network.constants:
        return False
    match kind(node):
        case "MaxPool":
            return len(node.output) == 1  # Rounding would move the indices.
        case "Resize":
            crops = attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
            return bool(attribute(node, "mode", b"nearest") == b"nearest" and not crops)
        case "Pad" if fill := operand(node, 2):
            return fill in network.constants and not network.constants[fill].any()  # Only zero is sure to be in range.
    return True
