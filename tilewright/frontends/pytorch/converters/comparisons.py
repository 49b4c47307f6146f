"""Comparisons, logic, bits, and choosing by a condition."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import Operand, as_dtype, aten, common_dtype, countable
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.formulas import COMPARISONS
from tilewright.frontends.recipes.indexing import triangle
from tilewright.relay_like import Value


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


for _name, _test in COMPARISONS.items():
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
converter(*aten("masked_fill.Scalar|Tensor"))(lambda b, x, mask, value: b.where(mask, as_dtype(b, value, x.dtype), x))
converter(*aten("triu"))(lambda b, x, diagonal: triangle(b, x, diagonal, upper=True))
converter(*aten("tril"))(lambda b, x, diagonal: triangle(b, x, diagonal, upper=False))


@converter(*aten("where.self|ScalarSelf|ScalarOther|Scalar"))
def where(b: FoldingBuilder, condition: Value, x: Operand, y: Operand, *, result_dtype: str) -> Any:
    return b.where(b.convert(condition, "bool"), as_dtype(b, x, result_dtype), as_dtype(b, y, result_dtype))
