"""Operators that make tensors out of sizes, which may be symbolic. They have no inputs."""

from __future__ import annotations

from typing import Any

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import to_tuple
from tilewright.relay_like.ops.stages import stage
from tilewright.relay_like.registry import operator
from tilewright.te.expr import Size, to_index, to_node, to_size


@operator
def arange(*, count: Size) -> te.Tensor:
    """0, 1, ..., `count - 1`, as int64."""
    return stage("arange", [to_size(count, "count")], lambda i: i)


@operator
def sizes(*, values: tuple[Size, ...]) -> te.Tensor:
    """The numbers themselves, as a vector of int64."""
    numbers = [te.Expr(to_node(to_index(value, "a value"))) for value in to_tuple("values", values)]
    if not numbers:
        raise ModelError("there are no values")

    def element(at: te.Expr) -> Any:
        found = numbers[-1]
        for position, number in enumerate(numbers[:-1]):
            found = te.select(at == position, number, found)
        return found

    return stage("sizes", [len(numbers)], element)
