"""Fusion: group operators so that each group runs as one kernel, and its inner values never reach memory.

A group has one result, so no group can depend on itself. First each contraction takes the elementwise operators
that follow it as its epilogue. Then, from the outputs backwards, an operator joins the group that holds all its
users. A view costs nothing, so it joins every group that uses it.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.relay_like.graph import FUSED, Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.patterns import Pattern, classify

MAX_GROUP_NODES = 48
MAX_GROUP_REDUCTIONS = 4


@dataclass(eq=False)
class _Group:
    last: Node
    members: list[Node] = field(default_factory=list)


def fuse_operators(graph: Graph) -> Graph:
    graph = eliminate_dead_code(graph)
    patterns = {node: classify(node) for node in graph.nodes}
    position = {node: n for n, node in enumerate(graph.nodes)}
    outputs = set(graph.outputs)
    homes: dict[Node, list[_Group]] = {}

    def is_free(node: Node) -> bool:
        return patterns[node] is Pattern.ELEMENTWISE and node not in homes

    for node in graph.nodes:
        if patterns[node] is Pattern.CONTRACTION:
            members = _epilogue(graph, node, is_free, position, outputs)
            group = _Group(members[-1], members)
            homes |= {member: [group] for member in members}

    def accepts(group: _Group, node: Node) -> bool:
        held = [patterns[member] for member in group.members]
        if len(held) >= MAX_GROUP_NODES or Pattern.OPAQUE in (patterns[node], *held):
            return False
        if Pattern.CONTRACTION in held:
            # A contraction reads each element many times, and would repeat any work that was fused into its reads.
            return patterns[node] is Pattern.VIEW
        return patterns[node] is not Pattern.REDUCTION or held.count(Pattern.REDUCTION) < MAX_GROUP_REDUCTIONS

    for node in reversed(graph.nodes):
        if node not in homes:
            users = list({group: None for x in node.outputs for user in graph.users[x] for group in homes[user]})
            joins = outputs.isdisjoint(node.outputs) and (len(users) == 1 or patterns[node] is Pattern.VIEW)
            homes[node] = users if joins and all(accepts(group, node) for group in users) else [_Group(node)]
            for group in homes[node]:
                group.members.append(node)

    groups = [homes[node][0] for node in graph.nodes if homes[node][0].last is node]
    return replace(graph, nodes=tuple(_as_node(sorted(group.members, key=position.__getitem__)) for group in groups))


def _epilogue(
    graph: Graph, anchor: Node, is_free: Callable[[Node], bool], position: Mapping[Node, int], outputs: set[Value]
) -> list[Node]:
    """The anchor, and the longest run of its elementwise descendants from which only the last result escapes."""
    members, length = [anchor], 1
    waiting: list[int] = []
    while len(members) < MAX_GROUP_NODES and members[-1].output not in outputs:
        for user in graph.users[members[-1].output]:
            if position[user] not in waiting:
                heapq.heappush(waiting, position[user])
        following = graph.nodes[heapq.heappop(waiting)] if waiting else None
        if following is None or not is_free(following) or following.output.shape != anchor.output.shape:
            break
        members.append(following)
        if not waiting:
            length = len(members)
    return members[:length]


def _as_node(members: list[Node]) -> Node:
    if len(members) == 1:
        return members[0]
    made = {node.output for node in members}
    # A single number becomes a literal in the kernel, so it stays inside.
    needed = [
        x for node in members for x in node.inputs if x not in made and not (x.data is not None and x.data.size == 1)
    ]
    inner = {value: Value(value.name, replace(value.type, layout=None)) for value in dict.fromkeys([*needed, *made])}
    nodes = [
        replace(node, inputs=tuple(inner.get(x, x) for x in node.inputs), outputs=(inner[node.output],))
        for node in members
    ]
    inputs, result = tuple(dict.fromkeys(needed)), members[-1].output
    body = Graph(tuple(inner[value] for value in inputs), tuple(nodes), (inner[result],), ("output",))
    sources = tuple(dict.fromkeys(name for node in members for name in node.sources))
    return Node(FUSED, inputs, {}, (result,), sources, body)
