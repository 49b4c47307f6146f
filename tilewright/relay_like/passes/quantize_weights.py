"""Weight-only quantisation: rounding a graph's float matrices to 8 or 4 bits. It needs no sample inputs."""

from __future__ import annotations

import numpy as np

from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.packed_matrix import PackedMatrix, pack_matrix
from tilewright.relay_like.passes.fold_constants import fold_constants
from tilewright.relay_like.passes.keep_weights_packed import is_matrix, use_packed
from tilewright.relay_like.weight_rounding import check_kind, round_matrices


def quantize_weights(graph: Graph, kind: str) -> Graph:
    """The constant right operands of matmuls, and large tables, as "int8", "int4", or with groups as in "int4:64"."""
    scheme = check_kind(kind)
    graph = fold_constants(graph, keep="dequantize")  # Weights come out from behind transposes and casts.
    products, tables = {}, {}
    for node in graph.nodes:
        if node.op == "matmul" and (x := node.inputs[1]).data is not None and is_matrix(x):
            products[x, 0] = x.data
        elif node.op == "gather" and (x := node.inputs[0]).data is not None and is_matrix(x):
            along = 1 - node.attrs["axis"] % 2
            tables[x, along] = x.data.T if along else x.data
    packed: dict[tuple[Value, int], PackedMatrix] = {}
    for uses, rounded in round_matrices(products, tables, scheme):
        matrix = pack_matrix(rounded.steps, rounded.scales, np.zeros((), np.int8), scheme.group, uses[0][0].name)
        packed |= dict.fromkeys(uses, matrix)
    return use_packed(graph, lambda _, value, axis: packed.get((value, axis)))
