"""Reading one node: finding its converter, and checking it against the standard's schema for its opset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.table import NEWEST_CHECKED_OPSET, OLDEST_OPSET, Converter, find_converter
from tilewright.frontends.onnx.tensors import to_array
from tilewright.frontends.problems import blame

if TYPE_CHECKING:
    from tilewright.frontends.onnx.graphs import SourceGraph


@dataclass(frozen=True)
class SourceNode:
    """A node that is ready to convert. It holds nothing of the protobuf, which would keep all of that in memory."""

    name: str
    operator: str  # As messages show it.
    converter: Converter
    inputs: tuple[str, ...]  # An empty name is an optional input or output that is left out.
    outputs: tuple[str, ...]
    keywords: Mapping[str, Any]
    captures: tuple[str, ...]  # The outer values that its graphs read.


def read_opsets(proto: onnx.ModelProto) -> dict[str, int]:
    """The model's version of each domain."""
    opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    if not opsets:
        raise ModelError("the model declares no opset; it may be truncated")
    version, newest = opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if version < OLDEST_OPSET:
        raise UnsupportedError(
            f"opset {version} is older than {OLDEST_OPSET}; upgrade the model with onnx.version_converter"
        )
    if version > newest:
        raise UnsupportedError(
            f"opset {version} is newer than {newest}, the last that onnx {onnx.__version__} knows; "
            "upgrade onnx, or export the model for an older opset"
        )
    return opsets


def describe_operator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str:
    domain = _domain(node.domain)
    return f"{domain}{'.' * bool(domain)}{node.op_type} (opset {opsets.get(domain, 'undeclared')})"


def read_node(
    name: str,
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    model_path: Path | None,
    read_graph: Callable[[onnx.GraphProto], SourceGraph],
) -> SourceNode:
    domain = _domain(node.domain)
    if domain not in opsets:
        raise UnsupportedError("the model declares no opset for its domain")
    converter = find_converter(domain, node.op_type, opsets[domain])
    if converter is None:
        raise UnsupportedError
    keywords = {}
    if not domain:
        schema = _schema(node.op_type, opsets[domain])
        _check_operands(node, schema)
        keywords = {key: value for key, value in _checked_defaults(node, schema).items() if key in converter.keywords}
    captures: dict[str, None] = {}
    for attribute in node.attribute:
        with blame(f'the attribute "{attribute.name}"'):
            if attribute.type == AttributeProto.GRAPH:
                keywords[attribute.name] = graph = read_graph(attribute.g)
                captures |= dict.fromkeys(graph.captures)
            else:
                keywords[attribute.name] = _attribute_value(attribute, model_path)
        converter.check_attribute(attribute.name, keywords[attribute.name])
    if "output_count" in converter.keywords:
        keywords["output_count"] = max(position + 1 for position, output in enumerate(node.output) if output)
    operator = describe_operator(node, opsets)
    return SourceNode(name, operator, converter, tuple(node.input), tuple(node.output), keywords, tuple(captures))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@lru_cache(maxsize=1024)
def _schema(op: str, opset: int) -> OpSchema:
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        raise UnsupportedError("this opset has no such operator") from None
    if schema.since_version > NEWEST_CHECKED_OPSET:
        raise UnsupportedError(f"it changed in opset {schema.since_version}; export for opset {NEWEST_CHECKED_OPSET}")
    return schema


def _check_operands(node: onnx.NodeProto, schema: OpSchema) -> None:
    for role, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            bound = f"at least {least}" if len(names) < least else f"at most {most}"
            raise ModelError(f"it has {len(names)} {role}, and the operator has {bound}")
    for position, name in enumerate(node.input):
        if not name:
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"its input {formal.name} is missing")


def _checked_defaults(node: onnx.NodeProto, schema: OpSchema) -> dict[str, Any]:
    """The values of the attributes that the node leaves out, after checking those that it has."""
    unused = dict(schema.attributes)
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise UnsupportedError(f'the attribute "{attribute.name}" is unknown in this opset')
        if attribute.name not in unused:
            raise ModelError(f'the attribute "{attribute.name}" is given twice')
        expected: Any = unused.pop(attribute.name).type  # An enum, whose type stubs omit its members.
        if attribute.type != int(expected):
            found = AttributeProto.AttributeType.Name(attribute.type)
            raise ModelError(f'the attribute "{attribute.name}" is of type {found}, not {expected.name}')
    for name, formal in unused.items():
        if formal.required:
            raise ModelError(f'the attribute "{name}" is missing')
    defaults = {name: formal.default_value for name, formal in unused.items()}
    return {name: _attribute_value(default, None) for name, default in defaults.items() if default.type}


def _attribute_value(attribute: AttributeProto, model_path: Path | None) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.TENSOR:
            return to_array(attribute.t, model_path)
    raise UnsupportedError(f"its type {AttributeProto.AttributeType.Name(attribute.type)} is not supported")
