"""A part of an exported PyTorch program as a source of its own, for the torch.compile backend and for `verify`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewright.driver.sources import ImportedSource, Source
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.function import Function
from tilewright.frontends.problems import Refusals
from tilewright.frontends.pytorch.decomposing import decomposed
from tilewright.frontends.pytorch.dimensions import ASSUMED_LEAST
from tilewright.frontends.pytorch.expectations import is_static, size_of
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.graphs import read_graph
from tilewright.frontends.pytorch.table import check_tensors, dtype_of
from tilewright.frontends.pytorch.weights import Weights
from tilewright.frontends.pytorch.writes import inputs_of
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import MAX_SIZE, Dimension


def calls_of(program: Any) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "call_function"]


def without_writes(program: Any) -> Any:
    """A program that `decomposed` returned may still write in place, which is safe only while it stays whole."""
    if not any(hasattr(node.target, "_schema") and node.target._schema.is_mutable for node in calls_of(program)):  # type: ignore[union-attr, unused-ignore]
        return program
    with torch_failures("PyTorch cannot remove its writes in place"):
        return decomposed(program.run_decompositions({}))


def bind_inputs(program: Any, arguments: Sequence[Any]) -> dict[Node, Any]:
    """The value of each placeholder. Those that the program does not store take the `arguments`, in order."""
    stored, given = {**program.state_dict, **program.constants}, iter(arguments)
    return {x: next(given) if spec.kind.name == "USER_INPUT" else stored[spec.target] for x, spec in inputs_of(program)}


def part_source(
    nodes: Sequence[Node], outputs: Sequence[Node], constants: Mapping[Node, Any], *, is_dynamic: bool = False
) -> Source:
    """What `nodes` compute. Whatever else they read is a constant or an input. Ports have the names of nodes.

    If it `is_dynamic`, the symbols in the inputs' shapes are dimensions, and the caller sees to their guards.
    """
    inside, graph = set(nodes), torch.fx.Graph(outputs[0].graph.owning_module)
    read = dict.fromkeys([*(x for node in nodes for x in node.all_input_nodes), *outputs])
    outside = [x for x in read if x not in inside and x.op != "get_attr"]
    copies = {}
    for node in outside:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in (*(x for x in read if x.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))

    check_tensors([node.meta.get("val") for node in outputs])
    weights, refusals = Weights(), Refusals()
    part = read_graph(graph, weights, refusals)
    refusals.raise_if_any("the graph")
    known = {x.name: constants[x] for x in outside if x in constants}
    known |= {name: weights.operand(x, name) for name, x in known.items() if isinstance(x, torch.Tensor)}
    ports, order = tuple(_port(x, is_dynamic) for x in outside if x not in constants), [x.name for x in outside]

    def build(b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        values = known | {port.name: value for port, value in zip(ports, inputs)}
        return part.build(b, [values[name] for name in order], "the graph")

    names = {size for port in ports for size in port.shape or () if isinstance(size, str)}
    ranges = {name: Dimension(name, ASSUMED_LEAST, MAX_SIZE) for name in sorted(names)}
    return ImportedSource(Function(ports, build, tuple(node.name for node in outputs), (), ranges, part.draws))


def _port(node: Node, is_dynamic: bool) -> Port:
    check_tensors(example := node.meta["val"])
    shape = tuple(size if isinstance(size, int) else str(size) for size in map(size_of, example.shape))
    return Port(node.name, shape if is_dynamic or is_static(example) else None, dtype_of(example.dtype))
