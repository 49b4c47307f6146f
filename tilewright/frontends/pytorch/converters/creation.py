"""Tensors that are made from numbers. A `dtype` argument shows in `result_dtype`, and `empty` gives zeros."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, OpenFloat, as_dtype, aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.indexing import diagonal_numbers
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, SymInt, most
from tilewright.frontends.symbolic.size_fractions import on_floats
from tilewright.relay_like import Value


def _full(b: FoldingBuilder, *operands: Any, dtype: Any = None, result_dtype: str) -> Any:
    """The operands end in the shape, or a tensor that has it, and the value."""
    *_, shape, value = operands
    return b.expanded(as_dtype(b, value, result_dtype), shape_of(shape) if isinstance(shape, Value) else shape)


def _all(
    value: int, b: FoldingBuilder, *operands: Any, dtype: Any = None, stride: Any = None, result_dtype: str
) -> Any:
    return _full(b, *operands, value, result_dtype=result_dtype)


@converter(*aten("empty_permuted"))
def empty_permuted(b: FoldingBuilder, shape: Integers, order: Integers, *, dtype: Any, result_dtype: str) -> Any:
    return _full(b, shape, 0, result_dtype=result_dtype)


converter(*aten("full", "full_like", "new_full", "fill.Scalar|Tensor"))(_full)
converter(*aten("scalar_tensor"))(lambda b, value, *, dtype, result_dtype: as_dtype(b, value, result_dtype))
converter(*aten("zeros", "zeros_like", "new_zeros", "zero", "empty.memory_format", "empty_like"))(partial(_all, 0))
converter(*aten("new_empty", "empty_strided", "new_empty_strided"))(partial(_all, 0))
converter(*aten("ones", "ones_like", "new_ones"))(partial(_all, 1))


@converter(*aten("arange.default|start|start_step"))
def arange(b: FoldingBuilder, *, start: Any = 0, end: Any, step: Any = 1, dtype: Any, result_dtype: str) -> Any:
    if any(isinstance(x, SymInt | OpenFloat) for x in (start, end, step)):
        return _open_range(b, start, end, step, result_dtype)
    if result_dtype == "int64":
        start, end, step = int(start), int(end), int(step)
    if step == 0:
        raise ModelError("the step is 0")
    is_whole = all(isinstance(x, int) for x in (start, end, step))
    count = max(-((start - end) // step) if is_whole else math.ceil((end - start) / step), 0)
    if not dtypes.is_float(result_dtype):
        start, step = int(start), int(step)
    return b.constant(dtypes.convert(start + step * np.arange(check_table(count, "numbers")), result_dtype))


def _open_range(b: FoldingBuilder, start: Any, end: Any, step: Any, result_dtype: str) -> Value:
    numbers = [int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step)]
    start, end, step = exact = [x.ratio if isinstance(x, OpenFloat) else x for x in numbers]
    if all(isinstance(x, int | SymInt) for x in exact):
        count, dtype = -((start - end) // step), "int64"
    elif dtypes.is_float(result_dtype) and all(x is not None for x in exact):
        dtype = "float64"
        if isinstance(step, int | float) and step < 0:
            start, end, step = end, start, -step
        count = on_floats("ceil", [on_floats("div", [on_floats("sub", [end, start], dtype), step], dtype)], dtype)
    else:
        raise NeedsFixedSizes("its length is rounded from floats")
    first, _, stride = (as_dtype(b, x, dtype) for x in numbers)
    return b.convert(b.add(b.mul(b.convert(b.positions(most(count, 0)), dtype), stride), first), result_dtype)


@converter(*aten("linspace"))
def linspace(b: FoldingBuilder, start: Any, end: Any, count: int, *, dtype: Any, result_dtype: str) -> Any:
    if not dtypes.is_float(result_dtype):
        start, end = int(start), int(end)
    return b.constant(dtypes.convert(np.linspace(start, end, check_table(count, "numbers")), result_dtype))


@converter(*aten("eye.default|m"))
def eye(b: FoldingBuilder, rows: int, *, m: int | None = None, dtype: Any, result_dtype: str) -> Any:
    return b.convert(b.equal(diagonal_numbers(b, rows, rows if m is None else m), 0), result_dtype)


def _triangle(
    find: Any, b: FoldingBuilder, rows: int, columns: int, offset: int, *, dtype: Any, result_dtype: str
) -> Any:
    check_table(rows * columns, "numbers")
    return b.constant(np.stack(find(rows, offset, columns)), result_dtype)


converter(*aten("tril_indices"))(partial(_triangle, np.tril_indices))
converter(*aten("triu_indices"))(partial(_triangle, np.triu_indices))
