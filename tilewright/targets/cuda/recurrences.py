"""Scans on the tensor cores: a step's loop is to hold nothing but the step, and its state is to be its accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.targets.cuda.barriers import accesses
from tilewright.targets.cuda.launches import allocated, tensor_core_sums
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, For, If, Stmt, Store
from tilewright.te.nodes import Call, Load, Node, Storage

# Totals would halve a warp's tile. Where TF32 or the result keeps 11 bits at most, so long a sum is exact enough.
ROUNDED_BLOCK_TERMS = 16384


def peel_first_steps(block: Block) -> Block:
    """The first step of a scan only sets its state, and needs none of what the others fetch."""

    def visit(stmt: Stmt) -> Block:
        match stmt:
            case For(var, stop, (Allocate(buffers, (*before, If(test, later, first))) as scope,), "serial", start):
                is_first = test is nodes.holds(as_index(var) - 1) and start == 0 and stop.lo > 0
                made = frozenset().union(*(accesses(each).written for each in before)) - set(allocated(tuple(before)))
                if is_first and made <= set(buffers) and all(accesses(x).read.isdisjoint(buffers) for x in first):
                    step = Var(var.name, (var.extent or stop) - 1)
                    rest = _at((replace(scope, body=(*before, *later)),), var, as_index(step) + 1)
                    return _at(first, var, ZERO) + (For(step, stop - 1, rest),)
        return loops.map_blocks(stmt, peel_first_steps)

    return loops.join(map(visit, block))


def _at(block: Block, var: Var, value: Index) -> Block:
    return loops.map_all_nodes(block, lambda roots: nodes.substitute(roots, {var: value}))


def accumulate_in_place(block: Block, private: frozenset[Storage], trips: float = 1) -> Block:
    """`sums = 0; sums += products; state = f(state) + sums` becomes `state = f(state); state += products`."""

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate) and (merged := _merged(stmt, private, trips)):
            return merged
        inner = trips * (stmt.var.hi + 1 if isinstance(stmt, For) else 1)
        return loops.map_blocks(stmt, lambda body: accumulate_in_place(body, private, inner))

    return loops.join(map(visit, block))


def _merged(scope: Allocate, private: frozenset[Storage], trips: float) -> Block:
    match scope.body:
        case (For(), For(kind="tensorized") as product, For(body=(For(body=(Store([state], [value]),)),)) as finish):
            pass
        case _:
            return ()
    match value:
        case Call("add", (rest, Load() as sums)) if (
            [sums.source] == list(scope.buffers) == tensor_core_sums((product,))
        ):
            pass
        case _:
            return ()
    steps = [x.var.hi + 1 for x in loops.statements((product,)) if isinstance(x, For) and x.var not in sums.free]
    fits = state.source in private and state.indices[-2:] == sums.indices and state.source.dims[-2:] == sums.source.dims
    if (
        not fits
        or sums.source in rest.reads
        or state.source in accesses(product).read
        or trips * steps[0] > ROUNDED_BLOCK_TERMS
    ):
        return ()

    def moved(roots: Sequence[Node]) -> list[Node]:
        return [
            rest if root is value else nodes.rewrite([root], lambda x: state if x is sums else x)[0] for root in roots
        ]

    return loops.map_all_nodes((finish, product), moved)
