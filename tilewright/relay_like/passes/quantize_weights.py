"""Weight-only quantisation: rounding a graph's float matrices to 8 or 4 bits. It needs no sample inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.packed_matrix import pack_matrix
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.keep_weights_packed import is_matrix, use_packed
from tilewright.relay_like.weight_rounding import Scheme, check_kind, round_matrices


@dataclass(frozen=True)
class Use:
    """A node that reads a constant matrix."""

    node: Node
    weights: Value
    axis: int  # Of the weights: the one that a product sums, or that a look-up takes whole.

    @property
    def name(self) -> str:
        return self.node.sources[0]

    @property
    def matrix(self) -> Array:
        """As [K, N]."""
        return np.moveaxis(np.asarray(self.weights.data), self.axis, 0)


def quantize_weights(graph: Graph, kind: str) -> Graph:
    """The constant right operands of matmuls, and large tables, as "int8", "int4", or with groups as in "int4:64"."""
    scheme = check_kind(kind)
    graph = fold_constants(graph, keep="dequantize")  # Weights come out from behind transposes and casts.
    return pack_weights(graph, Rounding(find_uses(graph), scheme))


def find_uses(graph: Graph) -> list[Use]:
    uses = []
    for node in graph.nodes:
        if node.op == "matmul":
            uses.append(Use(node, node.inputs[1], 0))
        elif node.op == "gather":
            uses.append(Use(node, node.inputs[0], 1 - node.attrs["axis"] % 2))
    return [use for use in uses if use.weights.data is not None and is_matrix(use.weights)]


class Rounding:
    """The matrices that are worth rounding, each with the uses that share it."""

    def __init__(self, uses: Sequence[Use], scheme: Scheme) -> None:
        products, tables = ({use: use.matrix for use in uses if use.node.op == op} for op in ("matmul", "gather"))
        self.matrices = list(round_matrices(products, tables, scheme))


def pack_weights(graph: Graph, rounding: Rounding) -> Graph:
    packed, nodes, zero = {}, {node: node for node in graph.nodes}, np.zeros((), np.int8)
    for sharing, rounded in rounding.matrices:
        matrix = pack_matrix(rounded.steps, rounded.scales, zero, rounded.scheme.group, sharing[0].weights.name)
        for use in sharing:
            # A copy tells this use from one of the same weights that stays in float.
            packed[copy := replace(use.weights)] = matrix
            nodes[use.node] = replace(use.node, inputs=tuple(copy if x is use.weights else x for x in use.node.inputs))
    return use_packed(replace(graph, nodes=tuple(nodes.values())), lambda _, value, axis: packed.get(value))
