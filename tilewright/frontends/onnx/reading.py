"""Reading a graph: finding what each node means, and refusing whatever can be refused without knowing the shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.attributes import attribute_value, check_attributes
from tilewright.frontends.onnx.bodies import StandardBody, has_body
from tilewright.frontends.onnx.functions import Key, LocalFunction, callee
from tilewright.frontends.onnx.graphs import SourceGraph, SourceNode
from tilewright.frontends.onnx.ordering import defined_names, needed_nodes, weight_names
from tilewright.frontends.onnx.schemas import (
    BEFORE_7,
    IDLE_BEFORE_7,
    OLDEST_OPSET,
    check_node,
    count_outputs,
    defaults_of,
    describe_operator,
    find_schema,
    is_standard,
)
from tilewright.frontends.onnx.storage import ExternalData
from tilewright.frontends.onnx.table import Converter, find_converter
from tilewright.frontends.onnx.tensors import to_dtype, to_weight
from tilewright.frontends.onnx.values import Operand
from tilewright.frontends.problems import Refusals, blame
from tilewright.relay_like import Value

MAX_NESTING = 24  # Of graphs in graphs.


@dataclass(frozen=True)
class Reader:
    """What reading a graph depends on, beside the graph."""

    opsets: Mapping[str, int]
    files: ExternalData
    functions: Mapping[Key, LocalFunction] = field(default_factory=dict)
    refusals: Refusals = field(default_factory=Refusals)
    outer: tuple[frozenset[str], ...] = ()  # The names that each enclosing graph defines.
    inlined: bool = False
    bodies: dict[Hashable, Any] = field(default_factory=dict)  # Calls that are alike share one.

    def read(self, graph: onnx.GraphProto) -> SourceGraph:
        if len(self.outer) > MAX_NESTING:
            raise ModelError(f"graphs are nested more than {MAX_NESTING} deep")
        own = defined_names(graph)
        inner, nodes = replace(self, outer=(*self.outer, own)), []
        for name, node in needed_nodes(graph, lambda value: any(value in names for names in self.outer), _stops):
            operator = describe_operator(node, self.opsets)
            with self.refusals.watch(name, operator):
                nodes.append(inner._read_node(name, operator, node))
        outputs = tuple(value.name for value in graph.output)
        reads = Counter([name for node in nodes for name in node.reads] + list(outputs))
        # An input that has an initialiser is a weight, which is how older models list those.
        weights = dict(zip(weight_names(graph), (*graph.initializer, *graph.sparse_initializer)))
        return SourceGraph(
            tuple(value.name for value in graph.input if value.name not in weights),
            outputs,
            tuple(name for name in reads if name not in own),
            tuple(map(_declared, graph.output)) if self.outer else (),
            self.inlined,
            tuple(nodes),
            {} if self.refusals else {name: self._weight(name, t) for name, t in weights.items() if name in reads},
            reads,
        )

    def _read_node(self, name: str, operator: str, node: onnx.NodeProto) -> SourceNode:
        check_attributes(node)
        domain, op, _ = key = callee(node)
        if key not in self.functions:
            if domain not in self.opsets:
                raise UnsupportedError("the model declares no opset for its domain")
            opset = self.opsets[domain]
            is_old = not domain and opset < OLDEST_OPSET
            converter = find_converter(BEFORE_7, op, opset) if is_old else None
            if converter := converter or find_converter(domain, op, OLDEST_OPSET if is_old else opset):
                defaults = check_node(node, find_schema(op, opset)) if is_standard(domain, op) else {}
                if is_old and is_standard(domain, op):
                    defaults = defaults_of(find_schema(op, OLDEST_OPSET)) | defaults
                keywords, captures = self._keywords(node, converter, defaults, IDLE_BEFORE_7 if is_old else ())
                inputs = converter.check_call(tuple(node.input), keywords)
                return SourceNode(name, operator, converter, inputs, tuple(node.output), keywords, captures)
            if not (is_standard(domain, op) and has_body(op, opset)):
                raise UnsupportedError
        call = _CALL if key in self.functions else _STANDARD_CALL
        outputs = tuple(filter(None, node.output))
        return SourceNode(name, operator, call, tuple(node.input), outputs, {"body": self._body(node)})

    def _keywords(
        self, node: onnx.NodeProto, converter: Converter, defaults: Mapping[str, AttributeProto], idle: Collection[str]
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """The converter's keyword arguments, and the outer values that the graphs among them read."""
        keywords = {name: attribute_value(x, self.files) for name, x in converter.accepted(defaults).items()}
        captures: dict[str, None] = {}
        for attribute in (each for each in node.attribute if each.name not in idle):
            with blame(f'the attribute "{attribute.name}"'):
                if attribute.type == AttributeProto.GRAPH:
                    keywords[attribute.name] = graph = self.read(attribute.g)
                    captures |= dict.fromkeys(graph.captures)
                else:
                    keywords[attribute.name] = attribute_value(attribute, self.files)
            converter.check_attribute(attribute.name, keywords[attribute.name])
        if "output_count" in converter.keywords:
            keywords["output_count"] = count_outputs(node)
        return keywords, tuple(captures)

    def _body(self, node: onnx.NodeProto) -> Any:
        present = (tuple(map(bool, names)) for names in (node.input, node.output))
        key = (callee(node), self.opsets.get(""), *present, *(each.SerializeToString() for each in node.attribute))
        if key not in self.bodies:
            if function := self.functions.get(callee(node)):
                self.bodies[key] = self._read_body(function.bind(node), function.opsets)
            else:
                self.bodies[key] = StandardBody(node, self.opsets[""], Reader({}, self.files)._read_body)
        return self.bodies[key]

    def _read_body(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> SourceGraph:
        reader = replace(self, opsets=opsets, refusals=Refusals(), outer=(), inlined=True)
        body = reader.read(graph)
        reader.refusals.pass_up(inlined=True)
        return body

    def _weight(self, name: str, tensor: Any) -> Value:
        with blame(f'the initialiser "{name}"'):
            return to_weight(str(name), tensor, self.files)


def _stops(node: onnx.NodeProto) -> bool:
    found = find_converter(node.domain, node.op_type, 1) if node.domain else None
    return found is not None and found.stops


def _call(b: FoldingBuilder, *inputs: Operand | None, body: SourceGraph) -> Any:
    return body.build(b, [x for x in inputs if x is not None], {})


_CALL, _STANDARD_CALL = Converter(_call), Converter(lambda b, *inputs, body: body.build(b, inputs))


def _declared(value: onnx.ValueInfoProto) -> tuple[tuple[int, ...], str]:
    tensor = value.type.tensor_type
    shape = tuple(max(dim.dim_value, 0) for dim in tensor.shape.dim)
    return shape, to_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
