"""The graph of a model, as it is imported and after chosen passes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.sources import ExpressionSource, IrSource, Source, static_shapes
from tilewright.errors import ModelError
from tilewright.frontends.symbolic.open_sizes import NeedsFixedSizes
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.pipeline import run_passes
from tilewright.relay_like.passes.quantize_weights import quantize_weights
from tilewright.runtime.model import open_shapes_error
from tilewright.runtime.ports import Port
from tilewright.targets import Target


def import_graph(model: Any, shapes: Mapping[str, Sequence[int]] | None = None, **options: Any) -> Graph:
    """A dimension that is left open becomes a size symbol. The options are those of `compile`."""
    source = CompileOptions(**options).open(model)
    if isinstance(source, ExpressionSource):
        raise ModelError("tensor expressions have no graph")
    inputs = source.with_shapes(shapes)
    if isinstance(source, IrSource) and inputs == source.inputs:
        graph = source.symbolic
    elif (fixed := static_shapes(inputs)) is None:
        graph = _for_any_size(source, inputs)
    else:
        graph = source.cut(fixed).whole_graph()
    if source.state:
        warnings.warn("a graph keeps no state, so that has become its last inputs and outputs", stacklevel=2)
    return quantize_weights(graph, source.weights) if source.weights else graph


def _for_any_size(source: Source, inputs: Sequence[Port]) -> Graph:
    """A graph holds no ranges and checks no requirements, so it must be right without either."""
    if source.state:
        raise open_shapes_error(inputs, "be imported", "a graph keeps no state")
    if any(port.shape is None for port in inputs):
        raise open_shapes_error(inputs, "be imported")
    try:
        cut = source.open_cut(SizeFacts(inputs, {}))
    except NeedsFixedSizes as error:
        raise open_shapes_error(inputs, "be imported", str(error)) from None
    if requirement := cut.sizes and next(iter(cut.sizes.requirements.values()), ""):
        raise open_shapes_error(inputs, "be imported", f"{requirement}, which the text form cannot say")
    return cut.whole_graph()


def apply_passes(graph: Graph, names: Sequence[str], target: Target) -> Graph:
    result = graph
    for _, after in run_passes(graph, names, target):
        result = after
    return result
