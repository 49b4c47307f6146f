"""Weight-only quantisation: the nodes that read a constant matrix, and the integers that replace it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.quantizer.measuring import Error
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.packed_matrix import pack_matrix
from tilewright.relay_like.passes.keep_weights_packed import is_matrix, use_packed
from tilewright.relay_like.weight_rounding import Rounded, Scheme, round_matrices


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


def find_uses(graph: Graph) -> list[Use]:
    uses = []
    for node in graph.nodes:
        if node.op == "matmul":
            uses.append(Use(node, node.inputs[1], 0))
        elif node.op == "gather":
            uses.append(Use(node, node.inputs[0], 1 - node.attrs["axis"] % 2))
    return [use for use in uses if use.weights.data is not None and is_matrix(use.weights)]


class Rounding:
    """The matrices that are worth rounding, each with the uses that share it, and the relative error for each use."""

    def __init__(self, uses: Sequence[Use], scheme: Scheme) -> None:
        products, tables = ({use: use.matrix for use in uses if use.node.op == op} for op in ("matmul", "gather"))
        self.scheme, self.matrices = scheme, list(round_matrices(products, tables, scheme))
        self.errors: dict[Use, float] = {}
        for sharing, rounded in self.matrices:
            self.errors |= dict.fromkeys(sharing, _error(sharing[0].matrix, rounded, scheme))


def _error(matrix: Array, rounded: Rounded, scheme: Scheme) -> float:
    error, group = Error(), scheme.group or len(matrix)
    for start, scales in zip(range(0, len(matrix), group), rounded.scales):
        rows = slice(start, start + group)
        error.add(rounded.steps[rows] * scales, np.ascontiguousarray(matrix[rows], np.float32))
    return error.value


def pack_weights(graph: Graph, rounding: Rounding) -> Graph:
    packed, nodes, zero = {}, {node: node for node in graph.nodes}, np.zeros((), np.int8)
    for sharing, rounded in rounding.matrices:
        matrix = pack_matrix(rounded.steps, rounded.scales, zero, rounding.scheme.group, sharing[0].weights.name)
        for use in sharing:
            # A copy tells this use from one of the same weights that stays in float.
            packed[copy := replace(use.weights)] = matrix
            nodes[use.node] = replace(use.node, inputs=tuple(copy if x is use.weights else x for x in use.node.inputs))
    return use_packed(replace(graph, nodes=tuple(nodes.values())), lambda _, value, axis: packed.get(value))
