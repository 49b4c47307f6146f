"""Storing once a table of embeddings that is also the weights of a product, as language models tie them.

A product wants its weights in panels, and a look-up can read any order. So the table is stored in panels, and both read
it through views.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.builder import GraphBuilder
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.passes.rewrite import is_plain

MIN_BYTES = 1 << 16


def share_tables(graph: Graph, width: int) -> Graph:
    """`width` is the target's, in columns of a panel, or 0 if it has no such form."""
    plain = [node for node in graph.nodes if width and is_plain(node)]
    weights = [node.inputs[1] for node in plain if node.op in ("matmul", "packed_matmul")]
    tables = [node.inputs[0] for node in plain if node.op == "gather" and node.attrs["axis"] == 0]
    b, views = GraphBuilder(), {}
    for matrix in dict.fromkeys(weights):
        if (data := matrix.data) is None or data.ndim != 2 or data.nbytes < MIN_BYTES or data.shape[1] < width:
            continue
        tied = [x for x in dict.fromkeys(tables) if x.data is not None and _same_bits(x.data, data.T)]
        if tied or any(user.op == "packed_gather" for user in graph.users[matrix]):
            depth, columns = data.shape
            panels = b.transpose(b.constant(_in_panels(data, width), name=matrix.name), perm=(1, 0, 2))
            padded = b.reshape(panels, shape=(depth, -(-columns // width) * width))
            views[matrix] = b.slice(padded, starts=(0, 0), sizes=data.shape)
            views |= {table: b.transpose(views[matrix], perm=(1, 0)) for table in tied}
    nodes = (node.substitute(views) if is_plain(node) else node for node in graph.nodes)
    return eliminate_dead_code(replace(graph, nodes=(*b.nodes, *nodes))) if views else graph


def _same_bits(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and all(np.array_equal(first[rows].view(bits), second[rows].view(bits)) for rows in (0, slice(None)))


def _in_panels(matrix: Array, width: int) -> Array:
    depth, columns = matrix.shape
    panels = np.zeros((-(-columns // width), depth, width), matrix.dtype)
    whole = columns // width
    panels[:whole] = matrix[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2)
    panels[whole:, :, : columns % width] = matrix[:, whole * width :]
    panels.flags.writeable = False
    return panels
