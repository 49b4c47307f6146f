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
from tilewright.relay_like import Value


@converter("Constant")
def constant(
    b: FoldingBuilder,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
) -> Any:
    forms = [(value, None), (value_float, "float32"), (value_floats, "float32")]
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


@converter("Shape")
def shape(b: FoldingBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return b.constant(x.shape[start:end], "int64")


@converter("Size")
def size(b: FoldingBuilder, x: Value) -> Any:
    return b.constant(size_of(x), "int64")


@converter("Range", in_float32=True)
def range_(b: FoldingBuilder, start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Any:
    first, stop, step = b.number(start, "the start"), b.number(limit, "the limit"), b.number(delta, "the delta")
    if step == 0:
        raise ModelError("the delta is 0")
    if not start.dtype == limit.dtype == delta.dtype:
        raise ModelError(f"the operands mix {start.dtype}, {limit.dtype} and {delta.dtype}")
    if dtypes.is_float(start.dtype):
        # In the operands' own precision 0.3 / 0.1 is 3; after widening float32 ones, it is a little more.
        steps = b.number(b.ceil(b.div(b.sub(limit, start), delta)), "the length")
        if not math.isfinite(steps):
            raise ModelError(f"the range from {first} to {stop} by {step} has no end")
    else:
        steps = -((first - stop) // step)
    positions = b.convert(b.positions(max(int(steps), 0)), start.dtype)
    return b.add(b.mul(positions, step), first)


@converter("EyeLike")
def eye_like(b: FoldingBuilder, x: Value, *, k: int, dtype: int | None = None) -> Any:
    if x.type.rank != 2:
        raise ModelError(f"{x.type} is not a matrix")
    return b.convert(b.equal(diagonal_numbers(b, x), k), x.dtype if dtype is None else to_dtype(dtype))


def diagonal_numbers(b: FoldingBuilder, x: Value) -> Any:
    """Column minus row, over the last two axes of `x`."""
    rows, columns = shape_of(x)[-2:]
    return b.sub(b.positions(columns), b.positions(rows, trailing_axes=1))
