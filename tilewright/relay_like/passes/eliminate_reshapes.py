"""Reshape elimination. A reshape moves no elements, but it can stand between a product and its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.passes.rewrite import (
    ELEMENTWISE,
    Pattern,
    Replacement,
    Rewriter,
    Rule,
    rewrite,
    same_type,
    skip_inner,
)
from tilewright.relay_like.types import Dim
from tilewright.te.index import ONE, Index


def eliminate_reshapes(graph: Graph) -> Graph:
    """Merge reshapes, drop those that change nothing, and move them behind the epilogues of products."""
    rules: list[Rule] = [
        (Pattern("reshape", of="reshape"), skip_inner),
        (Pattern("reshape"), same_type),
        (ELEMENTWISE, _Epilogues().reshape_last),
    ]
    return rewrite(graph, rules)


class _Epilogues:
    """Follows the result of each `conv` and `matmul` through the elementwise nodes that could share its kernel."""

    def __init__(self) -> None:
        self._members: set[Value] = set()
        self._moved: set[Node] = set()

    def reshape_last(self, b: Rewriter, node: Node) -> Replacement:
        """`f(reshape(product), y)` is `reshape(f(product, y reshaped the other way))`."""
        whole = [x for x in node.inputs if x.shape == node.output.shape]
        if any(self._includes(b, x) for x in whole):
            self._members.add(node.output)
            return None
        for reshape in filter(None, (b.producer(x, "reshape") for x in whole)):
            [source] = reshape.inputs
            # A reshape with several readers moves past them one at a time, and then is not the source's only reader.
            if self._includes(b, source) and (reshape in self._moved or b.sole_producer(source, reshape)):
                shapes = [_shape_before(x.shape, node.output.shape, source.shape) for x in node.inputs]
                operands = [_reshaped(b, x, shape) for x, shape in zip(node.inputs, shapes) if shape is not None]
                if len(operands) == len(node.inputs):
                    self._moved.add(reshape)
                    return b.redo(reshape, b.redo(node, *operands))
        return None

    def _includes(self, b: Rewriter, value: Value) -> bool:
        products = "conv", "matmul", "packed_matmul", "integer_conv", "integer_matmul"
        return value in self._members or b.producer(value, *products) is not None


def _reshaped(b: Rewriter, x: Value, shape: tuple[Dim, ...]) -> Value:
    if x.data is not None:
        return b.adopt(x.data.reshape([size for size in shape if isinstance(size, int)]), x.name)
    return b.reshape(x, shape=shape)


def _shape_before(operand: Sequence[Dim], after: Sequence[Dim], before: Sequence[Dim]) -> tuple[Dim, ...] | None:
    """The shape in which `operand` broadcasts over `before` as it now does over `after`, if there is one.

    The operand varies along some runs of axes and is stretched along the others. Each place where one kind of run
    gives way to the other must lie between two axes of `before` as well.
    """
    if 0 in after:
        return None
    if tuple(operand) == tuple(after):
        return tuple(before)
    if all(size == 1 for size in operand):
        return ()
    changes: dict[Index, bool] = {}
    varies = False
    for place, size, own in zip(_places(after), after, [1] * (len(after) - len(operand)) + list(operand)):
        if size != 1 and varies != (own != 1):
            changes[place] = varies = not varies
    if not changes.keys() <= set(_places(before)):
        return None
    shape, varies = [], False
    for place, size in zip(_places(before), before):
        varies = changes.get(place, varies)
        shape.append(size if varies else 1)
    return tuple(shape)


def _places(shape: Sequence[Dim]) -> list[Index]:
    """For each axis the product of the sizes before it, which names the same place in any shape of these elements."""
    return list(accumulate(shape, Index.__mul__, initial=ONE))
