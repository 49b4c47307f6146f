"""Keeping images channels first between convolutions, whatever the layout that the module gives them.

Passes merge two transposes if only elementwise operators lie between them. So other operators that are common on
images work on their operand transposed back, and transpose their result.
"""

from __future__ import annotations

from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value
from tilewright.relay_like.passes.rewrite import is_elementwise

MAX_SEARCHED = 32

_MAKE_IMAGES = ("conv", "conv_transpose", "integer_conv", "max_pool", "sum_pool", "concat", "pad")


def channels_first(b: FoldingBuilder, x: Value) -> list[int]:
    """The order of axes in which a convolution or a pool made `x`, or else the order that they have."""
    found, rank = [x], x.type.rank
    for value in found:
        node = b.producers.get(value)
        if node and node.op == "transpose" and (maker := b.producers.get(node.inputs[0])) and maker.op in _MAKE_IMAGES:
            return [node.attrs["perm"].index(axis) for axis in range(rank)]
        if node and is_elementwise(node) and len(found) < MAX_SEARCHED:
            found += [each for each in node.inputs if each.shape == x.shape]
    return list(range(rank))
