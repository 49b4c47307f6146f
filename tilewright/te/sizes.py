"""Symbolic integers: finding their values from actual shapes, and putting values in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.expr import Axis, Unbounded, to_size
from tilewright.te.index import ON_INTEGERS, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, Stmt
from tilewright.te.nodes import Load, Node, Reduce, Storage
from tilewright.te.recurrence import ScanOp, StateOp
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, operations


def evaluate_size(size: Index, values: Mapping[Any, int]) -> int:
    return int(size.evaluate(values.__getitem__, ON_INTEGERS))


def solve_sizes(equations: Sequence[tuple[Index, Index]]) -> dict[Var, Index]:
    """Values for the symbols, from each `size == actual` that is linear in the one symbol that it adds.

    The other equations may or may not hold for them.
    """
    values: dict[Var, Index] = {}
    while True:
        known = len(values)
        for size, actual in equations:
            if len(unknown := size.free - values.keys()) == 1:
                [symbol] = unknown
                if (stride := size.stride(symbol)) is not None and stride.value:
                    scaled = actual - (size - stride * symbol).substitute(values)
                    values[symbol] = (scaled if stride.const > 0 else -scaled) // abs(stride.const)
        if len(values) == known:
            return values


def size_symbols(tensors: Sequence[Tensor]) -> set[Var]:
    """Every symbol in the tensors and in what they are computed from."""
    parts: list[Index | Node] = []
    for op in operations(tensor.op for tensor in tensors):
        parts += [dim for tensor in op.outputs for dim in tensor.dims]
        if isinstance(op, ComputeOp):
            parts += [*op.body, *(axis.extent for axis in op.reduce_axis)]
        elif isinstance(op, ExternOp):
            for stmt in loops.statements(op.body):
                parts += loops.expressions(stmt)
                parts += [buffer.size for buffer in stmt.buffers] if isinstance(stmt, Allocate) else []
    return {var for part in parts for var in part.free if var.is_size and not isinstance(var, Unbounded)}


def with_sizes(tensors: Sequence[Tensor], sizes: Mapping[Var, int | Index]) -> list[Tensor]:
    """The same tensors, built anew with numbers or other sizes in place of their symbolic integers."""
    values = {symbol: as_index(size) for symbol, size in sizes.items()}
    memory: dict[Storage, Storage] = {}

    def fixed(dims: Sequence[Index], owner: str) -> list[Index]:
        return [to_size(dim.substitute(values), owner) for dim in dims]

    def renew(axis: Axis) -> Axis:
        new = Axis(axis.name, *fixed([axis.extent], axis.name), is_reduction=axis.is_reduction)
        values[axis.var] = as_index(new.var)
        return new

    def convert(roots: Sequence[Node], reducing: Sequence[Axis] = ()) -> list[Node]:
        def redirect(node: Node) -> Node:
            if isinstance(node, Reduce):
                return nodes.reduction(node.combiner, node.sources, [axis.var for axis in reducing], node.position)
            return nodes.load(memory[node.source], node.indices) if isinstance(node, Load) else node

        return nodes.rewrite(nodes.substitute(roots, values), redirect)

    def convert_block(block: Block) -> Block:
        return loops.join(loops.map_blocks(loops.map_nodes(declare(stmt), convert), convert_block) for stmt in block)

    def declare(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.var.extent is not None:
            extent = stmt.var.extent.substitute(values)
            var = Var(stmt.var.name, extent if extent.hi > 0 else 0)
            values[stmt.var] = as_index(var)
            return replace(stmt, var=var)
        if isinstance(stmt, Allocate):
            buffers = tuple(Buffer(b.name, b.dtype, fixed(b.dims, b.name), b.scope) for b in stmt.buffers)
            memory.update(zip(stmt.buffers, buffers))
            return replace(stmt, buffers=buffers)
        return stmt

    renewed: dict[Tensor, Tensor] = {}
    for op in operations(tensor.op for tensor in tensors):
        types = [(fixed(tensor.dims, tensor.name), tensor.dtype) for tensor in op.outputs]
        new: Operation
        if isinstance(op, ComputeOp):
            axes, reducing = list(map(renew, op.axis)), list(map(renew, op.reduce_axis))
            new = ComputeOp(op.name, axes, convert(op.body, reducing))
        elif isinstance(op, ExternOp):
            new = ExternOp(op.name, [renewed[tensor] for tensor in op.inputs], types)
        elif isinstance(op, ScanOp):
            new = ScanOp(op.name, [renewed[tensor] for tensor in op.inputs])
        elif isinstance(op, StateOp):
            new = StateOp(op.name, *types[0])
        else:
            new = PlaceholderOp(op.name, *types[0], isinstance(op, PlaceholderOp) and op.constant)
        renewed |= zip(op.outputs, new.outputs)
        memory.update(zip(op.outputs, new.outputs))
        if isinstance(op, ExternOp) and isinstance(new, ExternOp):
            new.body = convert_block(op.body)
    return [renewed[tensor] for tensor in tensors]
