"""Folding into a layer's weights and bias what scales or shifts its channels: BatchNorm above all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from tilewright.dtypes import Array
from tilewright.quantizer.onnx.network import Names, Network, attribute, kind, operand, rewired


def _channel_axis(node: NodeProto, weights: Array) -> int | None:
    """The axis of a product's second operand along which its output channels lie, if there is just one."""
    match kind(node):
        case "Conv":
            return 0
        case "Gemm":
            return 0 if attribute(node, "transB", 0) else 1
        case "MatMul" if weights.ndim == 2:
            return 1
    return None


def absorb(network: Network) -> Network:
    """Afterwards products are as in a graph: the left operand has rows, and a constant bias is an Add of its own.

    That of a Conv or a Gemm has the name of its node, into which it is written back.
    """
    names, constants = Names.beside(network), dict(network.constants)
    replacements: dict[str, list[NodeProto]] = {}
    for node in network.nodes:
        weights = constants.get(operand(node, 1))
        if weights is None or weights.dtype.name != "float32" or (axis := _channel_axis(node, weights)) is None:
            continue
        if (bias := _own_bias(network, node, weights.shape[axis])) is None:
            continue
        gain, last = np.full(bias.shape, attribute(node, "alpha", 1.0)), node
        has_bias, result_rank = bool(operand(node, 2)), _result_rank(network, node, weights)
        while reader := network.sole_reader(last.output[0]):
            if (step := _affine(network, reader, kind(node) != "MatMul", result_rank, len(bias))) is None:
                break
            gain, bias, last = gain * step[0], bias * step[0] + step[1], reader
            has_bias |= kind(reader) != "Mul"
            replacements[reader.name] = []
        inputs, addend = list(node.input[:2]), ""
        with np.errstate(all="ignore"):  # Weights that are not finite are refused when they are quantised.
            if np.any(gain != 1):
                inputs[1] = names.fresh(f"{inputs[1]}_scaled")
                others = [n for n in range(weights.ndim) if n != axis]
                constants[inputs[1]] = (weights * np.expand_dims(gain, others)).astype(np.float32)
            if has_bias:
                addend = names.fresh(f"{node.name}_bias")
                constants[addend] = bias.astype(np.float32).reshape(-1, *[1] * (weights.ndim - 2))
        result = names.fresh(f"{node.name}_product") if addend else last.output[0]
        replacements[node.name] = [rewired(node, inputs, [result], without=("alpha", "beta"))]
        if addend:
            name = last.name if kind(node) == "MatMul" else node.name
            replacements[node.name].append(helper.make_node("Add", [result, addend], last.output[:1], name))
    nodes = (new for node in network.nodes for new in replacements.get(node.name, [node]))
    return replace(network, nodes=tuple(new for node in nodes for new in _with_rows(node, names)), constants=constants)


def _with_rows(node: NodeProto, names: Names) -> list[NodeProto]:
    if kind(node) != "Gemm" or not attribute(node, "transA", 0):
        return [node]
    rows = names.fresh(f"{node.name}_rows")
    transpose = helper.make_node("Transpose", node.input[:1], [rows], rows, perm=[1, 0])
    return [transpose, rewired(node, [rows, *node.input[1:]], node.output, without=("transA",))]


def _own_bias(network: Network, node: NodeProto, channels: int) -> Array | None:
    if not (name := operand(node, 2)):
        return np.zeros(channels)
    bias = network.constants.get(name)
    if bias is None or (vector := _per_channel(bias, channels, bias.ndim - 1)) is None:
        return None
    return vector * float(attribute(node, "beta", 1.0))


def _result_rank(network: Network, node: NodeProto, weights: Array) -> int | None:
    if kind(node) != "MatMul":
        return weights.ndim
    known = network.types.get(node.output[0])
    return len(known.shape.dim) if known is not None and known.HasField("shape") else None


def _affine(
    network: Network, node: NodeProto, channels_first: bool, rank: int | None, channels: int
) -> tuple[Array, Array] | None:
    """The factor and the offset for each channel, if that is all that the node does."""
    given = [network.constants[name] for name in node.input if name in network.constants]
    match kind(node), given:
        case "BatchNormalization", [gamma, beta, mean, variance] if channels_first or rank == 2:
            if node.input[0] in network.constants or any(node.output[1:]) or attribute(node, "training_mode", 0):
                return None
            if any(each.shape != (channels,) for each in given):
                return None
            with np.errstate(all="ignore"):
                factor = gamma / np.sqrt(variance.astype(np.float64) + attribute(node, "epsilon", 1e-5))
                return factor, beta - mean * factor
        # A constant of higher rank would change the shape of the result.
        case "Add" | "Mul", [constant] if constant.ndim <= (rank or 1):
            axis = constant.ndim - (rank - 1 if channels_first and rank else 1)
            vector = _per_channel(constant, channels, axis)
            # An infinity is a mask, not a bias.
            if vector is not None and np.isfinite(vector).all():
                return (np.ones(channels), vector) if kind(node) == "Add" else (vector, np.zeros(channels))
    return None


def _per_channel(constant: Array, channels: int, axis: int) -> Array | None:
    """One number for each channel, if the constant varies along no axis but this."""
    if constant.size == 1 or (axis >= 0 and constant.size == constant.shape[axis] == channels):
        return np.broadcast_to(constant.reshape(-1), channels).astype(np.float64)
    return None
