"""Dropping the results of branches and loops that nothing reads, and the operands that their regions do not."""

from __future__ import annotations

from dataclasses import replace

from tilewright.relay_like.control import bindings, row_shapes
from tilewright.relay_like.graph import IF, Graph, Node
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code


def prune_regions(graph: Graph) -> Graph:
    """A constant operand becomes a constant of the regions, where it can be folded and packed."""
    if not any(node.regions for node in graph.nodes):
        return graph
    graph = eliminate_dead_code(graph)
    return eliminate_dead_code(replace(graph, nodes=tuple(_pruned(x, graph) if x.regions else x for x in graph.nodes)))


def _pruned(node: Node, graph: Graph) -> Node:
    # A loop's condition and its carried values stay, and so does a result that defines a size.
    fixed = 0 if node.op == IF else 1 + node.attrs["carried"]
    carried, types = (
        max(fixed - 1, 0),
        node.outputs if node.op == IF else [*node.outputs[: fixed - 1], *row_shapes(node)],
    )
    wanted = [
        n < carried or bool(graph.users[x] or x in graph.outputs or bindings(node, [general], [general.shape]))
        for n, (x, general) in enumerate(zip(node.outputs, types))
    ]
    regions = []
    for region in node.regions:
        constants = {x: given for x, given in zip(region.inputs[fixed:], node.inputs[fixed:]) if given.data is not None}
        outputs = [constants.get(x, x) for x, keep in zip(region.outputs, [*[True] * bool(fixed), *wanted]) if keep]
        nodes, names = tuple(each.substitute(constants) for each in region.nodes), tuple(map(str, range(len(outputs))))
        regions.append(eliminate_dead_code(Graph(region.inputs, nodes, tuple(outputs), names)))
    read = [
        n
        for n in range(len(node.inputs))
        if n < fixed or any(each.users[each.inputs[n]] or each.inputs[n] in each.outputs for each in regions)
    ]
    return replace(
        node,
        inputs=tuple(node.inputs[n] for n in read),
        outputs=tuple(x for x, keep in zip(node.outputs, wanted) if keep),
        regions=tuple(replace(each, inputs=tuple(each.inputs[n] for n in read)) for each in regions),
    )
