"""Constant folding: computing at compile time what does not depend on the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, UnsupportedError
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import ANY_NODE, Replacement, Rewriter, rewrite
from tilewright.relay_like.patterns import expression
from tilewright.te.evaluate import evaluate
from tilewright.te.index import as_index
from tilewright.te.tensor import ComputeOp, Tensor, operations

SMALL = 4096  # So many elements are stored however few they were made from.
MAX_GROWTH = 4  # A larger result may have so many elements for each one that it was made from.
MAX_POINTS = 1 << 27  # Work beyond this is left to compiled code, unless it is linear in the stored constants.


def fold_constants(graph: Graph, keep: str = "") -> Graph:
    """Replace each node that reads only constants by its results, but for those of the operator `keep`.

    A *bloated* result, such as a scalar broadcast to an image, is cheaper to compute than to store. It is computed
    only on the way to a result that is worth storing. A node that cannot be computed here stays for run time.
    """
    bloated = _find_bloated(graph)
    wanted = {value for value, is_bloated in bloated.items() if not is_bloated}
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
    unstored: dict[Value, Array] = {}

    def fold(b: Rewriter, node: Node) -> Replacement:
        operands = [array for value in node.inputs if (array := unstored.get(value, value.data)) is not None]
        if node.op == keep or wanted.isdisjoint(node.outputs) or len(operands) < len(node.inputs):
            return None
        results = _compute(node, operands)
        if results is None:
            return None
        if any(bloated[value] for value in node.outputs):
            unstored.update(zip(node.outputs, results))
            return None
        name = next((value.name for value in node.inputs if value.name), "")
        return tuple(b.adopt(array, value.name or name) for value, array in zip(node.outputs, results))

    return rewrite(graph, [(ANY_NODE, fold)])


def _find_bloated(graph: Graph) -> dict[Value, bool]:
    """For each result that depends only on constants, whether it has far more elements than they have."""
    made_from = {value: _count(value) for value in graph.constants}
    bloated = {}
    for node in graph.nodes:
        is_static = not node.is_control and all(value.type.is_static for value in node.outputs)
        if is_static and all(value in made_from for value in node.inputs):
            counts = [made_from[value] for value in dict.fromkeys(node.inputs)]
            # Other operators' operands often stem from the same constants, and a sum would count those twice.
            count = sum(counts) if node.op == "concat" else max(counts, default=0)
            for value in node.outputs:
                made_from[value] = min(count, _count(value))
                bloated[value] = _count(value) > max(SMALL, MAX_GROWTH * count)
    return bloated


def _count(value: Value) -> int:
    return as_index(value.type.size).const


def _compute(node: Node, operands: Sequence[Array]) -> list[Array] | None:
    # Exporters wrap most weights in these two, and a view of the weights costs nothing.
    if node.op == "reshape":
        return [operands[0].reshape(node.attrs["shape"])]
    if node.op == "transpose":
        return [operands[0].transpose(node.attrs["perm"])]
    placeholders, results = expression(node)
    stored = sum(_count(value) for value in node.inputs if value.data is not None)
    if _largest_grid(results) > max(MAX_POINTS, MAX_GROWTH * stored):
        return None
    try:
        return evaluate(results, dict(zip(placeholders, operands)))
    except (UnsupportedError, ExecutionError):
        return None


def _largest_grid(results: Sequence[Tensor]) -> float:
    """The most points that a stage loops over: infinity if a symbolic size is involved."""
    stages = [op for op in operations(tensor.op for tensor in results) if isinstance(op, ComputeOp)]
    if any(var.is_size for op in stages for node in op.body for var in node.free):
        return math.inf
    return max((math.prod(axis.extent.hi for axis in (*op.axis, *op.reduce_axis)) for op in stages), default=0)
