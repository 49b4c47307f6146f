"""Opening a float model, and bringing it to one form: no functions, opset 13 or newer, weights as plain constants."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from tilewright.driver.compile import compile
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.files import PathLike
from tilewright.frontends.folding import SMALL
from tilewright.frontends.onnx.model import read_graph
from tilewright.frontends.onnx.ordering import needed_nodes, subgraphs, weight_names, with_inner
from tilewright.frontends.onnx.ports import read_ports
from tilewright.frontends.onnx.schemas import read_opsets
from tilewright.frontends.onnx.storage import ExternalData, read_proto
from tilewright.frontends.onnx.tensors import to_array
from tilewright.frontends.problems import blame
from tilewright.quantizer.onnx.network import Names, Network, kind, reads

OPSET = 13  # The first with a scale for each channel.

_QUANTIZED_MARKS = ("QuantizeLinear", "DequantizeLinear", "QLinear", "QGemm", "Integer", "DynamicQuantize", "NBits")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_WEIGHTED = ("Conv", "Gemm", "MatMul", "BatchNormalization")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_ADJUSTING = ("Add", "Mul", "Clip", "Pad")


def load_network(source: PathLike | onnx.ModelProto, least_opset: int = OPSET) -> Network:
    if isinstance(source, onnx.ModelProto):
        name, proto, files = "the model", source, ExternalData(None)
    else:
        name, files = os.fspath(source), ExternalData(Path(source))
        with blame(name):
            proto = read_proto(Path(source))
    _refuse_quantized(proto, name)
    # The importer refuses whatever is damaged, so what follows can trust the model.
    weights = {key: x.data for key, x in read_graph(proto, files, name).weights.items() if x.data is not None}
    with blame(name):
        read_ports(proto)
        skeleton = _modernised(_skeleton(proto, weights, files), least_opset)
        return _with_computed_constants(_network(skeleton, weights))


def _refuse_quantized(proto: onnx.ModelProto, name: str) -> None:
    for node in with_inner(node for holder in (proto.graph, *proto.functions) for node in holder.node):
        if any(mark in str(node.op_type) for mark in _QUANTIZED_MARKS):
            raise ModelError(
                f"{name} is quantised already: it has a {node.op_type} node. Compile it as it is, "
                "or quantise the float model that it came from"
            )


def _skeleton(proto: onnx.ModelProto, weights: Mapping[str, Array], files: ExternalData) -> onnx.ModelProto:
    """The model with its large weights as inputs, since ONNX's tools copy what they are given and stop at 2 GiB."""
    skeleton = onnx.ModelProto(
        **{field.name: value for field, value in proto.ListFields() if field.name not in ("graph", "training_info")}
    )
    graph, stored, names = skeleton.graph, set(weight_names(proto.graph)), Names()
    graph.name = proto.graph.name or "model"
    graph.input.extend(value for value in proto.graph.input if value.name not in stored)
    graph.output.extend(proto.graph.output)
    for name, array in weights.items():
        if array.size <= SMALL:
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
    for name, node in needed_nodes(proto.graph, lambda _: False):
        graph.node.append(node)
        graph.node[-1].name = names.fresh(name)
    _embed_external_data(skeleton, files)
    return skeleton


def _embed_external_data(skeleton: onnx.ModelProto, files: ExternalData) -> None:
    """That of attributes and subgraphs. The result must stand alone, wherever it is saved."""
    nodes = with_inner(node for holder in (skeleton.graph, *skeleton.functions) for node in holder.node)
    tensors = [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    for tensor in (*tensors, *(tensor for graph in subgraphs(nodes) for tensor in graph.initializer)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(to_array(tensor, files), tensor.name))


def _modernised(skeleton: onnx.ModelProto, least: int) -> onnx.ModelProto:
    opset = read_opsets(skeleton.opset_import).get("", least)
    skeleton.ir_version = max(skeleton.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", least)]))
    try:
        if skeleton.functions:
            skeleton = onnx.inliner.inline_local_functions(skeleton, convert_version=True)
        if opset < least:
            skeleton = onnx.version_converter.convert_version(_with_ranks(skeleton), least)
        return onnx.shape_inference.infer_shapes(skeleton)
    except Exception as error:  # These tools have no base class for their errors.
        raise UnsupportedError(
            f"onnx cannot bring it to opset {max(opset, least)} with no functions ({str(error).strip()}); "
            f"export it for opset {least} or newer"
        ) from None


def _with_ranks(skeleton: onnx.ModelProto) -> onnx.ModelProto:
    """Old opsets lose the rank at a Reshape. Without it, the converter wraps each Softmax in two more."""
    while True:
        skeleton = onnx.shape_inference.infer_shapes(skeleton)
        types, is_done = {value.name: value.type.tensor_type for value in skeleton.graph.value_info}, True
        for node in skeleton.graph.node:
            if kind(node) == "Reshape" and node.input[1] in types and node.output[0] in types:
                sizes, result = types[node.input[1]].shape.dim, types[node.output[0]]
                if len(sizes) == 1 and sizes[0].dim_value and not result.HasField("shape"):
                    result.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * sizes[0].dim_value)
                    is_done = False
        if is_done:
            return skeleton


def _network(skeleton: onnx.ModelProto, weights: Mapping[str, Array]) -> Network:
    graph, files, names = skeleton.graph, ExternalData(None), Names()
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    constants, nodes = {**weights, **{tensor.name: to_array(tensor, files) for tensor in graph.initializer}}, []
    for name, node in needed_nodes(graph, lambda _: False):
        if kind(node) == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = to_array(node.attribute[0].t, files)
        else:
            node.name = names.fresh(name)
            nodes.append(node)
    shell = onnx.ModelProto(**{field.name: value for field, value in skeleton.ListFields() if field.name != "graph"})
    inputs = [value for value in graph.input if value.name not in constants]
    shell.graph.CopyFrom(onnx.GraphProto(name=graph.name, input=inputs, output=graph.output))
    return Network(shell, tuple(nodes), constants, types)


def _with_computed_constants(network: Network) -> Network:
    """Exporters leave weights behind a Transpose, a Cast or an Identity, where they would pass for activations."""
    derived: set[str] = set()
    for node in network.nodes:
        if not kind(node).startswith(_RANDOM) and all(x in network.constants or x in derived for x in reads(node)):
            derived.update(node.output)
    read = dict.fromkeys(x for node in network.nodes if kind(node) in (*_WEIGHTED, *_ADJUSTING) for x in node.input)
    typed = [name for name in read if name in derived and name in network.types]
    if not (wanted := [name for name in typed if network.types[name].elem_type in _FLOATS]):
        return network
    proto = network.to_proto(wanted)
    del proto.graph.input[:]
    found = {
        name: array
        for name, array in zip(wanted, compile(proto, log=False).run({}))
        # A broadcast mask would only make the file larger.
        if array.squeeze().ndim <= 1 or any(kind(node) in _WEIGHTED for node in network.readers[name])
    }
    # A node with several results stays for the sake of the others.
    names = Names.beside(network)
    for node in network.nodes:
        node.output[:] = [names.fresh(name) if name in found else name for name in node.output]
    return replace(network, constants={**network.constants, **found})
