"""The losses whose decompositions leave out a check."""

from __future__ import annotations

from typing import Any

from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.formulas import log1p
from tilewright.frontends.recipes.stopping import require
from tilewright.relay_like import Value

LOWEST_LOGARITHM = -100.0


@converter(*aten("binary_cross_entropy"), in_float32=True)
def binary_cross_entropy(b: FoldingBuilder, x: Value, target: Value, weight: Value | None, reduction: int) -> Any:
    """`reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    for name, each in (("input", x), ("target", target)):
        inside = b.logical_and(b.less_equal(0.0, each), b.less_equal(each, 1.0))
        require(b, inside, f"all elements of the {name} must lie between 0 and 1")
    no, yes = (b.maximum(each, LOWEST_LOGARITHM) for each in (log1p(b, b.neg(x)), b.log(x)))
    loss = b.sub(b.mul(b.sub(target, 1.0), no), b.mul(target, yes))
    loss = loss if weight is None else b.mul(loss, b.convert(weight, loss.dtype))
    return b.call("reduce_mean" if reduction == 1 else "reduce_sum", loss) if reduction else loss
