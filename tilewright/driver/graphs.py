"""The graph of a model, as it is imported and after chosen passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.importing import first_import
from tilewright.driver.sources import ExpressionSource, IrSource, Source
from tilewright.errors import ModelError
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.pipeline import run_passes
from tilewright.relay_like.passes.quantize_weights import quantize_weights
from tilewright.runtime.model import dynamic_shapes_error
from tilewright.runtime.ports import Port
from tilewright.targets import Target, parse_target


def import_graph(model: Any, shapes: Mapping[str, Sequence[int]] | None = None, **options: Any) -> Graph:
    """A dynamic dimension becomes a symbolic integer. The options are those of `compile`."""
    source = CompileOptions(**options).open(model)
    if isinstance(source, ExpressionSource):
        raise ModelError("tensor expressions have no graph")
    inputs = source.with_shapes(shapes)
    is_as_given = inputs == source.inputs and not (options.get("dims") or options.get("state"))
    graph = source.symbolic if isinstance(source, IrSource) and is_as_given else _imported(source, inputs)
    return quantize_weights(graph, source.weights) if source.weights else graph


def _imported(source: Source, inputs: tuple[Port, ...]) -> Graph:
    imported, cause = first_import(source, inputs, parse_target("cpu"))
    if imported is None:
        raise dynamic_shapes_error(inputs, "be imported", cause)
    graph = imported.whole_graph()
    return replace(graph, sizes=graph.sizes or DynamicShapes(inputs), state=source.state) if source.state else graph


def apply_passes(graph: Graph, names: Sequence[str], target: Target) -> Graph:
    result = graph
    for _, after in run_passes(graph, names, target):
        result = after
    return result
