"""How an operator reads its inputs, which decides what it can fuse with. It is read off the tensor expression."""

from __future__ import annotations

from enum import Enum, auto

from tilewright.dtypes import HALVES
from tilewright.relay_like.graph import FUSED, Node, Value
from tilewright.relay_like.registry import Trait, find_operator, has_trait
from tilewright.te import nodes
from tilewright.te.index import as_index
from tilewright.te.nodes import Load, Storage
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations


class Pattern(Enum):
    VIEW = auto()  # Moves elements and computes nothing: reshape, transpose, slice.
    ELEMENTWISE = auto()  # Reads each input at its own position, with broadcasting.
    INJECTIVE = auto()  # Any other operator without a reduction: pad, concat, gather.
    REDUCTION = auto()  # Reduces, but uses each element once: sum, softmax, the norms.
    CONTRACTION = auto()  # Reduces, and uses each element many times: matmul, convolution, pooling.
    OPAQUE = auto()  # Has hand-written loops or several results, is fused already, or is control.


def is_literal(node: Node, value: Value) -> bool:
    """Whether an operand is written into the kernel's code, as single numbers are.

    Scales and zero points are not. Layers that differ only in those then share one kernel, and its tuning.
    """
    if value.data is None or value.data.size != 1 or node.op == FUSED:
        return False
    return not has_trait(node, Trait.QUANTIZED)


def widens_halves(node: Node) -> bool:
    return node.op == "cast" and node.inputs[0].dtype in HALVES and node.output.dtype == "float32"


def expression(node: Node) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Placeholders for the node's inputs, and its results in terms of them."""
    return find_operator(node.op).sample([value.type for value in node.inputs], node.attrs)


def classify(node: Node) -> Pattern:
    if node.op == FUSED or node.is_control or len(node.outputs) > 1:
        return Pattern.OPAQUE
    ops = [op for op in operations([expression(node)[1][0].op]) if not isinstance(op, PlaceholderOp)]
    stages = [op for op in ops if isinstance(op, ComputeOp)]
    if len(stages) < len(ops):
        return Pattern.OPAQUE
    if any(op.reduction for op in stages):
        return Pattern.CONTRACTION if any(map(reuses_elements, stages)) else Pattern.REDUCTION
    if all(isinstance(op.body[0], Load) and not op.body[0].children for op in stages):
        return Pattern.VIEW
    return Pattern.ELEMENTWISE if all(_is_aligned(op, r) for op in stages for r in op.reads) else Pattern.INJECTIVE


def reduced_reads(op: ComputeOp) -> list[Load]:
    """The reads that move as the reduction advances."""
    if op.reduction is None:
        return []
    return [read for read in nodes.loads(op.reduction.sources) if not read.free.isdisjoint(op.reduction.axes)]


def slides(op: ComputeOp, read: Load) -> list[bool]:
    """For each dimension of `read`, whether a window slides along it: its index mixes both kinds of axis."""
    spatial, reducing = {axis.var for axis in op.axis}, {axis.var for axis in op.reduce_axis}
    return [bool(index.free & spatial and index.free & reducing) for index in read.indices]


def reuses_elements(op: ComputeOp) -> bool:
    spatial = {axis.var for axis in op.axis if axis.extent != 1}
    return any(not read.free >= spatial or any(slides(op, read)) for read in reduced_reads(op))


def convolves(node: Node) -> bool:
    """Whether a window slides over the trailing dimensions, or weights mix dimension 1 alike for all of those."""
    inputs, [result] = expression(node)
    weights = {tensor for tensor, x in zip(inputs, node.inputs) if x.data is not None}
    for op in operations([result.op]):
        if op.inputs and weights.issuperset(op.inputs):
            weights.update(op.outputs)
        if isinstance(op, ComputeOp) and len(op.axis) >= 3:
            for read in reduced_reads(op):
                mixes = op.axis[1].var in read.free and all(axis.var not in read.free for axis in op.axis[2:])
                if any(slides(op, read)[2:]) or (mixes and read.source in weights):
                    return True
    return False


def is_channelwise(node: Node) -> bool:
    """Whether each channel of the result comes from a window on that channel alone, as in pooling."""
    op = expression(node)[1][0].op
    if not isinstance(op, ComputeOp) or len(op.axis) < 3:
        return False
    windows = [read for read in reduced_reads(op) if any(slides(op, read))]
    return bool(windows) and all(read.indices[1:2] == (as_index(op.axis[1].var),) for read in windows)


def is_transcendental(node: Node) -> bool:
    """Whether each element takes a long chain of arithmetic."""
    stages = [op for op in operations([expression(node)[1][0].op]) if isinstance(op, ComputeOp)]
    calls = [x for op in stages for x in nodes.walk(op.body) if isinstance(x, nodes.Call)]
    return any(call.op in ("exp", "log", "tanh", "erf", "pow", "sin", "cos") for call in calls)


def keeps_rows_whole(node: Node) -> bool:
    """Whether a view has each element once, and only reorders, splits or merges axes, but splits or moves no row."""
    op = expression(node)[1][0].op
    if not isinstance(op, ComputeOp) or not op.axis or len(op.reads) != 1 or not (read := op.reads[0]).indices:
        return False
    if node.output.type.size == 0:
        return False
    mixed = any(len(atom.free) > 1 for index in read.indices for atom in index.atoms())
    whole = read.indices[-1] == as_index(op.axis[-1].var) % read.source.dims[-1]
    return whole and not mixed and node.inputs[0].type.size == node.output.type.size


def advancing(node: Node, dimension: int) -> dict[Value, int]:
    """For each input, the dimension that advances as this one of the node's result does, if there is one."""
    if node.body is not None:
        found = {node.body.outputs[0]: dimension}
        for member in reversed(node.body.nodes):
            found = (advancing(member, found[member.output]) if member.output in found else {}) | found
        return {outer: found[inner] for inner, outer in zip(node.body.inputs, node.inputs) if inner in found}
    inputs, [result] = expression(node)
    dims: dict[Storage, int] = {result: dimension}
    for op in reversed(operations([result.op])):
        if isinstance(op, ComputeOp) and 0 <= dims.get(op.outputs[0], -1) < len(op.axis):
            var = op.axis[dims[op.outputs[0]]].var
            moving = [
                (read.source, n) for read in op.reads for n, index in enumerate(read.indices) if var in index.free
            ]
            dims = dict(moving) | dims
    return {value: dims[tensor] for tensor, value in zip(inputs, node.inputs) if tensor in dims}


def _is_aligned(op: ComputeOp, read: Load) -> bool:
    """Whether `read` takes some of the stage's axes as they are, in their order."""
    axes = iter([as_index(axis.var) for axis in op.axis])
    return all(index in axes for index, dim in zip(read.indices, read.source.dims) if dim != 1)
