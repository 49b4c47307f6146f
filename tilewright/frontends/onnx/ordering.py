"""The order in which to convert a graph's nodes. ONNX demands a sorted graph, but tools that edit one forget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

import onnx

from tilewright.errors import ModelError
from tilewright.relay_like.graph import stable_order


def weight_names(graph: onnx.GraphProto) -> list[str]:
    """Of the initialisers, and then of the sparse ones."""
    return [tensor.name for tensor in graph.initializer] + [each.values.name for each in graph.sparse_initializer]


def defined_names(graph: onnx.GraphProto) -> frozenset[str]:
    results = (name for node in graph.node for name in node.output)
    return frozenset([*(value.name for value in graph.input), *weight_names(graph), *results])


def needed_nodes(
    graph: onnx.GraphProto, is_outer: Callable[[str], bool], stops: Callable[[onnx.NodeProto], bool] = lambda _: False
) -> list[tuple[str, onnx.NodeProto]]:
    """The nodes that the outputs and the checks depend on, producers first, each with its name or a generated one."""
    nodes = list(graph.node)
    names = _node_names(nodes)
    producers = _producers(graph, names)
    reads = []
    for name, node in zip(names, nodes):
        for value in node.input:
            if value and value not in producers and not is_outer(value):
                raise ModelError(f'node "{name}" reads "{value}", which nothing defines')
        values = (*node.input, *read_by_subgraphs(node))
        reads.append({producer for value in values if (producer := producers.get(value)) is not None})
    for output in graph.output:
        if output.name not in producers and not is_outer(output.name):
            raise ModelError(f'nothing defines the output "{output.name}"')
    try:
        order = stable_order(TopologicalSorter(dict(enumerate(reads))))
    except CycleError as error:
        first = names[min(error.args[1])]
        raise ModelError(f'the graph has a cycle: node "{first}" depends on its own result') from None
    needed = {producers.get(output.name) for output in graph.output}
    needed |= {position for position, node in enumerate(nodes) if any(map(stops, with_inner([node])))}
    for position in reversed(order):
        if position in needed:
            needed |= reads[position]
    return [(names[position], nodes[position]) for position in order if position in needed]


def with_inner(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, and those of their graphs at any depth."""
    found = list(nodes)
    for node in found:
        found += [inner for graph in subgraphs([node]) for inner in graph.node]
    return found


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> list[onnx.GraphProto]:
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def _node_names(nodes: list[onnx.NodeProto]) -> list[str]:
    taken = {node.name for node in nodes}

    def generated(stem: str) -> str:
        while stem in taken:
            stem += "_"
        return stem

    return [str(node.name) or generated(f"{node.op_type}_{position}") for position, node in enumerate(nodes)]


def _producers(graph: onnx.GraphProto, names: list[str]) -> dict[str, int | None]:
    """The position of the node that computes each value, or None for an input or an initialiser."""
    producers: dict[str, int | None] = {}
    # An input may also have an initialiser, which is how older models list their weights.
    for kind, values in (("inputs", [value.name for value in graph.input]), ("initialisers", weight_names(graph))):
        if twice := [name for name, count in Counter(values).items() if count > 1]:
            raise ModelError(f'"{twice[0]}" is defined twice: two {kind} have that name')
        producers.update(dict.fromkeys(filter(None, values)))
    for position, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f'"{name}" is defined twice, the second time by node "{names[position]}"')
            producers[name] = position
    return producers


def read_by_subgraphs(node: onnx.NodeProto) -> Iterator[str]:
    """The body of an If or a Loop reads outer values by name, without listing them as inputs."""
    pending: list[tuple[onnx.NodeProto, frozenset[str]]] = [(node, frozenset())]
    while pending:
        holder, hidden = pending.pop()
        for graph in subgraphs([holder]):
            # A graph may use a name of an outer one for a value of its own.
            own = hidden | defined_names(graph)
            pending += [(inner, own) for inner in graph.node]
            read = [name for inner in graph.node for name in inner.input] + [output.name for output in graph.output]
            yield from (name for name in read if name not in own)
