"""Bringing a kernel's tensor expressions into the form that schedule rules expect.

Stages that cost nothing to repeat, or that would not be repeated, are inlined; a reduction becomes part of the
stage that finishes it; and tensors take their physical shapes. Kernels that compute the same thing by different
routes mostly end up equal, and share their tuning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.expr import Axis
from tilewright.te.index import Index, Var, as_index, product
from tilewright.te.nodes import Call, Load, Node, Reduce, Storage
from tilewright.te.recurrence import ScanOp, StateOp
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, operations

MAX_INLINED_DEPTH = 200


class Layout(Protocol):
    def physical_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]: ...

    def physical_index(self, index: Sequence[Any]) -> tuple[Any, ...]: ...

    def logical_index(self, index: Sequence[Any]) -> tuple[Any, ...]: ...


def normalize(
    outputs: Sequence[Tensor], layout_of: Callable[[Tensor], Layout | None] = lambda _: None
) -> dict[Tensor, Tensor]:
    """The new tensor for each one that is still stored, placeholders and `outputs` among them.

    An operation with several results, and whatever a te.extern or a te.scan touches, must have no layout.
    """
    ops = operations(tensor.op for tensor in outputs)
    stored = {tensor.op for tensor in outputs}
    stored |= {tensor.op for op in ops if isinstance(op, ExternOp | ScanOp) for tensor in op.inputs}
    # A reduction's epilogue belongs to it, and must not leave it for the stage that reads the result.
    reducing: set[Operation] = set()
    for op in ops:
        if isinstance(op, ComputeOp):
            size = product(op.outputs[0].dims)
            if op.reduction is not None or any(t.op in reducing and product(t.dims) == size for t in op.inputs):
                reducing.add(op)
    # Before a scan a reduction runs for all steps at once, which is far faster than a step at a time.
    for cell in (op.cell for op in ops if isinstance(op, ScanOp)):
        stored |= {x.op for tensor in cell for x in tensor.op.inputs if x.op in reducing and x not in cell}
    # Readers come first, so that each stage is judged by how the stages that remain would read it.
    kept: dict[Operation, ComputeOp] = {}
    for op in reversed(ops):
        if isinstance(op, ComputeOp):
            uses = [(old, read) for old, new in kept.items() for read in new.reads if read.source in op.outputs]
            if op in stored or not _should_inline(op, op in reducing, [(kept[old], read) for old, read in uses]):
                kept[op] = op
                continue
            for old in dict.fromkeys(old for old, _ in uses):
                kept[old] = kept[old].with_body(_inline(op, kept[old].body))
    return _rebuild([kept.get(op, op) for op in ops if op in kept or not isinstance(op, ComputeOp)], layout_of)


def _inline(op: ComputeOp, body: Sequence[Node]) -> list[Node]:
    def expand(node: Node) -> Node:
        if isinstance(node, Load) and isinstance(node.source, Tensor) and node.source in op.outputs:
            return op.at(node.indices, node.source.position)
        return node

    return nodes.rewrite(body, expand)


def _should_inline(op: ComputeOp, reduces: bool, uses: Sequence[tuple[ComputeOp, Load]]) -> bool:
    if not uses:
        return True
    if max(node.depth for node in op.body) + max(n.depth for user, _ in uses for n in user.body) > MAX_INLINED_DEPTH:
        return False
    if all(_is_free(node) for node in op.body):
        return True
    if _is_parameter(op):
        return False
    if len({(id(user), read.indices) for user, read in uses}) > 1:
        return False
    user, read = uses[0]
    spatial = [axis.var for axis in user.axis if axis.extent != 1]
    if reduces:
        # It would run for every element of its reader, so that must ask for each of its elements just once.
        same_size = product(op.outputs[0].dims) == product(user.outputs[0].dims)
        plain = nodes.in_bounds(read) is nodes.TRUE and not read.children
        return user.reduction is None and same_size and plain and read.free >= set(spatial)
    reducing = _reduction_variables(user, read)
    slides = any(index.free & set(spatial) and index.free & set(reducing) for index in read.indices)
    return read.free >= {*spatial, *reducing} and not slides


def _is_parameter(op: Operation) -> bool:
    """Whether it is worked out from constants that are as large, and so is best stored at compile time."""
    if not isinstance(op, ComputeOp):
        return isinstance(op, PlaceholderOp) and op.constant
    return any(t.dims == op.outputs[0].dims for t in op.inputs) and all(_is_parameter(t.op) for t in op.inputs)


def _is_free(node: Node) -> bool:
    """Whether computing `node` costs no more than loading it would."""
    if isinstance(node, Call) and node.op == "cast":
        dtype, [node] = node.dtype, node.args
        source = getattr(getattr(node, "source", None), "op", None)
        if isinstance(source, PlaceholderOp) and source.constant and node.dtype == "float64" != dtype:
            return False  # Narrowed at compile time, it lets vectors have twice the lanes.
    return not node.children and not isinstance(node, Reduce)


def _reduction_variables(user: ComputeOp, read: Load) -> list[Var]:
    if user.reduction is None or read not in nodes.loads(user.reduction.sources):
        return []
    return [var for var in user.reduction.axes if var.extent != 1]


def _rebuild(ops: Sequence[Operation], layout_of: Callable[[Tensor], Layout | None]) -> dict[Tensor, Tensor]:
    renewed: dict[Storage, tuple[Tensor, Layout | None]] = {}

    def redirect(node: Node) -> Node:
        if not (isinstance(node, Load) and node.source in renewed):
            return node
        tensor, layout = renewed[node.source]
        return nodes.load(tensor, layout.physical_index(node.indices) if layout else node.indices)

    for op in ops:
        first = op.outputs[0]
        layout = layout_of(first)
        dims = [as_index(dim) for dim in layout.physical_shape(first.dims)] if layout else list(first.dims)
        new: Operation
        if isinstance(op, ComputeOp):
            names = [axis.name for axis in op.axis] + ["block"]
            axes = [Axis(name, dim) for name, dim in zip(names, dims)]
            at: Sequence[Index] = [as_index(axis.var) for axis in axes]
            values = dict(zip([axis.var for axis in op.axis], layout.logical_index(at) if layout else at))
            new = ComputeOp(op.name, axes, nodes.rewrite(nodes.substitute(op.body, values), redirect))
        elif isinstance(op, ExternOp):
            new = ExternOp(op.name, [renewed[t][0] for t in op.inputs], [(t.dims, t.dtype) for t in op.outputs])
        elif isinstance(op, ScanOp):
            new = ScanOp(op.name, [renewed[tensor][0] for tensor in op.inputs])
        elif isinstance(op, StateOp):
            new = StateOp(op.name, dims, first.dtype)
        else:
            assert isinstance(op, PlaceholderOp)
            new = PlaceholderOp(op.name, dims, first.dtype, op.constant)
        renewed |= {old: (tensor, layout) for old, tensor in zip(op.outputs, new.outputs)}
        if isinstance(op, ExternOp) and isinstance(new, ExternOp):
            new.body = loops.map_all_nodes(op.body, lambda roots: nodes.rewrite(roots, redirect))
    return {old: tensor for old, (tensor, _) in renewed.items() if isinstance(old, Tensor)}
