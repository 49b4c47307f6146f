"""Operators whose result is known once the shapes are."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.indexing import diagonal_numbers
from tilewright.frontends.symbolic.integers import is_symbolic, most
from tilewright.relay_like import Value


@converter("Constant")
def constant(
    b: FoldingBuilder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Any:
    forms = [(value, None), (sparse_value, None), (value_float, "float32"), (value_floats, "float32")]
    forms += [(value_int, "int64"), (value_ints, "int64")]
    given = [b.constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} values, and needs exactly one")
    return given


@converter("ConstantOfShape")
def constant_of_shape(b: FoldingBuilder, shape: Value, *, value: Array | None = None) -> Any:
    if value is not None and value.size != 1:
        raise ModelError(f"the value has {value.size} elements, and needs exactly one")
    fill = np.float32(0) if value is None else value.reshape(())
    return b.broadcast_to(b.constant(fill), shape=b.integers(shape, "the shape"))


converter("Shape")(lambda b, x, *, start=0, end=None: b.constant(x.shape[start:end], "int64"))
converter("Size")(lambda b, x: b.constant(size_of(x), "int64"))


@converter("Range", in_float32=True)
def range_(b: FoldingBuilder, start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Any:
    """Only the length is asked for, so a range that moves along, as a decoder's positions do, is compiled once."""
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
        steps = b.number(b.convert(length, "int64") if b.facts and not b.is_constant(length) else length, "the length")
    elif b.facts:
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
    return float(b.number(b.where(b.equal(delta, 0), math.inf, b.convert(steps, "float64")), "the length"))


@converter("EyeLike")
def eye_like(b: FoldingBuilder, x: Value, *, k: int, dtype: int | None = None) -> Any:
    if x.type.rank != 2:
        raise ModelError(f"{x.type} is not a matrix")
    return b.convert(b.equal(diagonal_numbers(b, *shape_of(x)), k), x.dtype if dtype is None else to_dtype(dtype))
