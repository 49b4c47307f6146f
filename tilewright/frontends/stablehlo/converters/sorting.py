"""Sorts, all of which are stable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.blocks import Body, Operation
from tilewright.frontends.stablehlo.converters.bits import in_total_order
from tilewright.frontends.stablehlo.regions import applied, check_scalar_regions, sort_keys
from tilewright.frontends.stablehlo.table import converter
from tilewright.relay_like import Value


def _check_comparator(operation: Operation) -> None:
    check_scalar_regions(operation)
    sort_keys(operation.regions[0])


@converter("sort", check=_check_comparator)
def sort(b: FoldingBuilder, *operands: Value, dimension: int = -1, bodies: Sequence[Body]) -> list[Value]:
    """One sort for each key, the least significant first."""
    [comparator], values = bodies, list(operands)
    for key in reversed(sort_keys(comparator.block)):
        [column] = applied(b, comparator.returning(key.name), [x for x in values for _ in range(2)])
        column = in_total_order(b, column) if key.total_order else column
        _, order = b.top_k(column, k=shape_of(column)[dimension], axis=dimension, largest=key.descending)
        values = [b.gather_elements(x, order, axis=dimension) for x in values]
    return values


@converter("chlo.top_k", "@mhlo.topk")
def top_k(b: FoldingBuilder, x: Value, *, k: int, largest: bool = True) -> Any:
    _, order = b.top_k(in_total_order(b, x), k=k, largest=largest)
    return b.gather_elements(x, order, axis=-1), b.convert(order, "int32")


converter("@stablehlo.dynamic_top_k")(lambda b, x, k: top_k(b, x, k=b.number(k, "k")))
