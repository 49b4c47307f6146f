"""What an importer has built and knows at one place in a model, and how that becomes a region."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.dtypes import Array
from tilewright.frontends.symbolic.size_facts import Claims
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code


@dataclass(eq=False)
class Scope:
    """Its nodes may read the values of the scopes around it."""

    claims: Claims = field(default_factory=Claims)
    generator: Value | None = None  # Of random numbers, as it is after those that have been drawn.
    sizes: dict[Value, Array] = field(default_factory=dict)  # The contents of the values that hold dynamic sizes.
    decided: dict[Hashable, Any] = field(default_factory=dict)  # The sizes that have been defined, by what they are.
    nodes: list[Node] = field(default_factory=list)

    def inner(self, *, is_region: bool) -> Scope:
        claims = Claims(dict(self.claims.facts), dict(self.claims.ranges), self.claims.depth + is_region)
        return Scope(claims, self.generator, dict(self.sizes), dict(self.decided))


def close_regions(
    parts: Sequence[tuple[Scope, Sequence[Value], Sequence[Value]]],
    producers: Mapping[Value, Node],
    is_constant: Callable[[Value], bool],
) -> tuple[list[Graph], list[Value]]:
    """A graph for each scope with its parameters and results, and the values from outside that they all take.

    What follows from constants alone is computed again inside, so that the passes find weights where they are used.
    """
    graphs, captured = [], dict[Value, None]()
    for scope, parameters, results in parts:
        nodes = list(eliminate_dead_code(Graph((), tuple(scope.nodes), tuple(results), ())).nodes)
        own, pulled = {*parameters, *(x for node in nodes for x in node.outputs)}, list[Node]()
        pending = [(x, False) for x in (*(x for node in nodes for x in node.inputs), *results)][::-1]
        while pending:
            value, is_ready = pending.pop()
            if value.data is not None or value in own:
                continue
            if not is_constant(value):
                captured[value] = None
            elif is_ready:
                pulled.append(producers[value])
                own.update(pulled[-1].outputs)
            else:
                pending += [(value, True), *((x, False) for x in producers[value].inputs)]
        graphs.append(Graph(tuple(parameters), (*pulled, *nodes), tuple(results), tuple(map(str, range(len(results))))))
    return [_taking(graph, list(captured)) for graph in graphs], list(captured)


def _taking(graph: Graph, captured: Sequence[Value]) -> Graph:
    """With values of its own throughout."""
    inputs = (*graph.inputs, *captured)
    own = {x: Value(x.name, x.type) for x in (*inputs, *graph.producers)}
    nodes, outputs = tuple(node.substitute(own) for node in graph.nodes), tuple(own.get(x, x) for x in graph.outputs)
    return replace(graph, inputs=tuple(map(own.__getitem__, inputs)), nodes=nodes, outputs=outputs)
