"""The function bodies by which the standard defines composite operators. They serve where there is no converter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import onnx
from onnx import TensorProto, helper

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import widened
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.functions import bind
from tilewright.frontends.onnx.schemas import check_node, find_schema
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.relay_like import Value

if TYPE_CHECKING:
    from tilewright.frontends.onnx.graphs import SourceGraph

# The bodies of the losses take any other word for "sum".
_CHOICES = {"reduction": (b"none", b"sum", b"mean")}


def has_body(op: str, opset: int) -> bool:
    schema: Any = find_schema(op, opset)  # Its type stubs omit the functions.
    return bool(schema.has_function or schema.has_context_dependent_function)


class StandardBody:
    """The body for a node's attributes and present operands. Some depend on the types of the inputs, too."""

    def __init__(
        self, node: onnx.NodeProto, opset: int, read: Callable[[onnx.GraphProto, Mapping[str, int]], SourceGraph]
    ) -> None:
        self._schema = cast(Any, find_schema(node.op_type, opset))
        self._defaults, self._read = check_node(node, self._schema), read
        for attribute in node.attribute:
            if attribute.name in _CHOICES and attribute.s not in _CHOICES[attribute.name]:
                raise ModelError(f'there is no {attribute.name} "{attribute.s.decode(errors="replace")}"')
        self._node = onnx.NodeProto(
            op_type=node.op_type,
            input=[f"input{n}" if name else "" for n, name in enumerate(node.input)],
            output=[f"output{n}" if name else "" for n, name in enumerate(node.output)],
            attribute=node.attribute,
        )
        # A body is written in one opset, and is read in that. All of a schema's bodies mean the same.
        versions = [*self._schema.function_opset_versions, *self._schema.context_dependent_function_opset_versions]
        self._version = max((each for each in versions if each <= opset), default=min(versions))
        self._graphs: dict[tuple[Any, ...], SourceGraph] = {}
        self._fixed = None
        if self._version in self._schema.function_opset_versions:
            self._fixed = self._graph(self._schema.get_function_with_opset_version(self._version))
        else:
            # The types are not known yet, but hardly decide which operators a body needs, and those may be missing.
            with suppress(ModelError):
                self._graph(self._write(self._likely_types()))

    def build(self, b: FoldingBuilder, inputs: Sequence[Value | None]) -> list[Value]:
        """A body is a formula of many steps, so 16-bit floats are widened first, and rounded once at its end."""
        wide = [widened(b, x) for x in inputs]
        results = self._results(b, wide)
        if all(x is y for x, y in zip(inputs, wide)):
            return results
        types = self._infer(inputs)
        kinds = [to_dtype(types[name].tensor_type.elem_type) for name in self._node.output if name]
        return [b.convert(x, dtype) for x, dtype in zip(results, kinds)]

    def _results(self, b: FoldingBuilder, inputs: Sequence[Value | None]) -> list[Value]:
        graph = self._for_inputs(inputs)
        if self._node.op_type != "Attention" or (cleared := _without_padding(b, *inputs)) is None:
            return graph.build(b, list(filter(None, inputs)), {})
        first, *others = graph.build(b, list(filter(None, cleared)), {})
        # The other results show the keys and values as they were given.
        return [first, *graph.build(b, list(filter(None, inputs)), {})[1:]] if others else [first]

    def _infer(self, inputs: Sequence[Value | None]) -> dict[str, onnx.TypeProto]:
        """The types of the outputs, which checks those of the inputs."""
        types = {name: _type_proto(x) for name, x in zip(self._node.input, inputs) if name}
        try:
            return onnx.shape_inference.infer_node_outputs(self._schema, self._node, types)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ModelError(str(error).strip()) from None

    def _for_inputs(self, inputs: Sequence[Value | None]) -> SourceGraph:
        if self._fixed is not None:
            return self._fixed
        if (key := tuple(x and x.type for x in inputs)) not in self._graphs:
            self._infer(inputs)
            if (graph := self._graph(self._write(list(map(_type_proto, inputs))))) is None:
                raise UnsupportedError("the standard has no function body for these inputs and attributes")
            self._graphs[key] = graph
        return self._graphs[key]

    def _write(self, types: Sequence[onnx.TypeProto]) -> bytes:
        write = self._schema.get_context_dependent_function_with_opset_version
        try:
            return bytes(write(self._version, self._node.SerializeToString(), [t.SerializeToString() for t in types]))
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(str(error).strip()) from None

    def _graph(self, serialized: bytes) -> SourceGraph | None:
        function = onnx.FunctionProto.FromString(serialized)
        if not function.output:
            return None
        return self._read(bind(function, self._node, self._defaults), {"": self._version})

    def _likely_types(self) -> list[onnx.TypeProto]:
        types = []
        for position, name in enumerate(self._node.input):
            allowed = self._schema.inputs[min(position, len(self._schema.inputs) - 1)].types
            found = [each for each in ("FLOAT", "INT64", "UINT8", "BOOL") if f"tensor({each.lower()})" in allowed]
            element = TensorProto.DataType.Value(found[0]) if name and found else None
            types.append(helper.make_tensor_type_proto(element, None) if element else onnx.TypeProto())
        return types


def _without_padding(b: FoldingBuilder, *inputs: Any) -> list[Value | None] | None:
    """The body of Attention gives the keys beyond `nonpad_kv_seqlen` a weight of zero, which would not hide a NaN."""
    if len(inputs) < 7 or (lengths := inputs[6]) is None or inputs[4] is not None:
        return None

    def cleared(x: Value) -> Any:
        ends = b.reshape(lengths, shape=(*lengths.shape, *[1] * (x.type.rank - 1)))
        return b.where(b.less(b.positions(shape_of(x)[-2], 1), ends), x, b.constant(0, x.dtype))

    return [inputs[0], cleared(inputs[1]), cleared(inputs[2]), *inputs[3:]]


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(x.dtype)), shape)
