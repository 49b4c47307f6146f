"""Writing rounded weights into an ONNX model: each matrix becomes integers behind a DequantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from tilewright.dtypes import Array
from tilewright.quantizer.onnx.network import Names, Network, attribute, rewired
from tilewright.relay_like.packed_matrix import pack_fields
from tilewright.relay_like.passes.quantize_weights import Rounding
from tilewright.relay_like.weight_rounding import Rounded

BLOCKED_OPSET = 21  # The first with int4 and with blocks.


def write_weights(network: Network, rounding: Rounding) -> Network:
    writer, nodes = _Writer(network), {node.name: node for node in network.nodes}
    for sharing, rounded in rounding.matrices:
        reals: dict[int, str] = {}  # By the axis that is K.
        for use in sharing:
            node, weights = nodes[use.name], use.weights.name
            axis = 1 if attribute(node, "transB", 0) else use.axis
            if not reals:  # The integers lie as the first use has them, which is a table if there is one.
                reals[axis] = writer.dequantized(weights, axis, rounded)
            elif axis not in reals:
                reals[axis] = writer.emit("Transpose", [reals[1 - axis]], weights, perm=[1, 0])
            nodes[use.name] = rewired(node, node.input, node.output)
            nodes[use.name].input[use.node.inputs.index(use.weights)] = reals[axis]
    return replace(network, shell=writer.shell, nodes=(*writer.nodes, *nodes.values()))


class _Writer:
    """The new tensors go straight into a copy of the shell, since NumPy has no arrays of half bytes."""

    def __init__(self, network: Network) -> None:
        self._network, self._names = network, Names.beside(network)
        self.nodes: list[NodeProto] = []
        self.shell = onnx.ModelProto()
        self.shell.CopyFrom(network.shell)

    def emit(self, operator: str, inputs: Sequence[str], stem: str, **attributes: object) -> str:
        output = self._names.fresh(f"{stem}_{operator}_output")
        node = helper.make_node(operator, inputs, [output], self._names.fresh(f"{stem}/{operator}"))
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self.nodes.append(node)
        return output

    def dequantized(self, name: str, axis: int, rounded: Rounded) -> str:
        bits, group = rounded.scheme.bits, rounded.scheme.group
        steps, scales = (x.T if axis else x for x in (rounded.steps, rounded.scales))
        integers = TensorProto.INT4 if bits == 4 else TensorProto.INT8
        inputs = [
            self._tensor(f"{name}_quantized", integers, steps.shape, pack_fields(steps.ravel(), bits)),
            self._tensor(f"{name}_scale", TensorProto.FLOAT, scales.shape if group else [scales.size], scales),
        ]
        attributes = {"axis": axis, "block_size": group} if group else {"axis": 1 - axis}
        reals = self.emit("DequantizeLinear", inputs, name, **attributes)
        if (dtype := self._network.constants[name].dtype) == np.float32:
            return reals
        return self.emit("Cast", [reals], name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _tensor(self, stem: str, element_type: int, shape: Sequence[int], content: Array) -> str:
        name = self._names.fresh(stem)
        self.shell.graph.initializer.add(name=name, data_type=element_type, dims=shape, raw_data=content.tobytes())
        return name
