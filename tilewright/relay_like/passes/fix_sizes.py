"""Putting numbers, or other sizes, in place of a graph's symbolic integers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import ModelError
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.registry import find_operator
from tilewright.te.index import Index, Var


def fix_sizes(graph: Graph, sizes: Mapping[Var, Index]) -> Graph:
    """For a graph without control."""
    new = {x: _value(x, sizes) for x in graph.inputs}
    nodes = []
    for node in graph.nodes:
        nodes.append(fix_node(node, [new.get(x, x) for x in node.inputs], sizes))
        new |= zip(node.outputs, nodes[-1].outputs)
    inputs, outputs = (tuple(new.get(x, x) for x in side) for side in (graph.inputs, graph.outputs))
    return Graph(inputs, tuple(nodes), outputs, graph.output_names)


def fix_node(node: Node, inputs: Sequence[Value], sizes: Mapping[Var, Index]) -> Node:
    """On these inputs, and with results of its own."""
    attrs = {name: fixed(item, sizes) for name, item in node.attrs.items()}
    if node.body is None and node.symbols:
        # An operator checks what it could not while the sizes were symbols, such as that a window fits.
        find_operator(node.op).infer([each.type for each in inputs], attrs)
    outputs, body = tuple(_value(x, sizes) for x in node.outputs), node.body and fix_sizes(node.body, sizes)
    return replace(node, inputs=tuple(inputs), attrs=attrs, outputs=outputs, body=body)


def fixed(item: Any, sizes: Mapping[Var, Index]) -> Any:
    """An attribute or a shape."""
    if isinstance(item, tuple):
        return tuple(fixed(each, sizes) for each in item)
    if not isinstance(item, Index):
        return item
    if unknown := [symbol.name for symbol in item.free - sizes.keys()]:
        raise ModelError(f"the size {min(unknown)} does not follow from the inputs' shapes")
    size = item.substitute(sizes)
    return size if size.terms else size.const


def _value(old: Value, sizes: Mapping[Var, Index]) -> Value:
    return replace(old, type=old.type if old.type.is_static else replace(old.type, shape=fixed(old.shape, sizes)))
