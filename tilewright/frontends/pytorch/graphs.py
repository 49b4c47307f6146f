"""An FX graph that has been read and checked: the program's own, or the body of a higher-order operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.pytorch.decomposing import find_converter
from tilewright.frontends.pytorch.expectations import Expected, Symbols, expected_of
from tilewright.frontends.pytorch.table import (
    Converter,
    attribute,
    check_tensors,
    operator_name,
    part_dtype,
    touches_complex,
)
from tilewright.frontends.pytorch.weights import Weights


@dataclass(frozen=True)
class _Read:
    """Stands for an earlier node's result among the arguments."""

    name: str


@dataclass(frozen=True, eq=False)
class _SourceNode:
    name: str
    operator: str
    converter: Converter
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    reads: tuple[str, ...]
    results: tuple[Expected | None, ...]
    is_single: bool  # Otherwise the node gives a list, whose items are checked as they are taken out.


@dataclass(frozen=True, eq=False)
class SourceGraph:
    inputs: tuple[tuple[str, Expected | None], ...]
    outputs: Sequence[Any]
    nodes: tuple[_SourceNode, ...] = field(repr=False)
    reads: Mapping[str, int] = field(repr=False)  # How many nodes use each value. Being an output counts as one.

    @cached_property
    def draws(self) -> bool:
        bodies = [x for node in self.nodes for x in node.args if isinstance(x, SourceGraph)]
        return any(node.converter.draws for node in self.nodes) or any(body.draws for body in bodies)

    def build(self, b: FoldingBuilder, inputs: Sequence[Any], name: str = "") -> list[Any]:
        """Add the graph's nodes to `b`, and return its outputs. `name` is the model's, if this is its own graph."""
        values, symbols = {}, Symbols()
        for (each, expected), value in zip(self.inputs, inputs, strict=True):
            symbols.learn(expected, value)
            values[each] = value
        refusals, caller = Refusals(), b.sources
        try:
            for node in self.nodes:
                # Nothing is known about what follows a refused node, so that is passed over.
                if all(each in values for each in node.reads):
                    b.sources = (*caller[:1], node.name)
                    with blame(name), refusals.watch(node.name, node.operator):
                        values[node.name] = _convert(node, b, values, symbols)
        finally:
            b.sources = caller
            refusals.raise_if_any(name or "its body")
        return list(_filled(self.outputs, values))


def read_graph(graph: Any, weights: Weights, refusals: Refusals) -> SourceGraph:
    """Nodes whose results nobody uses are left out, but assertions are kept."""

    def argument(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return [argument(each) for each in x]
        if isinstance(x, torch.fx.Node) and x.op == "get_attr":
            held = attribute(x)
            return (
                read_graph(held.graph, weights, refusals) if hasattr(held, "graph") else weights.operand(held, x.name)
            )
        return _Read(x.name) if isinstance(x, torch.fx.Node) else part_dtype(x) if isinstance(x, torch.dtype) else x

    output, nodes = graph.output_node(), []
    needed = {output}
    for node in reversed(graph.nodes):
        if node in needed or (node.op == "call_function" and _has_effect(node)):
            needed.update([node, *node.all_input_nodes])
    for node in graph.nodes:
        if node in needed and node.op not in ("placeholder", "get_attr", "output"):
            with refusals.watch(node.name, operator := operator_name(node.target)):
                if (found := find_converter(node)) is None:
                    raise UnsupportedError("it is not supported on complex numbers" * touches_complex(node))
                check_tensors([each.meta.get("val") for each in (node, *node.all_input_nodes)], inner=True)
                args, keywords = found.bind(node)
                is_single = not isinstance(example := node.meta.get("val"), tuple | list)
                results = tuple(map(expected_of, [example] if is_single else example))
                keywords = {name: argument(x) for name, x in keywords.items()}
                nodes.append(
                    _SourceNode(node.name, operator, found, argument(args), keywords, _reads(node), results, is_single)
                )
    placeholders = graph.find_nodes(op="placeholder")
    returned = output.args[0]
    return SourceGraph(
        tuple((x.name, expected_of(x.meta.get("val")) if x in needed and not refusals else None) for x in placeholders),
        argument(returned if isinstance(returned, tuple | list) else [returned]),
        tuple(nodes),
        Counter([*(name for node in nodes for name in node.reads), *_reads(output)]),
    )


def _has_effect(node: Any) -> bool:
    """An operator without results is there to check something, or to print it."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (not schema.returns or (schema.is_mutable and find_converter(node) is None))


def _reads(node: Any) -> tuple[str, ...]:
    return tuple(each.name for each in node.all_input_nodes if each.op != "get_attr")


def _filled(x: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(x, list):
        return [_filled(each, values) for each in x]
    return values[x.name] if isinstance(x, _Read) else x


def _convert(node: _SourceNode, b: FoldingBuilder, values: Mapping[str, Any], symbols: Symbols) -> Any:
    keywords = {name: _filled(x, values) for name, x in node.keywords.items()}
    kinds = [each and each.dtype for each in node.results]
    result = node.converter.run(b, _filled(node.args, values), keywords, kinds)
    if node.is_single:
        symbols.check(node.results[0], result)
    return result
