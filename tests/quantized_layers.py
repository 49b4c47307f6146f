"""Comparing each layer of a quantised ONNX model with the standard's reference, on the same inputs."""

import numpy as np
import onnx
import onnx.version_converter
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tilewright.frontends.onnx import OnnxModel
from tilewright.relay_like.passes.fold_quantization import fold_quantization

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


def steps_by_layer(model, feeds, **options):
    """For each quantised activation, by how many steps ours differs at most. Then our outputs, and the reference's.

    In the reference, each layer reads our quantised tensors, so that differences do not add up.
    """
    if model.opset_import[0].version < 19:  # The reference has no older DequantizeLinear.
        model = onnx.version_converter.convert_version(model, 19)
    constants = {tensor.name for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in QUANTIZERS and node.input[0] not in constants]
    outputs = [port.name for port in model.graph.output]
    taps = [name for node in layers for name in node.output]
    tapped, cut = onnx.ModelProto(), onnx.ModelProto()
    tapped.CopyFrom(model)
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in taps if name not in outputs)
    names = [port.name for port in tapped.graph.output]
    ours = dict(zip(names, tw.compile(tapped, log=False, **options).run(feeds), strict=True))

    cut.CopyFrom(tapped)
    for node in cut.graph.node:
        node.input[:] = [f"ours/{name}" if name in taps else name for name in node.input]
    given = {f"ours/{name}": ours[name] for name in taps}
    cut.graph.input.extend(onnx.ValueInfoProto(name=name) for name in given)
    theirs = dict(zip(names, ReferenceEvaluator(cut).run(None, feeds | given), strict=True))
    steps = {}
    for name in (node.output[0] for node in layers):
        assert (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype), name
        steps[name] = int(np.abs(ours[name].astype(int) - theirs[name]).max(initial=0))
    return steps, [ours[name] for name in outputs], [theirs[name] for name in outputs]


def folded_operators(model, feeds):
    """The operators on activations that are left once quantisation is folded."""
    graph = fold_quantization(OnnxModel.load(model).to_graph({name: x.shape for name, x in feeds.items()}))
    varying, found = set(graph.inputs), []
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            found.append(node.op)
    return found
