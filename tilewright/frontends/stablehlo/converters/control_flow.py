"""Calls, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.stablehlo.blocks import Body
from tilewright.frontends.stablehlo.operands import Operand, compact, number_in, whole
from tilewright.frontends.stablehlo.regions import spelled
from tilewright.frontends.stablehlo.table import converter
from tilewright.relay_like import Value

MAX_SELECTED_OPERATIONS = 200  # Of all branches together.

# A branch that is not taken must not run these: they are costly, may not end, or hold only if it is taken.
_ONLY_IF_TAKEN = ("while", "dot", "convolution", "dynamic_conv", "sort", "chlo.top_k", "@", "real_dynamic_slice")


@converter("case")
def case(b: FoldingBuilder, index: Value, *, bodies: Sequence[Body]) -> Any:
    """An index that is out of range means the last branch. Cheap branches all run, so that they fuse with the rest."""
    last = len(bodies) - 1
    index = b.where(b.less(index, 0), last, b.minimum(index, last))
    if b.is_constant(index) or not _are_cheap(bodies):
        return _switch(b, b.count(index, last, "the branch"), bodies)
    results = [whole(b, x) for x in bodies[last].run(b, ())]
    for number, body in enumerate(bodies[:last]):
        results = [b.where(b.equal(index, number), whole(b, x), other) for x, other in zip(body.run(b, ()), results)]
    return results


def _switch(b: FoldingBuilder, index: int, bodies: Sequence[Body]) -> Any:
    if not (half := len(bodies) // 2):
        return [whole(b, x) for x in bodies[0].run(b, ())]
    low, high = partial(_switch, b, index, bodies[:half]), partial(_switch, b, index - half, bodies[half:])
    return branch(b, index < half, low, high)


def _are_cheap(branches: Sequence[Body]) -> bool:
    blocks = [each.block for each in branches]
    return (
        sum(block.size for block in blocks) <= MAX_SELECTED_OPERATIONS
        and not any(kind.startswith(_ONLY_IF_TAKEN) for block in blocks for kind in block.converters)
        and not any(block.has_dynamic_shapes for block in blocks)
    )


@converter("while", lazy=True)
def while_(b: FoldingBuilder, *operands: Operand, bodies: Sequence[Body]) -> list[Operand]:
    """What the body returns unchanged is not carried, so that weights stay constants."""
    test, body = bodies
    changing = [n for n, (old, new) in enumerate(zip(body.block.arguments, body.block.results)) if old != new]
    count = _count(b, test, body, operands, changing)

    def step(number: Value, carried: Sequence[Any]) -> Iteration:
        current = dict(zip(changing, carried))
        results = body.run(b, [current.get(n, x) for n, x in enumerate(operands)])
        condition = None if count else whole(b, test.run(b, results)[0])
        return Iteration([whole(b, results[n]) for n in changing], condition=condition)

    going = None if count else whole(b, test.run(b, operands)[0])
    loop = Loop(step, count, going, [whole(b, operands[n]) for n in changing])
    final = dict(zip(changing, repeat(b, loop)))
    return [_stacked(b, final[n]) if n in final else x for n, x in enumerate(operands)]


def _count(b: FoldingBuilder, test: Body, body: Body, operands: Sequence[Operand], changing: Sequence[int]) -> Any:
    """The number of iterations of `while i < limit: i += 1`, which is how JAX writes a scan. None for other loops."""

    def invariant(region: Body, name: str) -> Value | None:
        part = region.returning(name)
        varies = any(part.block.arguments[n] in part.block.reads for n in changing)
        return None if varies else compact(part.run(b, operands)[0])

    match spelled(test.block, test.block.results[0]):
        case ("LT", int(counter), _) if dtypes.is_signed(operands[counter].dtype):
            following = body.block.producers.get(body.block.results[counter])
            if not following or following.kind != "add" or following.operands[0] != body.block.arguments[counter]:
                return None
            step = invariant(body, following.operands[1])
            limit = invariant(test, test.block.producers[test.block.results[0]].operands[1])
            if step and limit and number_in(step) == 1:
                first = b.convert(compact(operands[counter]), "int64")
                return b.sub(b.maximum(b.convert(limit, "int64"), first), first)
    return None


def _stacked(b: FoldingBuilder, x: Value) -> Any:
    """An unrolled scan fills its result one row at a time, with a copy of the whole for each. This joins the rows."""
    rows: dict[int, Value] = {}
    earlier = x
    while (node := b.producers.get(earlier)) and node.op == "scatter_nd" and node.attrs["reduction"] == "none":
        earlier, index, row = node.inputs
        if (at := number_in(index)) is None or row.shape != (1, *x.shape[1:]):
            break
        rows.setdefault(at, row)
    return b.concat(*[rows[at] for at in sorted(rows)], axis=0) if rows and len(rows) == x.shape[0] else x


converter("call", lazy=True)(lambda b, *operands, bodies: bodies[0].run(b, operands))
converter("if")(lambda b, condition, *, bodies: case(b, b.convert(condition, "int32"), bodies=bodies[::-1]))
