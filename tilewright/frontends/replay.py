"""Importing a graph of our own again, for other sizes, so that none of its claims is taken on trust."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import InputError, ModelError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.symbolic.integers import as_size, assume
from tilewright.relay_like.control import bindings, row_shapes
from tilewright.relay_like.graph import DEFINE, IF, MEASURE, REFIT, REQUIRE, Graph, Node, Value
from tilewright.relay_like.passes.fix_sizes import fix_node, fixed
from tilewright.te.index import Index, Var, as_index


def replay(b: FoldingBuilder, graph: Graph, inputs: Sequence[Value], given: Mapping[Var, Index]) -> list[Value]:
    """Add the graph's nodes to `b`, and return its outputs. `given` has the values of its sizes."""
    ours, sizes = dict(zip(graph.inputs, inputs)), dict(given)
    for node in graph.nodes:
        b.sources, operands = node.sources, [ours.get(x, x) for x in node.inputs]
        if node.op not in (DEFINE, REQUIRE, IF) and (signed := [x.name for x in node.symbols if x.lo < 0]):
            raise ModelError(f"{node.op} cannot use the size {min(signed)}, which is signed")
        if node.is_control:
            results = _control(b, node, operands, sizes)
            ours |= {old: b.reshape_to(new, fixed(old.shape, sizes)) for old, new in zip(node.outputs, results)}
        else:
            b.append(new := fix_node(node, operands, sizes))
            ours |= zip(node.outputs, new.outputs)
    return [ours.get(x, x) for x in graph.outputs]


def _control(b: FoldingBuilder, node: Node, operands: Sequence[Value], sizes: dict[Var, Index]) -> Sequence[Value]:
    """Adds the sizes that it defines."""

    def size(name: str) -> Any:
        return as_size(fixed(node.attrs[name], sizes))

    if node.op in (MEASURE, DEFINE):
        [symbol], limit = node.defines, node.attrs["limit"]
        found = size("value") if node.op == DEFINE else b.element(operands[0], node.attrs["at"], symbol, limit)
        if symbol.lo == 0 and not (assume(found >= 0) and assume(found <= limit)):
            raise InputError(b.origin(f"a size is {found}, and must be from 0 to {limit}"))
        sizes[symbol] = as_index(b.decided.plain(found) if b.facts and symbol.lo == 0 else found)
        return ()
    if node.op == REQUIRE:
        if not assume(size("holds") >= 0, node.attrs["message"]):
            raise InputError(node.attrs["message"])
        return ()
    if node.op == REFIT:
        return operands
    if node.op == IF:
        then, otherwise = (lambda region=region: replay(b, region, operands, sizes) for region in node.regions)
        results: list[Value] = branch(b, size("holds") >= 0, then, otherwise)
        sizes |= bindings(node, node.outputs, [x.shape for x in results])
        return results
    return _loop(b, node, operands, sizes)


def _loop(b: FoldingBuilder, node: Node, operands: Sequence[Value], sizes: dict[Var, Index]) -> Sequence[Value]:
    [body], count, trips = node.regions, node.attrs["carried"], node.defines[0]

    def step(number: Value, carried: Sequence[Any]) -> Iteration:
        own = bindings(node, body.inputs[1:], [x.shape for x in carried[:count]])
        own[trips] = as_index(b.number(number, "the number of the trip"))
        condition, *results = replay(b, body, [number, *carried[:count], *operands[count + 1 :]], sizes | own)
        return Iteration(results[:count], [*results[count:], b.zeros((0,), "bool")], condition)

    # An empty stacked result tells the number of trips.
    unknown = dict.fromkeys(node.defines, as_index(0))
    empty = [(fixed(row.shape, sizes | unknown), row.dtype) for row in row_shapes(node)] + [((0,), "bool")]
    limit = None if node.attrs["count"] is None else b.constant(as_size(fixed(node.attrs["count"], sizes)), "int64")
    *results, counter = repeat(b, Loop(step, limit, operands[0], operands[1 : count + 1], empty))
    sizes |= bindings(node, node.outputs, [x.shape for x in results]) | {trips: as_index(counter.shape[0])}
    return results
