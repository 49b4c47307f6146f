"""A model's own functions, and turning a call of any function into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

import onnx
from onnx import AttributeProto

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.ordering import defined_names
from tilewright.frontends.onnx.schemas import domain_name, is_standard, read_opsets
from tilewright.frontends.onnx.table import find_converter

MAX_DEPTH = 64  # Of calls and graphs in one another.
MAX_INLINED_NODES = 200_000

Key: TypeAlias = tuple[str, str, str]  # The domain, the name and the overload.


class LocalFunction(NamedTuple):
    proto: onnx.FunctionProto
    opsets: Mapping[str, int]

    def bind(self, call: onnx.NodeProto) -> onnx.GraphProto:
        defaults = {attribute.name: attribute for attribute in self.proto.attribute_proto}
        for attribute in call.attribute:
            if attribute.name not in defaults and attribute.name not in self.proto.attribute:
                raise UnsupportedError(f'its function has no attribute "{attribute.name}"')
        return bind(self.proto, call, defaults)


def callee(node: onnx.NodeProto) -> Key:
    return domain_name(node.domain), node.op_type, node.overload


def read_functions(model: onnx.ModelProto, opsets: Mapping[str, int]) -> dict[Key, LocalFunction]:
    """The functions to inline. A converter takes precedence, as does the standard's operator of the same name."""
    functions: dict[Key, LocalFunction] = {}
    for proto in model.functions:
        domain, name, _ = key = domain_name(proto.domain), proto.name, proto.overload
        opset = opsets.get(domain, 1)
        if onnx.defs.has(name, opset) if is_standard(domain, name) else find_converter(domain, name, opset):
            continue
        if key in functions and functions[key].proto != proto:
            raise ModelError(f'the function "{name}" is defined twice')
        functions[key] = LocalFunction(proto, {**opsets, **read_opsets(proto.opset_import)})
    _check_expansion(model.graph, functions)
    return functions


def _check_expansion(graph: onnx.GraphProto, functions: Mapping[Key, LocalFunction]) -> None:
    """Each function is measured once, so this is quick however large the inlined model would be."""
    measured: dict[Key, tuple[int, int]] = {}

    def check_depth(depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ModelError(f"graphs and calls of functions are nested more than {MAX_DEPTH} deep")

    def measure(nodes: Sequence[onnx.NodeProto], callers: tuple[Key, ...], level: int) -> tuple[int, int]:
        """How many nodes inlining adds, and how many levels lie below these."""
        check_depth(level)
        count, depth = len(nodes) if callers else 0, 0
        for node in nodes:
            parts = [measure(each.g.node, callers, level + 1) for each in node.attribute if each.HasField("g")]
            if (key := callee(node)) in callers:
                cycle = " calls ".join(f'"{name}"' for _, name, _ in (*callers[callers.index(key) :], key))
                raise ModelError(f"functions may not be recursive, but {cycle}")
            if key in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].proto.node, (*callers, key), level + 1)
                parts.append(measured[key])
            for size, below in parts:
                count, depth = count + size, max(depth, below + 1)
        check_depth(level + depth)
        if count > MAX_INLINED_NODES:
            raise ModelError(f"its functions expand to more than {MAX_INLINED_NODES} nodes")
        return count, depth

    measure(graph.node, (), 0)


def bind(function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Mapping[str, AttributeProto]) -> onnx.GraphProto:
    """The function's body with the call's attributes put in, and with only the inputs and outputs that that names."""
    graph = onnx.GraphProto(node=function.node)
    for role, formal, actual, ports in (
        ("inputs", function.input, call.input, graph.input),
        ("outputs", function.output, call.output, graph.output),
    ):
        if any(actual[len(formal) :]):
            raise ModelError(f"it has {len(actual)} {role}, and its function has {len(formal)}")
        if not all(isinstance(name, str) for name in formal):
            raise ModelError(f"the name of one of its function's {role} is not text")
        ports.extend(onnx.ValueInfoProto(name=name) for name, given in zip(formal, actual) if given)
    attributes = {**defaults, **{attribute.name: attribute for attribute in call.attribute}}
    for name, attribute in attributes.items():
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS) or attribute.HasField("g"):
            raise UnsupportedError(f'the attribute "{name}" is a graph, which cannot be passed to a function')
    _substitute(graph, set(function.input), attributes)
    return graph


def _substitute(graph: onnx.GraphProto, absent: Set[str], attributes: Mapping[str, AttributeProto]) -> None:
    """Those of `absent` that the graph does not define are inputs which the call leaves out."""
    absent = absent - defined_names(graph)
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in absent:
                node.input[position] = ""
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if not attribute.ref_attr_name:
                if attribute.HasField("g"):
                    _substitute(attribute.g, absent, attributes)
            elif attribute.ref_attr_name in attributes and isinstance(name := attribute.name, str):
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[position]  # The operator's own default applies.
