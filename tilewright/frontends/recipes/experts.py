"""Products in which each row has its own choice of weights, as in a mixture of experts."""

from __future__ import annotations

from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.relay_like import Value


def groups_of(b: FoldingBuilder, count: int, ends: Value) -> Any:
    """For each of `count` positions, the number of the run that it lies in, or -1 if it lies behind the last."""
    is_past = b.less_equal(b.convert(ends, "int64"), b.positions(count, trailing_axes=1))
    passed = b.reduce_sum(b.convert(is_past, "int64"), axes=(1,))
    return b.where(b.less(passed, b.constant(shape_of(ends)[0], "int64")), passed, -1)


def grouped_product(b: FoldingBuilder, x: Value, weights: Value, ends: Value) -> Any:
    """The rows from `ends[g - 1]` up to `ends[g]` times `weights[g]`. Any further rows give zeros."""
    return b.picked_matmul(x, weights, groups_of(b, shape_of(x)[0], ends))
