"""Dead code elimination."""

from dataclasses import replace

from tilewright.relay_like.graph import CHECK, Graph


def eliminate_dead_code(graph: Graph) -> Graph:
    """Drop the nodes that no output and no check depends on. Unused inputs stay, because callers pass them."""
    live = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.op == CHECK or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
