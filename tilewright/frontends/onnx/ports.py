"""The inputs and outputs that a model declares."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import onnx

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.ordering import weight_names
from tilewright.frontends.onnx.tensors import check_shape, to_dtype
from tilewright.frontends.problems import blame
from tilewright.runtime.ports import Port

UNKNOWN = "unknown"  # The dtype of an output that only its converter can tell.


def read_ports(proto: onnx.ModelProto) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs and the outputs. An input that has an initialiser is a weight, and is left out."""
    weights = set(weight_names(proto.graph))
    inputs = [value for value in proto.graph.input if value.name not in weights]
    outputs = list(proto.graph.output)
    if not all(value.type.tensor_type.elem_type for value in outputs):
        outputs = _inferred_outputs(proto, inputs)
    taken = {dim.dim_param for value in inputs + outputs for dim in value.type.tensor_type.shape.dim}
    fresh = (name for number in count() if (name := f"dim{number}") not in taken)
    return (
        tuple(_port("input", value, fresh) for value in inputs),
        tuple(_port("output", value, fresh) for value in outputs),
    )


def _port(role: str, value: onnx.ValueInfoProto, fresh_names: Iterator[str]) -> Port:
    with blame(f'the {role} "{value.name}"'):
        if not value.name or not isinstance(value.name, str):  # Protobuf hands over invalid UTF-8 as bytes.
            raise ModelError("its name is empty or not text")
        kind = value.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            raise UnsupportedError(f"its type is {kind.removesuffix('_type')}, and only tensors are supported")
        declared = value.type.tensor_type
        if not declared.elem_type:
            if role == "output":
                return Port(value.name, None, UNKNOWN)
            raise ModelError("it has no element type")
        if not declared.HasField("shape"):
            return Port(value.name, None, to_dtype(declared.elem_type))
        shape = tuple(_dimension(dim, fresh_names) for dim in declared.shape.dim)
        check_shape(shape)
        return Port(value.name, shape, to_dtype(declared.elem_type))


def _dimension(dim: onnx.TensorShapeProto.Dimension, fresh_names: Iterator[str]) -> int | str:
    # Some exporters write -1 or "?" for any dynamic dimension, without meaning that all of those are equal.
    if dim.HasField("dim_value") and dim.dim_value != -1:
        return int(dim.dim_value)
    return next(fresh_names) if dim.dim_param in ("", "?") else str(dim.dim_param)


def _inferred_outputs(proto: onnx.ModelProto, inputs: list[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    """Outputs that were added by hand often have no type. Inference finds it without the weights' values."""
    weights = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in proto.graph.initializer]
    for sparse in proto.graph.sparse_initializer:
        weights.append(onnx.helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims))
    graph = onnx.GraphProto(node=proto.graph.node, input=inputs + weights, output=proto.graph.output)
    outline = onnx.ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, graph=graph, functions=proto.functions
    )
    try:
        inferred = onnx.shape_inference.infer_shapes(outline).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(proto.graph.output)
    typed = {value.name: value for value in [*inputs, *weights, *inferred] if value.type.tensor_type.elem_type}
    return [typed.get(value.name, value) for value in proto.graph.output]
