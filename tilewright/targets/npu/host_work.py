"""How many operations a kernel that stays on the CPU takes.

They are counted on its expression and not on its schedule, so they do not depend on the machine that compiles it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.relay_like.planning.kernels import Task
from tilewright.te import loops, nodes, tensor
from tilewright.te.builder import ExternOp
from tilewright.te.loops import For, Stmt, Store
from tilewright.te.nodes import Call, Node, Reduce
from tilewright.te.tensor import ComputeOp, Operation

_FREE = frozenset({"select", "require", "cast", "bitcast"})


def count_operations(task: Task) -> int:
    """Arithmetic on integers and floats alike. A multiply-add is two, and an element that is only copied is one."""
    return sum(map(_of_operation, tensor.operations(output.op for output in task.outputs)))


def _of_operation(op: Operation) -> int:
    if isinstance(op, ExternOp):
        return _of_block(op.body, max((dim.typical for x in (*op.inputs, *op.outputs) for dim in x.dims), default=1))
    if not isinstance(op, ComputeOp):
        return 0
    each = _arithmetic(nodes.rewrite(op.body, _without_terms))
    if reduction := op.reduction:
        terms = math.prod(axis.extent.typical for axis in op.reduce_axis)
        each += terms * (_arithmetic(reduction.sources) + _arithmetic(reduction.combiner.results))
    return math.prod(axis.extent.typical for axis in op.axis) * max(each, 1)


def _without_terms(node: Node) -> Node:
    return node.combiner.left[node.position] if isinstance(node, Reduce) else node


def _arithmetic(roots: Iterable[Node]) -> int:
    """What reads no memory is addressing."""
    return sum(isinstance(node, Call) and node.op not in _FREE and bool(node.reads) for node in nodes.walk(roots))


def _of_block(block: Sequence[Stmt], longest: int) -> int:
    """A branch counts as its dearer side, and a loop whose length is data as the `longest` dimension in sight."""

    def of(stmt: Stmt) -> int:
        own = max(_arithmetic(loops.expressions(stmt)), isinstance(stmt, Store))
        times = 1 if not isinstance(stmt, For) else longest if stmt.stop.opaque else int(stmt.stop.hi)
        return own + times * max((_of_block(each, longest) for each in loops.blocks(stmt)), default=0)

    return sum(map(of, block))
