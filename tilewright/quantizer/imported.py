"""A model of any format as a graph that is ready to be quantised."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

from tilewright.driver.graphs import apply_passes
from tilewright.driver.importing import first_import
from tilewright.driver.sources import ExpressionSource, Source
from tilewright.errors import ModelError, UnsupportedError
from tilewright.quantizer.placement import PRODUCTS
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.graph import Graph, Node
from tilewright.relay_like.passes.quantize_weights import Rounding, pack_weights
from tilewright.relay_like.registry import Trait, has_trait
from tilewright.targets import parse_target

# Afterwards weights are constants, and a product is followed directly by its bias and its activation.
PREPARATION = (
    "simplify_algebra",
    "eliminate_common_subexpressions",
    "fold_constants",
    "eliminate_transposes",
    "fold_batch_norm",
)


class Imported:
    """The quantised graph is itself the result. `onnx.outline.Outline` is the counterpart for an ONNX model."""

    def __init__(self, source: Source, *, weights_only: bool) -> None:
        if isinstance(source, ExpressionSource):
            raise ModelError("tensor expressions have no layers to quantise")
        inputs, target = source.with_shapes(None), parse_target("cpu")
        self.ports = inputs[: len(inputs) - len(source.state)]
        first, cause = first_import(source, inputs, target)
        if first is None:
            raise UnsupportedError(
                f"the model is not one graph for all sizes: {cause}. Fix them with `tilewright import --shape`, "
                "and quantise the file that it writes"
            )
        imported = first.whole_graph()
        if source.state:
            imported = replace(imported, sizes=imported.sizes or DynamicShapes(inputs), state=source.state)
        if any(has_trait(node, Trait.QUANTIZED) or node.op.startswith("packed_") for node in imported.all_nodes()):
            raise ModelError("the model is quantised already. Compile it as it is, or quantise the float model")
        passes = ["fold_constants"] if weights_only else PREPARATION
        self.graph = _named(apply_passes(imported, passes, target), imported)

    def operator(self, node: Node) -> str:
        return node.op

    def nested_products(self) -> list[tuple[str, str]]:
        """The name and the operator of each float32 one inside a branch or a loop."""
        inner = (each for node in self.graph.nodes for region in node.regions for each in region.all_nodes())
        return [(node.sources[0], node.op) for node in inner if node.op in PRODUCTS and node.output.dtype == "float32"]

    def write(self, graph: Graph) -> Graph:
        return graph

    def write_weights(self, graph: Graph, rounding: Rounding) -> Graph:
        return graph.transform(lambda part: pack_weights(part, _within(part, rounding)))


def _within(graph: Graph, rounding: Rounding) -> Rounding:
    """For the uses among this graph's own nodes."""
    part, nodes = copy(rounding), set(graph.nodes)
    own = (([use for use in sharing if use.node in nodes], rounded) for sharing, rounded in rounding.matrices)
    part.matrices = [(sharing, rounded) for sharing, rounded in own if sharing]
    return part


def _named(graph: Graph, imported: Graph) -> Graph:
    """A layer goes by its first source. That is to be the product's own, and not one that a pass has merged into it."""
    own = {(node.op, name) for node in imported.all_nodes() for name in node.sources[-1:]}
    positions = {node.outputs: n for n, node in enumerate(graph.all_nodes())}

    def named(node: Node) -> Node:
        sources = sorted(node.sources, key=lambda name: (node.op, name) not in own)
        return replace(node, sources=tuple(sources) or (f"{node.op}_{positions[node.outputs]}",))

    return graph.transform(lambda part: replace(part, nodes=tuple(map(named, part.nodes))))
