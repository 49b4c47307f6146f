"""Vectors that go through a function such as exp are computed side by side.

Each step of a polynomial waits for the one before, and a core looks only a few dozen instructions ahead. So
neighbouring stores become one statement of several values, whose instructions code generation writes in turns.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.targets.llvm_ir.arithmetic import IN_VECTORS
from tilewright.te import loops, nodes
from tilewright.te.loops import Block, For, Stmt, Store

TOGETHER = 4  # Vectors. More would leave no registers for their steps.


def is_long_chain(body: Block) -> bool:
    match body:
        case [Store(targets, values)] if not any(target.source in x.reads for target in targets for x in values):
            return any(isinstance(x, nodes.Call) and x.op in IN_VECTORS for x in nodes.walk(values))
    return False


def interleave(block: Block) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        if result and (both := _joined(result[-1], stmt)):
            result[-1] = both
        else:
            result += loops.map_blocks(stmt, interleave)
    return tuple(result)


def _joined(first: Stmt, second: Stmt) -> For | None:
    match first, second:
        case For(a, _, [Store() as x], "vectorized") as loop, For(b, _, [Store() as y], "vectorized") if a is b:
            both = (Store(x.targets + y.targets, x.values + y.values),)
            if len(x.values + y.values) <= TOGETHER and is_long_chain((x,)) and is_long_chain(both):
                return replace(loop, body=both)
    return None
