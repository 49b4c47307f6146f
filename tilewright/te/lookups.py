"""The indices that are checked as a kernel runs, and where they come from. Errors are worded from these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.index import Index, Opaque
from tilewright.te.nodes import Call, Const, Load, Node, Storage
from tilewright.te.recurrence import ScanOp
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, operations


@dataclass(frozen=True)
class Lookup:
    stage: str
    axis: int
    size: Index
    origins: tuple[Tensor, ...]  # The placeholders that the index is computed from.
    wraps: bool  # The size is added to a negative index before it is checked.


def find_lookups(outputs: Sequence[Tensor]) -> list[Lookup]:
    ops = operations(tensor.op for tensor in outputs)
    placeholders = [op.outputs[0] for op in ops if isinstance(op, PlaceholderOp)]
    contents: defaultdict[Storage, list[Node]] = defaultdict(list)
    written = [(op, storage, value) for op in ops for storage, value in _writes(op)]
    for _, storage, value in written:
        contents[storage].append(value)
    found = []
    for op in ops:
        for node in nodes.walk(_expressions(op)):
            for axis, index, size in nodes.checked_indices(node):
                read, limit = _sources(index, contents), size.as_index()
                origins = tuple(tensor for tensor in placeholders if tensor in read)
                found.append(Lookup(op.name, axis, limit, origins, _wraps(index, limit, contents)))
    return list(dict.fromkeys(found))


def _expressions(op: Operation) -> Sequence[Node]:
    if isinstance(op, ExternOp):
        return [node for stmt in loops.statements(op.body) for node in loops.expressions(stmt)]
    return op.body if isinstance(op, ComputeOp) else ()


def _writes(op: Operation) -> Iterator[tuple[Storage, Node]]:
    if isinstance(op, ComputeOp):
        yield from zip(op.outputs, op.body)
    if isinstance(op, ScanOp):
        yield from zip((*op.states, *op.outputs) * 2, (nodes.load(x, ()) for x in (*op.starts * 2, *op.updates * 2)))
    for stmt in loops.statements(op.body) if isinstance(op, ExternOp) else ():
        if isinstance(stmt, loops.Store):
            yield from zip((target.source for target in stmt.targets), stmt.values)


def _sources(index: Node, contents: Mapping[Storage, list[Node]]) -> set[Storage]:
    found: set[Storage] = set()
    pending = list(index.reads)
    while pending:
        if (storage := pending.pop()) not in found:
            found.add(storage)
            pending += [read for value in contents.get(storage, ()) for read in value.reads]
    return found


def _wraps(index: Node, size: Index, contents: Mapping[Storage, list[Node]]) -> bool:
    if not isinstance(atom := index.as_index().atom, Opaque):
        return False
    match contents.get(atom.value.source) if isinstance(atom.value, Load) else [atom.value]:
        case [Call("select", (Call("lt", (given, Const(0))), Call("add", (moved, shift)), kept))]:
            return given is moved is kept and shift.as_index() == size
    return False
