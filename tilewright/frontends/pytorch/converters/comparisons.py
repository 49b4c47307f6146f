"""Comparisons, logic, bits, and choosing by a condition."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import Operand, as_dtype, aten, common_dtype, countable
from tilewright.frontends.pytorch.table import converter
from tilewright.relay_like import Value

_COMPARISONS = {
    "eq": lambda b, x, y: b.equal(x, y),
    "ne": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "lt": lambda b, x, y: b.less(x, y),
    "le": lambda b, x, y: b.less_equal(x, y),
    "gt": lambda b, x, y: b.less(y, x),
    "ge": lambda b, x, y: b.less_equal(y, x),
}


def _compare(test: Any, b: FoldingBuilder, x: Value, y: Operand) -> Any:
    dtype = countable(common_dtype(x, y))
    return test(b, as_dtype(b, x, dtype), as_dtype(b, y, dtype))


def _logical(op: str, b: FoldingBuilder, *operands: Value) -> Any:
    return b.call(op, *[b.convert(x, "bool") for x in operands])


def _bitwise(op: str, b: FoldingBuilder, *operands: Operand, result_dtype: str) -> Any:
    name = op.replace("bit_", "logical_") if result_dtype == "bool" else op
    return b.call(name, *[as_dtype(b, x, result_dtype) for x in operands])


def _classify(op: str, b: FoldingBuilder, x: Value) -> Any:
    return b.call(op, x) if dtypes.is_float(x.dtype) else b.broadcast_to(False, shape=x.shape)


for _name, _test in _COMPARISONS.items():
    converter(*aten(f"{_name}.Tensor|Scalar"))(partial(_compare, _test))
for _name in ("and", "or", "xor", "not"):
    converter(*aten(f"logical_{_name}"))(partial(_logical, f"logical_{_name}"))
for _name in ("and", "or", "xor"):
    _overloads = aten(f"bitwise_{_name}.Tensor|Scalar|Scalar_Tensor", f"__{_name}__.Tensor|Scalar")
    converter(*_overloads)(partial(_bitwise, f"bit_{_name}"))
for _name in ("left", "right"):
    _overloads = aten(f"bitwise_{_name}_shift.Tensor|Tensor_Scalar|Scalar_Tensor", f"__{_name[0]}shift__.Tensor|Scalar")
    converter(*_overloads)(partial(_bitwise, f"shift_{_name}"))
converter(*aten("bitwise_not"))(partial(_bitwise, "bit_not"))
converter(*aten("isnan"))(partial(_classify, "is_nan"))
converter(*aten("isinf"))(partial(_classify, "is_inf"))


@converter(*aten("where.self|ScalarSelf|ScalarOther|Scalar"))
def where(b: FoldingBuilder, condition: Value, x: Operand, y: Operand, *, result_dtype: str) -> Any:
    return b.where(b.convert(condition, "bool"), as_dtype(b, x, result_dtype), as_dtype(b, y, result_dtype))


@converter(*aten("masked_fill.Scalar|Tensor"))
def masked_fill(b: FoldingBuilder, x: Value, mask: Value, value: Operand) -> Any:
    return b.where(mask, as_dtype(b, value, x.dtype), x)


@converter(*aten("triu"))
def upper_triangle(b: FoldingBuilder, x: Value, diagonal: int) -> Any:
    return b.where(b.less_equal(diagonal, diagonal_numbers(b, *x.shape[-2:])), x, as_dtype(b, 0, x.dtype))


@converter(*aten("tril"))
def lower_triangle(b: FoldingBuilder, x: Value, diagonal: int) -> Any:
    return b.where(b.less_equal(diagonal_numbers(b, *x.shape[-2:]), diagonal), x, as_dtype(b, 0, x.dtype))


def diagonal_numbers(b: FoldingBuilder, rows: Any, columns: Any) -> Any:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return b.sub(b.positions(columns), b.positions(rows, trailing_axes=1))
