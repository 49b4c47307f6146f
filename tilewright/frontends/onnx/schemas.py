"""Opsets, and checking a node against the standard's schema for its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from tilewright.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7  # That ordinary converters are written for.
BEFORE_7 = "(before opset 7)"  # The domain under which those for an older form of an operator are registered.
# In those opsets these are hints for memory, or allow what later ones always do.
IDLE_BEFORE_7 = ("consumed_inputs", "is_test", "broadcast", "output_sequence")
# ONNX Runtime needs no opset for these domains, and had this operator before the standard did.
IMPLIED_OPSETS, EARLY_OPERATORS = {"com.microsoft": 1, "ai.onnx.ml": 5}, {"LayerNormalization": 17}
# A later version of an operator may change its meaning and keep its signature, so it is refused until it is checked.
NEWEST_CHECKED_OPSET = 29


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain."""
    opsets = IMPLIED_OPSETS | {domain_name(entry.domain): entry.version for entry in imports}
    version, newest = opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if version < 1:
        raise ModelError(f"there is no opset {version}; the model may be truncated")
    if version > newest:
        raise UnsupportedError(
            f"opset {version} is newer than {newest}, the last that onnx {onnx.__version__} knows; "
            "upgrade onnx, or export the model for an older opset"
        )
    return opsets


def describe_operator(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str:
    domain = domain_name(node.domain)
    return f"{domain}{'.' * bool(domain)}{node.op_type} (opset {opsets.get(domain, 'undeclared')})"


def is_standard(domain: str, op: str) -> bool:
    """Whether any opset of the default domain has this operator. Some runtimes put their own there too."""
    return not domain and isinstance(op, str) and onnx.defs.has(op)  # Protobuf hands over invalid UTF-8 as bytes.


@lru_cache(maxsize=1024)
def find_schema(op: str, opset: int) -> OpSchema:
    try:
        schema = onnx.defs.get_schema(op, max(opset, EARLY_OPERATORS.get(op, 0)))
    except onnx.defs.SchemaError:
        raise UnsupportedError("this opset has no such operator") from None
    if schema.since_version > NEWEST_CHECKED_OPSET:
        raise UnsupportedError(f"it changed in opset {schema.since_version}; export for opset {NEWEST_CHECKED_OPSET}")
    return schema


def check_node(node: onnx.NodeProto, schema: OpSchema) -> dict[str, AttributeProto]:
    """Returns the defaults of the attributes that the node leaves out."""
    _check_operands(node, schema)
    unused = dict(schema.attributes)
    for attribute in node.attribute:
        if attribute.name not in unused:
            raise UnsupportedError(f'the attribute "{attribute.name}" is unknown in this opset')
        expected: Any = unused.pop(attribute.name).type  # An enum, whose type stubs omit its members.
        if attribute.type != int(expected):
            found = AttributeProto.AttributeType.Name(attribute.type)
            raise ModelError(f'the attribute "{attribute.name}" is of type {found}, not {expected.name}')
    for name, formal in unused.items():
        if formal.required:
            raise ModelError(f'the attribute "{name}" is missing')
    return {name: default for name, default in defaults_of(schema).items() if name in unused}


def defaults_of(schema: OpSchema) -> dict[str, AttributeProto]:
    return {name: default for name, formal in schema.attributes.items() if (default := formal.default_value).type}


def count_outputs(node: onnx.NodeProto) -> int:
    """Optional outputs at the end that have no name are left out. Variadic ones count: Split makes a part for each."""
    formals = onnx.defs.get_schema(node.op_type).outputs if is_standard(domain_name(node.domain), node.op_type) else []
    if any(formal.option == OpSchema.FormalParameterOption.Variadic for formal in formals):
        return len(node.output)
    return max(position + 1 for position, name in enumerate(node.output) if name)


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
