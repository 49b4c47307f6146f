"""Importing a model for fixed shapes and, as a last resort, for the values of one call.

That is for what no graph can express: a rank that values decide, or a converter that needs a tensor's contents. Where
the importer asks for such a value it stops, and the graph so far is compiled and run. The import then starts again,
with the answers that there are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, Unanswered
from tilewright.frontends.function import Function
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like import Graph
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.runtime.model import Answer
from tilewright.runtime.ports import Port


@dataclass(frozen=True)
class Imported:
    graph: Graph | None  # None for tensor expressions.
    question: str = ""  # If the graph computes only a value that the importer needs: which node asks, and why.

    def whole_graph(self) -> Graph:
        if self.question or self.graph is None:
            raise UnsupportedError(f"the model is not one graph, but is compiled for its values: {self.question}")
        return self.graph


def import_for_values(
    function: Function,
    shapes: Mapping[str, Sequence[int]],
    answers: Sequence[Answer] = (),
    facts: SizeFacts | None = None,
) -> Imported:
    """With `facts`, a loop that cannot be unrolled is a region, and asks only for the shapes of its results."""
    ports = tuple(Port(port.name, tuple(shapes[port.name]), port.dtype) for port in function.inputs)
    b = FoldingBuilder(facts, answers)
    inputs = [b.input(port.name, shapes[port.name], port.dtype) for port in ports]
    try:
        imported = Imported(b.graph(function.build(b, inputs), function.output_names))
    except Unanswered as stop:
        imported = Imported(stop.graph, stop.question)
    if facts:
        facts.is_finished = True
    if imported.graph and any(node.is_control for node in imported.graph.nodes):
        return replace(imported, graph=replace(imported.graph, sizes=DynamicShapes(ports)))
    return imported
