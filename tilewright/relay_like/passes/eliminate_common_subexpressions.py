"""Common subexpression elimination, for nodes and for constants."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import FUSED, Graph, Node, Value
from tilewright.relay_like.passes.rewrite import ANY_NODE, Replacement, Rewriter, rewrite
from tilewright.relay_like.registry import attribute_key

SAMPLED_ELEMENTS = 64


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Keep one of each set of constants with the same bits, and of nodes with the same inputs and attributes."""
    first: dict[Hashable, Node] = {}

    def reuse(_: Rewriter, node: Node) -> Replacement:
        earlier = first.setdefault((node.op, node.inputs, attribute_key(node.attrs)), node)
        return None if earlier is node else earlier.outputs

    return rewrite(_merge_constants(graph), [(ANY_NODE, reuse)])


def _merge_constants(graph: Graph) -> Graph:
    # A few elements tell nearly all weights apart, so only those that look alike are read in full.
    alike = _repeated(graph.constants, _sample)
    original = {value: same[0] for group in alike for same in _repeated(group, _digest) for value in same}
    nodes = tuple(node if node.op == FUSED else node.substitute(original) for node in graph.nodes)
    return replace(graph, nodes=nodes, outputs=tuple(original.get(x, x) for x in graph.outputs))


def _repeated(constants: Iterable[Value], key: Callable[[Array], bytes]) -> list[list[Value]]:
    """The groups of two or more constants that have the same type and key."""
    groups: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for value in constants:
        assert value.data is not None
        groups[value.type, key(value.data)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _sample(array: Array) -> bytes:
    return array.flat[:: array.size // SAMPLED_ELEMENTS + 1].tobytes()


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.ravel().view(np.uint8).data).digest()
