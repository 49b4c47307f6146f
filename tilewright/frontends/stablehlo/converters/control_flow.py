"""Calls, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.stablehlo.blocks import Body
from tilewright.frontends.stablehlo.operands import Operand, compact, number_in, sizes, stretched, whole
from tilewright.frontends.stablehlo.regions import spelled
from tilewright.frontends.stablehlo.table import converter
from tilewright.relay_like import Value

MAX_SELECTED_OPERATIONS = 200  # Of all branches together.

# A branch that is not taken must not run these: they are costly, may not end, or hold only if it is taken.
_ONLY_IF_TAKEN = ("while", "dot", "convolution", "dynamic_conv", "sort", "chlo.top_k", "@", "real_dynamic_slice")


@converter("case")
def case(b: FoldingBuilder, index: Value, *, bodies: Sequence[Body]) -> Sequence[Operand]:
    """An index that is out of range means the last branch. Cheap branches all run, so the model stays one graph."""
    last = len(bodies) - 1
    index = b.where(b.less(index, 0), last, b.minimum(index, last))
    if b.is_constant(index) or not _are_cheap(bodies):
        return bodies[int(b.number(index, "the branch"))].run(b, ())
    results = [whole(b, x) for x in bodies[last].run(b, ())]
    for number, body in enumerate(bodies[:last]):
        results = [b.where(b.equal(index, number), whole(b, x), other) for x, other in zip(body.run(b, ()), results)]
    return results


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
    fixed: dict[Any, Operand] = {n: x for n, x in enumerate(operands) if n not in changing}
    fixed |= {**test.captured, **body.captured}
    count = _count(b, test, body, operands, changing)

    def step(b: FoldingBuilder, number: Value, going: Value, carried: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        known = {key: stretched(value, sizes(x)) for (key, x), value in zip(fixed.items(), outer)}
        known.update(zip(changing, carried))
        named = {key: x for key, x in known.items() if isinstance(key, str)}
        results = Body(body.block, named).run(b, [known[n] for n in range(len(operands))])
        condition = None if count else whole(b, Body(test.block, named).run(b, results)[0])
        return Iteration([whole(b, results[n]) for n in changing], condition=condition)

    going = None if count else whole(b, test.run(b, operands)[0])
    loop = Loop(step, count, going, [whole(b, operands[n]) for n in changing], list(map(compact, fixed.values())))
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
    return b.concat(*[rows[at] for at in sorted(rows)], axis=0) if rows and len(rows) == shape_of(x)[0] else x


converter("call", lazy=True)(lambda b, *operands, bodies: bodies[0].run(b, operands))
converter("if")(lambda b, condition, *, bodies: case(b, b.convert(condition, "int32"), bodies=bodies[::-1]))
