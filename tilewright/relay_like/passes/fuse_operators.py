"""Fusion: group operators so that each group runs as one kernel, and its inner values never reach memory.

A group has one result, so no group can depend on itself. First each contraction takes the elementwise operators
that follow it as its epilogue. Then, from the outputs backwards, an operator joins the group that holds all its
users. A view costs nothing, so it joins every group that uses it.

Last, contractions are chained where one block of the second needs just one block of the first: attention, and a
convolution before a depthwise one. The schedule decides whether the values between them are ever whole in memory.

The tuner may leave out an epilogue, a transpose or a chain, and may chain a product to any other that makes its rows.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tilewright.relay_like.graph import FUSED, Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.patterns import (
    Pattern,
    classify,
    convolves,
    is_channelwise,
    is_literal,
    is_transcendental,
    keeps_rows_whole,
    widens_halves,
)
from tilewright.relay_like.planning.aliases import stacks
from tilewright.relay_like.planning.provenance import Provenance
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler
from tilewright.te.index import as_index

MAX_GROUP_NODES = 48
MAX_GROUP_REDUCTIONS = 4
MIN_STACKED = 1 << 15  # Elements.
MAX_VIEW_READERS = 8  # More are the steps of a loop, which share one kernel if each reads a contiguous part.


@dataclass(eq=False)
class _Group:
    last: Node
    members: list[Node] = field(default_factory=list)


def fuse_operators(
    graph: Graph, sampler: GraphSampler = DEFAULTS, *, bare: bool = False, widens_freely: bool = False, lanes: int = 0
) -> Graph:
    """With `bare`, a contraction takes its elementwise epilogue and nothing else: no views, and no chain.

    With `widens_freely`, a cast from 16-bit floats to float32 counts as a view, so only narrow values are stored.
    `lanes` are those of a vector, if the target puts a convolution's channels in them.
    """
    graph = eliminate_dead_code(graph)
    patterns = {node: classify(node) for node in graph.nodes}
    widening = {node for node in graph.nodes if widens_freely and widens_halves(node)}
    position = {node: n for n, node in enumerate(graph.nodes)}
    outputs = set(graph.outputs)
    homes: dict[Node, list[_Group]] = {}

    def free(node: Node) -> Pattern | None:
        return None if node in homes or (bare and patterns[node] is Pattern.VIEW) else patterns[node]

    for node in graph.nodes:
        if patterns[node] is Pattern.CONTRACTION:
            members = _epilogue(graph, node, free, position, outputs, widening)
            pays = not (_leaves_lanes_idle(node, lanes) and any(map(is_transcendental, members[1:])))
            members = members if sampler.choose("epilogue", members, (True, len(members) == 1), pays) else [node]
            group = _Group(members[-1], members)
            homes |= {member: [group] for member in members}

    patterns |= dict.fromkeys(widening, Pattern.VIEW)
    contracted = {node.output for node in homes}
    provenance = cache(lambda: Provenance(graph))

    def is_stored(value: Value) -> bool:
        return value in contracted or (value in graph.producers and len(graph.users[value]) > 1)

    def accepts(group: _Group, node: Node) -> bool:
        held = [patterns[member] for member in group.members]
        if len(held) >= MAX_GROUP_NODES or Pattern.OPAQUE in (patterns[node], *held):
            return False
        if patterns[node] is Pattern.INJECTIVE and _may_skip(group, node) and provenance().may_stray(node):
            return False  # An index out of range is an error also where its element is then left out.
        if stacks(last := group.last, last.output.type) and (_is_large(last) or any(map(is_stored, last.inputs))):
            return False  # It needs no kernel, if all its operands are written where they belong.
        joins = [user for x in node.outputs for user in graph.users[x] if user.op == "concat"]
        if patterns[node] is not Pattern.VIEW and any(map(_is_large, joins)):
            return False  # Under the concatenation's test, any look-ups would go lane by lane.
        if len(node.inputs) > MAX_GROUP_NODES and stacks(node, node.output.type):
            return False  # The steps of a loop write it in place. In its reader it would be a branch for each.
        if Pattern.CONTRACTION in held:
            # A contraction reads each element many times, and would repeat any work that was fused into its reads.
            if patterns[node] is not Pattern.VIEW or bare:
                return False
            return bool(sampler.choose("fused_transpose", [node, *group.members], (True, node.op != "transpose"), True))
        return patterns[node] is not Pattern.REDUCTION or held.count(Pattern.REDUCTION) < MAX_GROUP_REDUCTIONS

    for node in reversed(graph.nodes):
        if node not in homes:
            users = list({group: None for x in node.outputs for user in graph.users[x] for group in homes[user]})
            joins = outputs.isdisjoint(node.outputs) and 0 < len(users) <= (
                MAX_VIEW_READERS if patterns[node] is Pattern.VIEW else 1
            )
            homes[node] = users if joins and all(accepts(group, node) for group in users) else [_Group(node)]
            for group in homes[node]:
                group.members.append(node)

    groups = [homes[node][0] for node in graph.nodes if homes[node][0].last is node]
    groups = groups if bare else _chain(graph, groups, homes, patterns, sampler)
    return replace(graph, nodes=tuple(as_one_node(sorted(set(g.members), key=position.__getitem__)) for g in groups))


def _leaves_lanes_idle(anchor: Node, lanes: int) -> bool:
    """As a convolution to the few channels of an image or a mask does. A kernel of its own has full vectors."""
    result = anchor.output.type
    is_large = anchor.op in ("conv", "conv_transpose") and as_index(result.size).lo >= MIN_STACKED
    return is_large and as_index(result.shape[1]).hi < lanes


def _is_large(concat: Node) -> bool:
    """Whether each operand repays a kernel of its own, which has no tests and can have loops that suit it."""
    return as_index(concat.output.type.size).lo >= MIN_STACKED * len(concat.inputs)


def _may_skip(group: _Group, node: Node) -> bool:
    """Whether the group, whose members have joined from last to first, might compute only a part of the node."""
    following = set(node.outputs)
    for member in reversed(group.members):
        if not following.isdisjoint(_read_in_part(member)):
            return True
        following.update(member.outputs if following.intersection(member.inputs) else ())
    return False


def _read_in_part(node: Node) -> Sequence[Value]:
    if node.op in ("where", "logical_and", "logical_or"):
        return node.inputs[1:]
    return node.inputs[:1] if node.op in ("slice", "gather", "gather_elements") else ()


def _chain(
    graph: Graph,
    groups: list[_Group],
    homes: Mapping[Node, list[_Group]],
    patterns: Mapping[Node, Pattern],
    sampler: GraphSampler,
) -> list[_Group]:
    makers, outputs = {x: group for group in groups for x in group.last.outputs[:1]}, set(graph.outputs)
    merged: set[_Group] = set()

    def members(group: _Group, pattern: Pattern) -> list[Node]:
        return [node for node in group.members if patterns[node] is pattern]

    def feeding(value: Value, reader: _Group) -> _Group | None:
        """The group that makes `value` for `reader` alone."""
        private = value not in outputs and all(homes[user] == [reader] for user in graph.users[value])
        return makers.get(value) if private and makers.get(value) is not reader else None

    def is_product(group: _Group | None, *, of_images: bool) -> bool:
        found = members(group, Pattern.CONTRACTION) if group else []
        return len(found) == 1 and convolves(found[0]) == of_images and not is_channelwise(found[0])

    for group in groups:
        anchor = next(iter(members(group, Pattern.CONTRACTION)), None)
        if anchor is None or (before := feeding(anchor.inputs[0], group)) is None:
            continue
        chained = []
        if is_channelwise(anchor) and is_product(before, of_images=True) and group.last.output not in outputs:
            chained = [before]
        elif (
            is_product(group, of_images=False)
            and members(before, Pattern.REDUCTION)
            and not members(before, Pattern.CONTRACTION)
        ):
            # Rows of scores, which a reduction such as softmax weighs, and which then meet values that are no weights.
            scores = [x for node in before.members for x in node.inputs if x.shape == anchor.inputs[0].shape]
            first = next((each for x in scores if is_product(each := feeding(x, before), of_images=False)), None)
            chained = [first, before] if first and all(x.data is None for x in anchor.inputs) else []
        pays = bool(chained)
        if not chained and _mixes_rows_with_weights(anchor) and group.last.output not in outputs:
            is_norm = members(before, Pattern.REDUCTION) and not members(before, Pattern.CONTRACTION)
            chained = [before] if is_norm or is_product(before, of_images=convolves(anchor)) else []
        nodes = [node for each in (*chained, group) for node in each.members]
        chained = chained if sampler.choose("chain", nodes, (False, bool(chained)), pays) else []
        group.members += [node for each in chained for node in each.members]
        merged.update(chained)
    return [group for group in groups if group not in merged]


def _mixes_rows_with_weights(anchor: Node) -> bool:
    """Whether each row or pixel of a product needs only its own of the first operand."""
    weights = anchor.inputs[-1]
    is_pointwise = not convolves(anchor) or (
        not is_channelwise(anchor) and all(size == 1 for size in weights.shape[2:])
    )
    return len(anchor.inputs) == 2 and weights.data is not None and is_pointwise


def _epilogue(
    graph: Graph,
    anchor: Node,
    free: Callable[[Node], Pattern | None],
    position: Mapping[Node, int],
    outputs: set[Value],
    widening: set[Node],
) -> list[Node]:
    """The anchor, and the longest run of its elementwise descendants from which only the last result escapes.

    A matmul can store its rows anywhere, so it also takes views. `free` is a node's pattern, unless the node is taken.
    It does not end in one of the `widening` casts, which its readers can do.
    """
    members, length, is_widened = [anchor], 1, False
    waiting: list[int] = []
    while len(members) < MAX_GROUP_NODES and members[-1].output not in outputs:
        for user in graph.users[members[-1].output]:
            if position[user] not in waiting:
                heapq.heappush(waiting, position[user])
        following = graph.nodes[heapq.heappop(waiting)] if waiting else None
        if following is None:
            break
        if free(following) is Pattern.VIEW:
            if waiting or convolves(anchor) or not keeps_rows_whole(following):
                break
        elif free(following) is not Pattern.ELEMENTWISE or following.output.shape != members[-1].output.shape:
            break
        members.append(following)
        is_widened = following in widening or (is_widened and free(following) is Pattern.VIEW)
        if not waiting and (not is_widened or following.output in outputs):
            length = len(members)
    return members[:length]


def as_one_node(members: list[Node]) -> Node:
    """The fused node whose result is that of the last member."""
    if len(members) == 1:
        return members[0]
    made = {node.output for node in members}
    needed = [x for node in members for x in node.inputs if x not in made and not is_literal(node, x)]
    inner = {value: Value(value.name, replace(value.type, layout=None)) for value in dict.fromkeys([*needed, *made])}
    nodes = [node.substitute(inner) for node in members]
    inputs, result = tuple(dict.fromkeys(needed)), members[-1].output
    body = Graph(tuple(inner[value] for value in inputs), tuple(nodes), (inner[result],), ("output",))
    sources = tuple(dict.fromkeys(name for node in members for name in node.sources))
    return Node(FUSED, inputs, {}, (result,), sources, body)
