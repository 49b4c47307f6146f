"""Putting numbers, or other sizes, in place of a graph's symbolic integers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilewright.errors import ModelError
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.registry import find_operator
from tilewright.te.index import Index, Var


def fix_sizes(graph: Graph, sizes: Mapping[Var, Index]) -> Graph:
    def fixed(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(fixed, item))
        if not isinstance(item, Index):
            return item
        if unknown := [symbol.name for symbol in item.free - sizes.keys()]:
            raise ModelError(f"the size {min(unknown)} does not follow from the inputs' shapes")
        size = item.substitute(sizes)
        return size if size.terms else size.const

    new: dict[Value, Value] = {}

    def value(old: Value) -> Value:
        if old not in new:
            new[old] = old if old.type.is_static else replace(old, type=replace(old.type, shape=fixed(old.shape)))
        return new[old]

    nodes = []
    for node in graph.nodes:
        inputs, attrs = tuple(map(value, node.inputs)), {name: fixed(item) for name, item in node.attrs.items()}
        if node.body is None:
            # An operator checks what it could not while the sizes were symbols, such as that a window fits.
            find_operator(node.op).infer([each.type for each in inputs], attrs)
        body = node.body and fix_sizes(node.body, sizes)
        nodes.append(replace(node, inputs=inputs, attrs=attrs, outputs=tuple(map(value, node.outputs)), body=body))
    return Graph(tuple(map(value, graph.inputs)), tuple(nodes), tuple(map(value, graph.outputs)), graph.output_names)
