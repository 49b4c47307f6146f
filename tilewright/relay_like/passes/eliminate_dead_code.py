"""Dead code elimination."""

from dataclasses import replace

from tilewright.relay_like.graph import Graph


def eliminate_dead_code(graph: Graph) -> Graph:
    """Drop the nodes that no output, check or guard depends on. Unused inputs stay, because callers pass them."""
    live: set[object] = set(graph.outputs)  # Values and sizes.
    kept, has_sizes = [], any(node.defines for node in graph.nodes)
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint((*node.outputs, *node.defines)):
            live.update(node.inputs, node.symbols if has_sizes else ())
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
