"""Merging the matmuls that project one value with different weights, such as attention's Q, K and V, into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.fold_batch_norm import is_per_channel
from tilewright.relay_like.passes.rewrite import VIEWS, is_plain


@dataclass(frozen=True, eq=False)
class _Projection:
    nodes: tuple[Node, ...]  # The matmul, and the addition of its bias if it has one.
    weights: Array
    bias: Array | None

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def merge_projections(graph: Graph) -> Graph:
    """Each result becomes a slice of one wider product.

    Only results that matmuls read through views are merged, because those readers absorb a slice. An activation
    behind a slice would turn from an epilogue into a kernel.
    """
    graph = eliminate_dead_code(graph)
    outputs = set(graph.outputs)
    absorbed = _read_only_by_matmuls(graph, outputs)
    by_operand: defaultdict[Value, list[_Projection]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "matmul" and (found := _projection(graph, node, outputs)) and found.result in absorbed:
            by_operand[node.inputs[0]].append(found)
    replacements: dict[Node, Sequence[Node]] = {}
    for x, members in by_operand.items():
        if len(members) > 1:
            replacements |= {node: () for member in members for node in member.nodes}
            replacements[members[0].nodes[0]] = _merged(graph, x, members)
    nodes = tuple(new for node in graph.nodes for new in replacements.get(node, (node,)))
    return eliminate_dead_code(replace(graph, nodes=nodes))


def _read_only_by_matmuls(graph: Graph, outputs: set[Value]) -> set[Value]:
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        for value in node.outputs:
            users = graph.users[value]
            if value not in outputs and all(u.op == "matmul" or (u.op in VIEWS and u.output in found) for u in users):
                found.add(value)
    return found


def _projection(graph: Graph, matmul: Node, outputs: set[Value]) -> _Projection | None:
    def has_one_reader(value: Value) -> bool:
        return len(graph.users[value]) == 1 and value not in outputs

    # Weights that something else reads would have to be stored twice.
    weights, order = matmul.inputs[1], (0, 1)
    if not is_plain(matmul) or weights.type.rank != 2 or not has_one_reader(weights):
        return None
    if (transpose := graph.producers.get(weights)) and transpose.op == "transpose":
        weights, order = transpose.inputs[0], transpose.attrs["perm"]
    if weights.data is None or not has_one_reader(weights):
        return None
    matrix = weights.data.transpose(order)
    if has_one_reader(matmul.output) and (addition := graph.users[matmul.output][0]).op == "add" and is_plain(addition):
        for bias in addition.inputs:
            if bias.data is not None and is_per_channel(matmul, bias.data):
                return _Projection((matmul, addition), matrix, bias.data)
    return _Projection((matmul,), matrix, None)


def _merged(graph: Graph, x: Value, members: Sequence[_Projection]) -> list[Node]:
    """The nodes that compute all the members' results. Those stay the same values, so their readers need no change."""
    b = GraphBuilder()
    b.inputs.append(x)
    b.sources = _sources(member.nodes[0] for member in members)
    weights = np.concatenate([member.weights for member in members], axis=1)
    weights.flags.writeable = False  # Saves the builder a copy.
    whole = b.matmul(x, b.constant(weights))
    if additions := [node for member in members for node in member.nodes[1:]]:
        b.sources = _sources(additions)
        whole = b.add(whole, np.concatenate([_bias_row(member) for member in members]))
    nodes, start = list(b.nodes), 0
    for member in members:
        b.slice(whole, starts=(*[0] * (whole.type.rank - 1), start), sizes=member.result.shape)
        # A slice ends up in its reader's kernel, which does none of the projection's work.
        nodes.append(replace(b.nodes[-1], outputs=(member.result,), sources=graph.users[member.result][0].sources))
        start += member.weights.shape[1]
    return nodes


def _bias_row(member: _Projection) -> Array:
    # Adding -0.0 changes nothing, not even the sign of a zero.
    bias = np.array(-0.0).astype(member.weights.dtype) if member.bias is None else member.bias
    return np.broadcast_to(bias.ravel(), member.weights.shape[1:])


def _sources(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.sources))
