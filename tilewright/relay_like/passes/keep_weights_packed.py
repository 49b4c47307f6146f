"""Keeping quantised weights in integers where the activations are floats.

A matmul or a look-up that reads a constant `dequantize` takes the integers instead, and unpacks them as it goes.
Constant folding would store them as floats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.ops.packed_weights import FLOATS
from tilewright.relay_like.ops.quantized import BYTES
from tilewright.relay_like.packed_matrix import PackedMatrix, pack_matrix
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, rewrite

MIN_GROUP = 8  # With fewer elements to a scale, little would be saved.

# For a float matrix, and the axis of it that is K.
Packer: TypeAlias = Callable[[Rewriter, Value, int], PackedMatrix | None]


def keep_weights_packed(graph: Graph) -> Graph:
    """Results change by rounding only. It counts on `fold_quantization` to have folded the operands of `dequantize`."""
    if not any(node.op == "dequantize" for node in graph.nodes):
        return graph
    return use_packed(graph, partial(_dequantized, cache(_pack)))


def use_packed(graph: Graph, packer: Packer) -> Graph:
    """The graph with packed operators wherever `packer` has a matrix for a product's right operand or for a table."""

    def product(b: Rewriter, node: Node) -> Replacement:
        x, weights = node.inputs
        matrix = packer(b, weights, 0) if is_matrix(weights) else None
        return None if matrix is None else matrix.multiply(b, x)

    def look_up(b: Rewriter, node: Node) -> Replacement:
        table, indices = node.inputs
        axis, rank = node.attrs["axis"] % table.type.rank, indices.type.rank
        if not is_matrix(table) or (matrix := packer(b, table, 1 - axis)) is None:
            return None
        rows: Value = matrix.look_up(b, indices)
        rows = rows if table.dtype == rows.dtype else b.cast(rows, dtype=table.dtype)
        return b.transpose(rows, perm=(rank, *range(rank))) if axis else rows

    return _tie_tables(rewrite(graph, [(Pattern("matmul"), product), (Pattern("gather"), look_up)]))


def is_matrix(value: Value) -> bool:
    return value.type.rank == 2 and value.dtype in FLOATS and value.type.is_static and value.type.size != 0


def _tie_tables(graph: Graph) -> Graph:
    """A look-up in a table that a product holds too, as with tied embeddings, reads the product's constants."""
    products: defaultdict[Hashable, list[tuple[Value, ...]]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "packed_matmul":
            products[node.attrs["bits"], node.attrs["group"], len(node.inputs)].append(node.inputs[1:])

    def is_transpose(x: Value, y: Value) -> bool:
        return x.data is not None and y.data is not None and x.dtype == y.dtype and np.array_equal(x.data, y.data.T)

    def shared(node: Node) -> Node:
        if node.op == "packed_gather" and node.attrs["axis"] == 0:
            for operands in products[node.attrs["bits"], node.attrs["group"], len(node.inputs)]:
                if all(map(is_transpose, node.inputs[1:], operands)):
                    return replace(node, inputs=(node.inputs[0], *operands), attrs={**node.attrs, "axis": 1})
        return node

    return replace(graph, nodes=tuple(map(shared, graph.nodes)))


def _dequantized(pack: Callable[..., PackedMatrix | None], b: Rewriter, value: Value, axis: int) -> PackedMatrix | None:
    """Blocks are a third axis of the `dequantize`. A reshape merges it, and a slice drops what fills the last one."""
    for_one_cast = ["cast"]
    while node := b.producer(value, "transpose", *for_one_cast):
        if node.op == "cast":
            for_one_cast.clear()  # Only the dtype that the product works in may go without its rounding.
        elif node.attrs["perm"][0] % 2:
            axis = 1 - axis
        value = node.inputs[0]
    sizes = value.shape
    if (cut := b.producer(value, "slice")) and not any(cut.attrs["starts"]) and cut.attrs["steps"] in (None, (1, 1)):
        value = cut.inputs[0]
    merged = b.producer(value, "reshape")
    source = b.producer(merged.inputs[0] if merged else value, "dequantize")
    if source is None or any(x.data is None for x in source.inputs):
        return None
    steps = source.inputs[0]
    if steps.dtype not in BYTES or steps.shape != source.output.shape or sizes[1 - axis] != value.shape[1 - axis]:
        return None
    if merged and (steps.type.rank != 3 or steps.shape[0 if axis else 2] != sizes[1 - axis]):
        return None
    return pack(source, axis, sizes[axis])


def _pack(dequantize: Node, axis: int, depth: int) -> PackedMatrix | None:
    rank = dequantize.output.type.rank

    def by_group(x: Value) -> Array:
        """As [groups, elements of a group, N]."""
        array = np.asarray(x.data)
        array = array.reshape((1,) * (rank - array.ndim) + array.shape)
        array = np.moveaxis(array, 0, -1) if axis else array
        return array if rank == 3 else array[None]

    steps, scales, zeros = map(by_group, dequantize.inputs)
    groups, group, columns = steps.shape
    if scales.shape[1] != 1 or zeros.shape[1] != 1 or (groups > 1 and group < MIN_GROUP):
        return None
    used = slice(-(-depth // group))
    matrix = steps.reshape(groups * group, columns)[:depth]
    return pack_matrix(matrix, scales[used, 0], zeros[used, 0], group, dequantize.inputs[0].name)
