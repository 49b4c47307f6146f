"""Barriers: one goes wherever a thread may touch shared memory that another has touched since the last.

Every thread of a block must reach a barrier, so a statement that only some of them run is taken as a whole.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilewright.errors import ScheduleError
from tilewright.targets.cuda.launches import Grid, allocated
from tilewright.te import loops, nodes
from tilewright.te.loops import Allocate, Block, For, If, Native, Stmt, Store
from tilewright.te.nodes import Call, Storage

BARRIER = Native("barrier", "", ())


class Touched(NamedTuple):
    read: frozenset[Storage] = frozenset()
    written: frozenset[Storage] = frozenset()

    def __or__(self, other: Touched) -> Touched:
        return Touched(self.read | other.read, self.written | other.written)


def accesses(stmt: Stmt) -> Touched:
    """A store that updates an element in place does not count as reading it."""
    found = Touched()
    for each in loops.statements((stmt,)):
        targets = each.targets if isinstance(each, Store) else each.addresses[:1] if isinstance(each, Native) else ()
        read = [x.source for x in nodes.loads(loops.expressions(each)) if x not in targets]
        found |= Touched(frozenset(read), frozenset(target.source for target in targets))
    return found


def insert_barriers(grid: Grid) -> Grid:
    """The pipelined buffers have their barriers already, except between two runs of their loop."""
    return replace(grid, body=_Inserter(grid).block(grid.body, Touched())[0])


class _Inserter:
    def __init__(self, grid: Grid) -> None:
        self._threads, self._pipelined = grid.threads, grid.pipelined
        self._shared = frozenset(each for each in allocated(grid.body) if each.scope == "shared") - self._pipelined
        self._accesses = cache(accesses)

    def block(self, block: Block, pending: Touched) -> tuple[Block, Touched]:
        result: list[Stmt] = []
        for stmt in block:
            own = Touched(*(buffers & self._shared for buffers in self._accesses(stmt)))
            if _is_barrier(stmt):
                pending = Touched()
            elif not isinstance(stmt, Store | Native) and (own.read & own.written or _needs_all_threads(stmt)):
                stmt, pending = self._within(stmt, pending, result)
            else:
                if (own.read | own.written) & pending.written or own.written & pending.read:
                    result.append(BARRIER)
                    pending = Touched()
                pending |= own
            result.append(stmt)
        return tuple(result), pending

    def _within(self, stmt: Stmt, pending: Touched, before: list[Stmt]) -> tuple[Stmt, Touched]:
        if divergent := [node for node in loops.expressions(stmt) if node.free & self._threads or node.reads]:
            raise ScheduleError(
                f"threads must wait for each other where only some of them come, under `{divergent[0]}`.\n"
                "  Bind equally many threads in all stages of a block, or more in the outermost."
            )
        if isinstance(stmt, If):
            (then, first), (otherwise, second) = (self.block(side, pending) for side in loops.blocks(stmt))
            return replace(stmt, then=then, otherwise=otherwise), first | second
        assert isinstance(stmt, For | Allocate)
        own = self._pipelined.intersection(stmt.buffers) if isinstance(stmt, Allocate) else frozenset()
        if own & pending.read:
            before.append(BARRIER)
            pending = Touched()
        body, after = self.block(stmt.body, pending)
        while isinstance(stmt, For) and pending | after != pending:
            # An iteration also follows the one before it.
            pending |= after
            body, after = self.block(stmt.body, pending)
        return replace(stmt, body=body), after | Touched(own)


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Native) and stmt.function == BARRIER.function


def _needs_all_threads(stmt: Stmt) -> bool:
    """Whether it holds a barrier, or something that the lanes of a warp do together."""
    return any(
        _is_barrier(each)
        or (isinstance(each, Native) and each.function == "transpose_in_quad")
        or any(isinstance(node, Call) and node.op == "shuffle" for node in nodes.walk(loops.expressions(each)))
        for each in loops.statements((stmt,))
    )
