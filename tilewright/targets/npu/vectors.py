"""From a tile's expression to instructions of the vector unit. The values between them lie in the temporaries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.runtime.npu import isa
from tilewright.runtime.npu.isa import MAX_RANK, SCRATCHPAD, Operand, View
from tilewright.runtime.npu.operations import REDUCE_OPS
from tilewright.targets.npu.cursor import Cursor
from tilewright.targets.npu.selection import Pass, check_instruction, is_operand, select
from tilewright.targets.npu.tiles import Box, chunks, extents_of, fitted, volume_of
from tilewright.te import nodes
from tilewright.te.nodes import Call, Load, Node


@dataclass(frozen=True)
class Recipe:
    passes: Sequence[Pass]
    slots: Mapping[Node, int]  # Where each value between the passes is held.
    reduction: tuple[str, Node] | None  # The operation that ends it, and the term that this takes.


def recipe_for(target: Load, value: Node, reduces: bool) -> Recipe:
    reduction = _reduction(target, value) if reduces else None
    root = reduction[1] if reduction else value
    passes = [] if reduction and isinstance(root, Load) and is_operand(root) and root.free else select(root)
    slots: dict[Node, int] = {}
    for position, each in enumerate(passes if reduction else passes[:-1]):
        needed = {slots[x] for later in passes[position:] for x in later.operands if x in slots}
        slots[each.result] = next(n for n in range(len(passes)) if n not in needed)
    return Recipe(passes, slots, reduction)


def _reduction(target: Load, value: Node) -> tuple[str, Node]:
    match value:
        case Call("fma", (a, b, total)) if total is target:
            return "add", nodes.call("mul", a, b)
        case Call(op, (total, term)) if total is target and op in REDUCE_OPS and target.source not in term.reads:
            check_instruction(op, *[target.dtype] * 3)
            inner = term.children[0] if isinstance(term, Call) and term.op == "cast" else term
            widens = dtypes.is_integer(term.dtype) and dtypes.is_integer(inner.dtype)
            return op, inner if widens and dtypes.BITS[inner.dtype] < dtypes.BITS[term.dtype] else term
    raise ScheduleError(f"the vector unit reduces only by {', '.join(REDUCE_OPS)}")


def vector_instructions(cursor: Cursor, recipe: Recipe, target: Load, box: Box) -> Iterator[isa.Vector | isa.Reduce]:
    slots, temporaries = recipe.slots, cursor.memory.temporaries
    slot_bytes = len(temporaries) // (max(slots.values(), default=0) + 1) // 8 * 8
    most = slot_bytes // max(dtypes.itemsize(node.dtype) for node in slots) if slots else volume_of(box)
    if most < 1:
        raise ScheduleError("its expression needs more temporaries than the scratchpad keeps for them")
    for chunk in chunks(box, most):
        cursor.go_to(chunk)
        held: dict[Node, View] = {}
        for each in recipe.passes:
            if each.result in slots:
                # A value is held only along the axes that it varies with.
                extents = tuple(len(span) if var in each.result.free else 1 for var, span in chunk.items())
                to = _dense(each.result.dtype, temporaries.start + slots[each.result] * slot_bytes, extents)
            else:
                extents, to = extents_of(chunk), cursor.view(target, chunk)
            # A table's own node is the result of its look-up, and so is not held yet.
            yield from _pass(each.op, to, [held.get(x) or cursor.operand(x, chunk) for x in each.operands], extents)
            held[each.result] = to
        if recipe.reduction:
            op, term = recipe.reduction
            source = held.get(term) or cursor.operand(term, chunk)
            assert isinstance(source, View)
            for extents, (to, of) in fitted(extents_of(chunk), [cursor.view(target, chunk), source], MAX_RANK):
                yield isa.Reduce(op, to, of, extents)


def _pass(op: str, target: View, operands: Sequence[Operand], extents: Sequence[int]) -> Iterator[isa.Vector]:
    views = [target, *(each for each in operands if isinstance(each, View))]
    for shape, (to, *moved) in fitted(extents, views, MAX_RANK):
        yield isa.Vector(op, to, tuple([moved.pop(0) if isinstance(each, View) else each for each in operands]), shape)


def _dense(dtype: str, start: int, extents: Sequence[int]) -> View:
    size = dtypes.itemsize(dtype)
    strides = tuple(size * math.prod(extents[n + 1 :]) * (extent > 1) for n, extent in enumerate(extents))
    return View(SCRATCHPAD, dtype, start, strides)
