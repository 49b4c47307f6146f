"""The graph of a model, as it is imported and after chosen passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.driver.opening import open_source
from tilewright.driver.sources import ExpressionSource, IrSource, static_shapes
from tilewright.errors import ModelError
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.pipeline import run_passes
from tilewright.runtime.model import open_shapes_error
from tilewright.targets import Target


def import_graph(
    source: Any, shapes: Mapping[str, Sequence[int]], signature: str | None = None, entry: str | None = None
) -> Graph:
    """A graph keeps its size symbols unless shapes are given. Other formats are imported for fixed shapes."""
    model = open_source(source, signature=signature, entry=entry)
    if isinstance(model, ExpressionSource):
        raise ModelError("tensor expressions have no graph")
    if isinstance(model, IrSource) and not shapes:
        return model.symbolic
    inputs = model.with_shapes(shapes)
    if (fixed := static_shapes(inputs)) is None:
        raise open_shapes_error(inputs, "be imported")
    return model.cut(fixed).whole_graph()


def apply_passes(graph: Graph, names: Sequence[str], target: Target) -> Graph:
    result = graph
    for _, after in run_passes(graph, names, target):
        result = after
    return result
