"""How many operations a kernel that stays on the CPU takes.

They are counted on its expression and not on its schedule, so they do not depend on the machine that compiles it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.te import loops, nodes, tensor
from tilewright.te.builder import ExternOp
from tilewright.te.index import ONE, ZERO, Index, as_index, maximum, product, total
from tilewright.te.loops import For, Stmt, Store
from tilewright.te.nodes import Call, Node, Reduce
from tilewright.te.tensor import ComputeOp, Operation

_FREE = frozenset({"select", "require", "cast", "bitcast"})


def count_operations(task: Task) -> Index:
    """Arithmetic on integers and floats alike. A multiply-add is two, and an element that is only copied is one."""
    return total(map(_of_operation, tensor.operations(output.op for output in task.outputs)))


def _of_operation(op: Operation) -> Index:
    if isinstance(op, ExternOp):
        dims = [dim for x in (*op.inputs, *op.outputs) for dim in x.dims]
        return _of_block(op.body, max(dims, key=lambda dim: dim.typical, default=ONE))
    if not isinstance(op, ComputeOp):
        return ZERO
    each = as_index(_arithmetic(nodes.rewrite(op.body, _without_terms)))
    if reduction := op.reduction:
        terms = product(axis.extent for axis in op.reduce_axis)
        each += terms * (_arithmetic(reduction.sources) + _arithmetic(reduction.combiner.results))
    return product(axis.extent for axis in op.axis) * maximum(each, ONE)


def _without_terms(node: Node) -> Node:
    return node.combiner.left[node.position] if isinstance(node, Reduce) else node


def _arithmetic(roots: Iterable[Node]) -> int:
    """What reads no memory is addressing."""
    return sum(isinstance(node, Call) and node.op not in _FREE and bool(node.reads) for node in nodes.walk(roots))


def _of_block(block: Sequence[Stmt], longest: Index) -> Index:
    """A branch counts as its dearer side, and a loop whose length is data as the `longest` dimension in sight."""

    def trips(stop: Index) -> Index:
        if stop.terms and stop.free <= longest.free and not stop.opaque:
            return stop
        return longest if stop.opaque or stop.hi >= MAX_SIZE else as_index(int(stop.hi))

    def of(stmt: Stmt) -> Index:
        own = max(_arithmetic(loops.expressions(stmt)), isinstance(stmt, Store))
        inner = max((_of_block(each, longest) for each in loops.blocks(stmt)), key=lambda n: n.typical, default=ZERO)
        return inner * (trips(stmt.stop) if isinstance(stmt, For) else ONE) + int(own)

    return total(map(of, block))
