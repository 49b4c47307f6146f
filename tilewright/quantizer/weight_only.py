"""Weight-only quantisation of an ONNX model: each matrix becomes integers behind a DequantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from tilewright.dtypes import Array
from tilewright.quantizer.measuring import Error
from tilewright.quantizer.network import Names, Network, attribute, kind, rewired
from tilewright.relay_like.ops.packed_weights import FLOATS
from tilewright.relay_like.packed_matrix import pack_fields
from tilewright.relay_like.weight_rounding import Rounded, Scheme, round_matrices

BLOCKED_OPSET = 21  # The first with int4 and with blocks.


@dataclass(frozen=True)
class Use:
    """A node that reads a constant matrix."""

    name: str
    operator: str
    result: str
    weights: str
    position: int  # Of the weights among the node's inputs.
    axis: int  # Of the weights: the one that a product sums, or that a look-up takes whole.

    def matrix(self, network: Network) -> Array:
        """As [K, N]."""
        return network.constants[self.weights].T if self.axis else network.constants[self.weights]


def find_uses(network: Network) -> list[Use]:
    def use(node: NodeProto) -> Use | None:
        match kind(node):
            case "MatMul" | "Gemm":
                position, axis = 1, int(attribute(node, "transB", 0) != 0)
            case "Gather":
                position, axis = 0, 1 - attribute(node, "axis", 0) % 2
            case _:
                return None
        weights = network.constants.get(node.input[position])
        if weights is None or weights.ndim != 2 or weights.dtype.name not in FLOATS:
            return None
        return Use(node.name, node.op_type, node.output[0], node.input[position], position, axis)

    return list(filter(None, map(use, network.nodes)))


def write_weights(network: Network, uses: Sequence[Use], scheme: Scheme) -> tuple[Network, dict[Use, float]]:
    """The network with these weights rounded, and the relative error of each that was worth it."""
    products = {use: use.matrix(network) for use in uses if use.operator != "Gather"}
    tables = {use: use.matrix(network) for use in uses if use.operator == "Gather"}
    writer, nodes = _Writer(network, scheme), {node.name: node for node in network.nodes}
    errors: dict[Use, float] = {}
    for sharing, rounded in round_matrices(products, tables, scheme):
        # The integers lie as the first use has them, which is a table if there is one.
        first = sharing[0]
        reals = {first.axis: writer.dequantized(first, rounded)}
        for use in sharing:
            if use.axis not in reals:
                reals[use.axis] = writer.emit("Transpose", [reals[first.axis]], use.weights, perm=[1, 0])
            inputs = list(nodes[use.name].input)
            inputs[use.position] = reals[use.axis]
            nodes[use.name] = rewired(nodes[use.name], inputs, nodes[use.name].output)
        errors |= dict.fromkeys(sharing, _error(first.matrix(network), rounded, scheme))
    return replace(network, shell=writer.shell, nodes=(*writer.nodes, *nodes.values())), errors


def _error(matrix: Array, rounded: Rounded, scheme: Scheme) -> float:
    error, group = Error(), scheme.group or len(matrix)
    for start, scales in zip(range(0, len(matrix), group), rounded.scales):
        rows = slice(start, start + group)
        error.add(rounded.steps[rows] * scales, np.ascontiguousarray(matrix[rows], np.float32))
    return error.value


class _Writer:
    """The new tensors go straight into a copy of the shell, since NumPy has no arrays of half bytes."""

    def __init__(self, network: Network, scheme: Scheme) -> None:
        self._network, self._scheme, self._names = network, scheme, Names.beside(network)
        self.nodes: list[NodeProto] = []
        self.shell = onnx.ModelProto()
        self.shell.CopyFrom(network.shell)

    def emit(self, operator: str, inputs: Sequence[str], stem: str, **attributes: object) -> str:
        output = self._names.fresh(f"{stem}_{operator}_output")
        node = helper.make_node(operator, inputs, [output], self._names.fresh(f"{stem}/{operator}"))
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self.nodes.append(node)
        return output

    def dequantized(self, use: Use, rounded: Rounded) -> str:
        bits, group = self._scheme.bits, self._scheme.group
        steps, scales = (x.T if use.axis else x for x in (rounded.steps, rounded.scales))
        integers = TensorProto.INT4 if bits == 4 else TensorProto.INT8
        inputs = [
            self._tensor(f"{use.weights}_quantized", integers, steps.shape, pack_fields(steps.ravel(), bits)),
            self._tensor(f"{use.weights}_scale", TensorProto.FLOAT, scales.shape if group else [scales.size], scales),
        ]
        attributes = {"axis": use.axis, "block_size": group} if group else {"axis": 1 - use.axis}
        reals = self.emit("DequantizeLinear", inputs, use.weights, **attributes)
        if (dtype := self._network.constants[use.weights].dtype) == np.float32:
            return reals
        return self.emit("Cast", [reals], use.weights, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _tensor(self, stem: str, element_type: int, shape: Sequence[int], content: Array) -> str:
        name = self._names.fresh(stem)
        self.shell.graph.initializer.add(name=name, data_type=element_type, dims=shape, raw_data=content.tobytes())
        return name
