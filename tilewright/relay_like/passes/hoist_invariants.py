"""Moving work out of loops: what is the same in every trip, and products of the rows that the trips take in turn."""

from __future__ import annotations

from dataclasses import replace

from tilewright.relay_like.control import is_counted
from tilewright.relay_like.graph import REQUIRE, WHILE, Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.prune_regions import prune_regions
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, is_plain, rewrite
from tilewright.relay_like.patterns import Pattern as Kind
from tilewright.relay_like.patterns import classify, expression
from tilewright.te.lookups import find_lookups


def hoist_invariants(graph: Graph) -> Graph:
    if not any(node.op == WHILE for node in graph.nodes):
        return graph
    nodes = [new for node in graph.nodes for new in (_hoisted(node) if node.op == WHILE else [node])]
    return prune_regions(replace(graph, nodes=tuple(nodes)))


def _hoisted(loop: Node) -> list[Node]:
    """A loop may make no trip, so nothing that could fail is moved."""
    [body], first = loop.regions, 1 + loop.attrs["carried"]
    body = _with_whole_products(body, body.inputs[first:], loop.attrs["count"]) if is_counted(loop) else body
    outside = dict(zip(body.inputs[first:], loop.inputs[first:]))
    varying, is_guarded = set(loop.defines), False
    before, inside, moved = [], [], list[Value]()
    for node in body.nodes:
        varying.update(node.defines)
        is_guarded |= node.op == REQUIRE
        is_invariant = all(x in outside or x.data is not None for x in node.inputs) and varying.isdisjoint(node.symbols)
        if not (is_invariant and _cannot_fail(node, is_guarded)):
            inside.append(node)
            continue
        outside |= {value: replace(value) for value in node.outputs}
        before.append(node.substitute(outside))
        # A view costs its readers nothing, and a constant is for them to pack, so those stay for them as well.
        if classify(node) is Kind.VIEW or all(x.data is not None for x in node.inputs):
            inside.append(node)
        else:
            moved += node.outputs
    body = eliminate_dead_code(replace(body, inputs=(*body.inputs, *moved), nodes=tuple(inside)))
    return [*before, replace(loop, inputs=(*loop.inputs, *map(outside.__getitem__, moved)), regions=(body,))]


def _cannot_fail(node: Node, is_guarded: bool) -> bool:
    """Behind a guard, a symbolic size may be one that only the guard rules out."""
    if not is_plain(node) or node.has_effect or (is_guarded and node.symbols):
        return False
    return not find_lookups(expression(node)[1])


def _with_whole_products(body: Graph, invariant: tuple[Value, ...], count: object) -> Graph:
    """`x[trip] @ weights` becomes `(x @ weights)[trip]`, whose product is then invariant."""

    def exchange(b: Rewriter, product: Node, take: Node) -> Replacement:
        (table, index), weights = take.inputs, product.inputs[1]
        is_in_turn = index is body.inputs[0] and take.attrs["axis"] == 0 and table.shape[0] == count
        if not (is_in_turn and is_fixed(table) and is_fixed(weights) and weights.type.rank == 2):
            return None
        return b.redo(take, b.redo(product, table, weights), index)

    def is_fixed(value: Value) -> bool:
        node = body.producers.get(value)
        is_view = node is not None and is_plain(node) and classify(node) is Kind.VIEW
        return (
            value.data is not None or value in invariant or bool(node and is_view and all(map(is_fixed, node.inputs)))
        )

    return rewrite(body, [(Pattern("matmul", of="gather"), exchange)])
