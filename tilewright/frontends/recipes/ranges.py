"""Evenly spaced numbers between bounds that values may decide."""

from __future__ import annotations

import math
from typing import Any, cast

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, size_of
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import is_symbolic, most
from tilewright.relay_like import Value


def stepped(b: FoldingBuilder, start: Value, limit: Value, delta: Value) -> Any:
    """Only the length becomes a size, so a range may move along, as a decoder's positions do."""
    if not start.dtype == limit.dtype == delta.dtype:
        raise ModelError(f"the operands mix {start.dtype}, {limit.dtype} and {delta.dtype}")
    if any(size_of(each) != 1 for each in (start, limit, delta)):
        raise ModelError(f"each operand must be one number, not {start.type}, {limit.type} and {delta.type}")
    start, limit, delta = (b.reshape(each, shape=()) for each in (start, limit, delta))
    if b.is_constant(delta) and b.number(delta, "the delta") == 0:
        raise ModelError("the delta is 0")
    if dtypes.is_float(start.dtype):
        # In the operands' own precision 0.3 / 0.1 is 3; after widening float32 ones, it is a little more.
        length = b.ceil(b.div(b.sub(limit, start), delta))
        if b.is_symbolic and b.known_sizes(b.convert(length, "int64")) is None:
            require(
                b, b.less(b.abs(length), math.inf), "the range has no end: its delta is 0, or an operand is not finite"
            )
        steps = b.number(
            b.convert(length, "int64") if b.is_symbolic and not b.is_constant(length) else length, "the length"
        )
    elif b.is_symbolic and (b.is_constant(delta) or b.known_sizes(delta) is not None):
        first, end, step = (b.number(each, "the length") for each in (start, limit, delta))
        steps = -((first - end) // step)
    else:
        steps = _integer_steps(b, *(b.convert(each, "int64") for each in (start, limit, delta)))
    if not (is_symbolic(steps) or math.isfinite(steps)):
        raise ModelError("the range has no end: its delta is 0, or an operand is not finite")
    return b.add(b.mul(b.convert(b.positions(most(math.trunc(steps), 0)), start.dtype), delta), start)


def _integer_steps(b: FoldingBuilder, start: Value, limit: Value, delta: Value) -> float:
    """The distance may exceed an int64, so it is taken as unsigned."""
    first, last = b.where(b.less(delta, 0), limit, start), b.where(b.less(delta, 0), start, limit)
    distance, step = b.convert(b.sub(last, first), "uint64"), b.convert(b.abs(delta), "uint64")
    steps = b.where(b.less(first, last), b.add(b.div(b.sub(distance, 1), step), 1), 0)
    if b.is_symbolic:
        require(b, b.logical_not(b.equal(delta, 0)), "the delta is 0")
        return cast(float, b.number(b.convert(b.minimum(steps, 1 << 61), "int64"), "the length"))
    return float(b.number(b.where(b.equal(delta, 0), math.inf, b.convert(steps, "float64")), "the length"))
