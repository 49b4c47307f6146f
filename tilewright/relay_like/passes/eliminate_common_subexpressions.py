"""Common subexpression elimination, for nodes and for constants."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tilewright.relay_like.equal_constants import originals
from tilewright.relay_like.graph import FUSED, Graph, Node
from tilewright.relay_like.passes.rewrite import ANY_NODE, Replacement, Rewriter, rewrite
from tilewright.relay_like.registry import attribute_key


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Keep one of each set of constants with the same bits, and of nodes with the same inputs and attributes."""
    first: dict[Hashable, Node] = {}

    def reuse(_: Rewriter, node: Node) -> Replacement:
        earlier = first.setdefault((node.op, node.inputs, attribute_key(node.attrs)), node)
        return None if earlier is node else earlier.outputs

    return rewrite(_merge_constants(graph), [(ANY_NODE, reuse)])


def _merge_constants(graph: Graph) -> Graph:
    original = originals(graph.constants)
    nodes = tuple(node if node.op == FUSED else node.substitute(original) for node in graph.nodes)
    return replace(graph, nodes=nodes, outputs=tuple(original.get(x, x) for x in graph.outputs))
