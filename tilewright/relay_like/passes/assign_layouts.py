"""Giving images the blocked layout that the target asks for, and carrying it from kernel to kernel.

Every kernel can read any layout and write any layout, so there are no conversion nodes: the first convolution
reads row-major and writes blocked, and the last reader of a blocked tensor writes row-major.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.patterns import Pattern, classify, expression, reduced_reads, slides
from tilewright.relay_like.types import Blocked, TensorType
from tilewright.te.tensor import ComputeOp, operations


def assign_layouts(graph: Graph, choose: Callable[[TensorType], Blocked | None]) -> Graph:
    """`choose` gives the layout for a batch of images of some type."""
    # The caller's arrays are row-major, and hand-written loops may count on that too.
    opaque = [node for node in graph.nodes if any(classify(inner) is Pattern.OPAQUE for inner, _ in _members(node))]
    fixed = {*graph.outputs, *(value for node in opaque for value in (*node.inputs, *node.outputs))}
    new: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(new.get(value, value) for value in node.inputs))
        result = node.outputs[0]
        if result not in fixed and result.type.rank >= 3 and result.type.size != 0 and _makes_images(node):
            new[result] = replace(result, type=replace(result.type, layout=choose(result.type)))
            node = replace(node, outputs=(new[result], *node.outputs[1:]))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _members(node: Node) -> Iterator[tuple[Node, set[Value]]]:
    """The plain nodes that `node` stands for, each with the values around it that are constant."""
    if node.body is None:
        yield node, {value for value in node.inputs if value.data is not None}
        return
    constants = {inner for inner, outer in zip(node.body.inputs, node.inputs) if outer.data is not None}
    for member in node.body.nodes:
        for inner, own in _members(member):
            yield inner, own | constants


def _makes_images(node: Node) -> bool:
    for member, constants in _members(node):
        if classify(member) is Pattern.CONTRACTION:
            return _convolves(member, constants)
    # Other kernels keep the layout that they are given, as long as the channels stay where they were.
    shape = node.outputs[0].shape
    images = [value.shape for value in node.inputs if value.type.layout and value.type.rank == len(shape)]
    return any(image[1] == shape[1] or image[2:] == shape[2:] for image in images)


def _convolves(node: Node, constants: set[Value]) -> bool:
    """Whether a window slides over the trailing dimensions, or weights mix dimension 1 alike for all of those."""
    inputs, [result] = expression(node)
    weights = {tensor for tensor, value in zip(inputs, node.inputs) if value in constants}
    for op in operations([result.op]):
        if isinstance(op, ComputeOp) and len(op.axis) >= 3:
            for read in reduced_reads(op):
                mixes = op.axis[1].var in read.free and all(axis.var not in read.free for axis in op.axis[2:])
                if any(slides(op, read)[2:]) or (mixes and read.source in weights):
                    return True
    return False
