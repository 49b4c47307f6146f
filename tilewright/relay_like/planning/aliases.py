"""Saving copies: a value that is a run of another's bytes is given its place inside that other.

So the operands of a concatenation are written where they belong, and a view that moves nothing needs no kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.types import TensorType

# For each value that has no memory of its own: the value that holds it, and its offset there in bytes.
Places: TypeAlias = dict[Value, tuple[Value, int]]


def stacks(node: Node, result: TensorType) -> bool:
    """Whether `node` is a concatenation whose operands follow each other in memory, given the result's layout."""
    if node.op != "concat" or not result.is_static:
        return False
    axis, layout = node.attrs["axis"] % result.rank, result.layout
    whole_blocks = layout is None or all(x.shape[layout.axis] % layout.size == 0 for x in node.inputs)
    return whole_blocks and all(size == 1 for size in result.physical_shape[:axis])


def find_places(
    graph: Graph, shift: Callable[[Node], int | None], alignment: int = 1, pinned: Collection[Value] = ()
) -> tuple[Sequence[Node], Places]:
    """The nodes that still need a kernel, and the places that spare the others.

    `shift` gives the offset of the run of bytes that a node copies from its one input, if that is all it does.
    Values that are `pinned` keep memory of their own.
    """
    places: Places = {}
    outputs, kept = {*graph.outputs, *pinned}, []

    def is_movable(value: Value) -> bool:
        return value in graph.producers and value not in outputs and value not in places

    # Going backwards, a value is placed in a later one before it could be placed in an earlier, so no cycle can form.
    for node in reversed(graph.nodes):
        if node.is_control:
            kept.append(node)
            continue
        result = node.outputs[0]
        if stacks(node, result.type) and all(x.type.nbytes % alignment == 0 for x in node.inputs[:-1]):
            parts = [x for x in node.inputs if x.type.size != 0]
            movable = {x for x in parts if is_movable(x) and x.type.layout == result.type.layout}
            # Each of the others needs a kernel to copy it, where one would have done for all.
            if movable and len(parts) <= 2 * len(movable):
                offset = 0
                for part in parts:
                    if part not in movable or part in places:
                        copy = Value(part.name, replace(part.type, layout=result.type.layout))
                        kept.append(Node("reshape", (part,), {"shape": part.shape}, (copy,), node.sources))
                        part = copy
                    places[part], offset = (result, offset), offset + part.type.nbytes
                continue
        elif len(node.inputs) == 1 and node.inputs[0].data is None and (start := shift(node)) is not None:
            [source] = node.inputs
            if is_movable(result) and start % alignment == 0:
                places[result] = source, start
                continue
            if is_movable(source) and source.type.room == result.type.room:
                places[source] = result, 0
                continue
        kept.append(node)
    return kept[::-1], places
