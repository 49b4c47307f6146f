"""A layer norm between two reshapes that normalises groups of channels becomes a `group_norm`.

As it is imported, it reads a group as one long row, which is scattered in any layout but the row-major one.
"""

from __future__ import annotations

import math

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, is_all, rewrite


def regroup_norms(graph: Graph) -> Graph:
    return rewrite(graph, [(Pattern("reshape", of="layer_norm"), _regroup)])


def _regroup(b: Rewriter, reshape: Node, norm: Node) -> Replacement:
    (grouped, scale, bias), before = norm.inputs, b.producer(norm.inputs[0], "reshape")
    if before is None or not b.is_read_only_by(norm.output, [reshape]) or norm.output.dtype != "float32":
        return None
    [x], axis = before.inputs, norm.attrs["axis"] % grouped.type.rank
    if x.type != reshape.output.type or x.type.rank < 3 or axis != 2 or grouped.shape[0] != x.shape[0]:
        return None
    channels, groups = x.shape[1], grouped.shape[1]
    if not (
        isinstance(channels, int) and isinstance(groups, int) and 0 < groups <= channels and channels % groups == 0
    ):
        return None
    b.sources = norm.sources
    result = b.group_norm(x, groups=groups, epsilon=norm.attrs["epsilon"])
    for op, operand, idle in ("mul", scale, 1), ("add", bias, 0):
        if (vector := _by_channel(operand, grouped.type.rank, groups, channels)) is None:
            return None
        if not is_all(operand, idle):
            result = b.call(op, result, vector.reshape(-1, *[1] * (x.type.rank - 2)))
    return result


def _by_channel(operand: Value, rank: int, groups: int, channels: int) -> Array | None:
    """A constant that has one value for each group, or for each channel of each group."""
    if operand.data is None:
        return None
    batch, own, within, *rest = (1,) * (rank - operand.data.ndim) + operand.data.shape
    if batch > 1 or math.prod(rest) > 1 or within not in (1, channels // groups):
        return None
    return np.broadcast_to(operand.data.reshape(own, within), (groups, channels // groups))
