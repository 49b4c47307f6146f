"""An ONNX model as a `Graph` with one node for each of its own, and the way back.

The importer's graph would not do. It spells operators out, and has no form for control flow or for shapes that depend
on values, so no ONNX model could be made of it again. An outline says only what placement asks: which nodes multiply,
join or move, and which values are constant or float32. It has no shapes, and is written back to ONNX to be compiled.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnx
from onnx import NodeProto, helper

from tilewright.frontends.onnx.ordering import with_inner
from tilewright.frontends.onnx.ports import read_ports
from tilewright.frontends.onnx.schemas import read_opsets
from tilewright.quantizer.onnx.network import Names, Network, attribute, kind, operand, reads, rewired
from tilewright.quantizer.onnx.weights import write_weights
from tilewright.quantizer.placement import PRODUCTS
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.quantize_weights import Rounding
from tilewright.relay_like.types import TensorType

AXES_AS_INPUT = 18  # The opset from which ReduceMax takes them so.

# For each of the graph's operators, those of ONNX that are placed as it is.
_ALIKE = {
    "conv": ("Conv",),
    "matmul": ("MatMul", "Gemm"),
    "add": ("Add",),
    "sub": ("Sub",),
    "concat": ("Concat",),
    "average_pool": ("AveragePool", "GlobalAveragePool"),
    "reduce_mean": ("ReduceMean",),
    "relu": ("Relu",),
    "maximum": ("Clip",),
    "reshape": ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"),
    "transpose": ("Transpose", "DepthToSpace", "SpaceToDepth"),
    "pad": ("Pad",),
    "max_pool": ("MaxPool",),
    "reduce_max": ("GlobalMaxPool",),
    "slice": ("Slice", "Split"),
    "gather": ("Gather",),
    "broadcast_to": ("Expand", "Tile", "Resize"),
    "sizes": ("Shape", "Size"),
}
_OPERATORS = {name: op for op, names in _ALIKE.items() for name in names}
# The operators that quantising adds. Those that are left out differ only by a capital letter.
_ADDED = {"quantize": "QuantizeLinear", "dequantize": "DequantizeLinear", "reduce_max": "ReduceMax", "maximum": "Max"}


class Outline:
    """Each node of `graph` has the ONNX node that it stands for as its attribute `origin`."""

    def __init__(self, network: Network) -> None:
        self._network, self.ports = network, read_ports(network.shell)[0]
        value = cache(partial(_value, network))
        nodes = []
        for node in network.nodes:
            inputs = [value(name) for name in reads(node)]
            if attribute(node, "transB", 0) and node.input[1] in network.constants:
                inputs[1] = value(node.input[1], transposed=True)
            attrs = {"origin": node, "axis": attribute(node, "axis", 0), "value": 0}
            outputs = tuple(value(name) for name in node.output if name)
            nodes.append(Node(_operator(network, node), tuple(inputs), attrs, outputs, (node.name,)))
        self.graph = Graph(
            tuple(map(value, network.inputs)), tuple(nodes), tuple(map(value, network.outputs)), network.outputs
        )

    def operator(self, node: Node) -> str:
        return kind(node.attrs["origin"])

    def nested_products(self) -> list[tuple[str, str]]:
        """The name and the operator of each one inside a subgraph."""
        inner = with_inner(self._network.nodes)[len(self._network.nodes) :]
        return [(node.name or node.output[0], kind(node)) for node in inner if _OPERATORS.get(kind(node)) in PRODUCTS]

    def write(self, graph: Graph) -> onnx.ModelProto:
        """The ONNX model for a graph that was made from this one."""
        return _Writer(self._network, self.graph, graph).model()

    def write_weights(self, graph: Graph, rounding: Rounding) -> onnx.ModelProto:
        return write_weights(self._network, rounding).to_proto([value.name for value in graph.outputs])


def _value(network: Network, name: str, *, transposed: bool = False) -> Value:
    if (array := network.constants.get(name)) is not None:
        array = array.T if transposed else array
        return Value(name, TensorType(array.shape, array.dtype.name), array)
    # This shape broadcasts with any, and bool stands for every dtype that is not quantised.
    return Value(name, TensorType((1,), "float32" if network.element_type(name) == onnx.TensorProto.FLOAT else "bool"))


def _operator(network: Network, node: NodeProto) -> str:
    match kind(node):
        case "Gemm" | "MatMul":  # The type of some operand must be known.
            known = [network.types[name].elem_type for name in node.input if name in network.types]
            is_alike = onnx.TensorProto.FLOAT in known or any(name in network.constants for name in node.input)
        case "MaxPool":
            is_alike = len(node.output) == 1  # Rounding would move the indices.
        case "Resize":
            crops = attribute(node, "coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
            is_alike = attribute(node, "mode", b"nearest") == b"nearest" and not crops
        case "Pad" if fill := operand(node, 2):
            is_alike = fill in network.constants and not network.constants[fill].any()
        case other:
            is_alike = other in _OPERATORS
    return _OPERATORS[kind(node)] if is_alike else "other"


class _Writer:
    def __init__(self, network: Network, outline: Graph, graph: Graph) -> None:
        self._network, self._graph, self._fresh = network, graph, Names.beside(network).fresh
        self._names = {value: value.name for value in (*graph.inputs, *outline.producers, *outline.constants)}
        self._arrays = {value: np.asarray(value.data) for value in graph.constants}  # As ONNX lays them out.
        self._nodes: dict[str, NodeProto] = {}

    def model(self) -> onnx.ModelProto:
        for node in self._graph.nodes:
            if "origin" in node.attrs:
                self._copy(node, node.attrs["origin"])
            else:
                self._add(node)
        constants = {self._name(value): array for value, array in self._arrays.items()}
        for node in self._nodes.values():
            # Only now is it known along which axis scales lie.
            if kind(node) == "DequantizeLinear" and (scale := constants[node.input[1]]).ndim:
                node.attribute.append(helper.make_attribute("axis", int(np.argmax(scale.shape))))
                constants |= {name: constants[name].squeeze() for name in node.input[1:]}
        network = replace(self._network, nodes=tuple(self._nodes.values()), constants=constants)
        proto = network.to_proto([self._name(value) for value in self._graph.outputs])
        for flag in self._graph.inputs[len(network.inputs) :]:
            proto.graph.input.append(helper.make_tensor_value_info(flag.name, onnx.TensorProto.BOOL, ()))
        return proto

    def _copy(self, node: Node, origin: NodeProto) -> None:
        inputs, outputs = (iter([self._name(x) for x in values]) for values in (node.inputs, node.outputs))
        new = rewired(origin, [x and next(inputs) for x in origin.input], [x and next(outputs) for x in origin.output])
        before = self._graph.producers.get(node.inputs[0]) if node.op == "add" else None
        if before and before.op in PRODUCTS and before.sources == node.sources:  # A bias goes back into its node.
            product = self._nodes[next(reversed(self._nodes))]
            product.input.append(new.input[1])
            product.output[0] = new.output[0]
            self._arrays |= {x: self._arrays[x].reshape(-1) for x in self._constants_of(node.inputs[1]) if x.shape}
            return
        if attribute(origin, "transB", 0) and origin.input[1] in self._network.constants:
            self._arrays |= {x: np.asarray(x.data).T for x in self._constants_of(node.inputs[1])}
        new.name = self._fresh(new.name) if new.name in self._nodes else new.name
        self._nodes[new.name] = new

    def _add(self, node: Node) -> None:
        operator = _ADDED.get(node.op, node.op.capitalize())
        name = self._fresh(f"{node.sources[0]}/{operator}")
        inputs = [self._name(value) for value in node.inputs]
        new = self._nodes[name] = helper.make_node(operator, inputs, [self._name(node.output)], name)
        if node.op == "reduce_max" and read_opsets(self._network.shell.opset_import)[""] < AXES_AS_INPUT:
            new.attribute.append(helper.make_attribute("axes", node.attrs["axes"]))
        elif node.op == "reduce_max":
            axes = Value(f"{name}_axes", TensorType((1,), "int64"))
            self._arrays[axes] = np.array(node.attrs["axes"], np.int64)
            new.input.append(self._name(axes))

    def _constants_of(self, value: Value) -> tuple[Value, ...]:
        """A constant, or the integers, scales and zero points that stand for one."""
        return (value,) if value.data is not None else self._graph.producers[value].inputs

    def _name(self, value: Value) -> str:
        if value not in self._names:
            node = self._graph.producers.get(value)
            self._names[value] = self._fresh(f"{node.sources[0]}/{node.op}" if node else value.name or "constant")
        return self._names[value]
