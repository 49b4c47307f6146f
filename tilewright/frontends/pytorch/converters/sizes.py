"""Python numbers in a graph: sizes, arithmetic on them, and the checks that an export puts in."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import OpenFloat, as_dtype, aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, SymInt, assume, least, most, negated
from tilewright.frontends.symbolic.size_fractions import on_floats
from tilewright.relay_like import Value

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "lshift", "rshift")
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in (*_ARITHMETIC, *_TESTS)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    "operator.not_": negated,
    "torch.sym_int": math.trunc,
    "torch.sym_float": float,
    "torch.sym_max": most,
    "torch.sym_min": least,
    "torch.sym_not": negated,
    "torch.sym_sqrt": math.sqrt,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_ite": lambda condition, yes, no: yes if condition else no,
    "torch.sym_sum": sum,
    "builtins.round": round,
}
# The graph's operators for those, once a float follows from a dynamic size.
_ON_FLOATS = {
    **{f"operator.{name}": name for name in ("add", "sub", "mul", "pow", "neg")},
    **dict.fromkeys(("math.sqrt", "torch.sym_sqrt", "torch._sym_sqrt"), "sqrt"),
    "operator.truediv": "div",
    "torch.sym_float": "cast",
}
_ROUNDINGS = {"math.floor": "floor", "math.ceil": "ceil", "math.trunc": "trunc", "torch.sym_int": "trunc"}
_COMPARISONS: dict[str, Callable[[FoldingBuilder, Value, Value], Any]] = {
    "operator.eq": lambda b, x, y: b.equal(x, y),
    "operator.ne": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "operator.lt": lambda b, x, y: b.less(x, y),
    "operator.le": lambda b, x, y: b.less_equal(x, y),
    "operator.gt": lambda b, x, y: b.less(y, x),
    "operator.ge": lambda b, x, y: b.less_equal(y, x),
}


def _has_tensors(given: Mapping[str, Any]) -> str | None:
    found = any(hasattr(getattr(x, "meta", {}).get("val"), "shape") for x in given.values())
    return "it is supported on sizes, and not on tensors" if found else None


def _open_float(b: FoldingBuilder, op: str, numbers: Sequence[Any]) -> OpenFloat:
    values = [as_dtype(b, x, "float64") for x in numbers]
    ratios, ratio = [x.ratio if isinstance(x, OpenFloat) else x for x in numbers], None
    with suppress(NeedsFixedSizes):
        ratio = None if any(x is None for x in ratios) else on_floats(op, ratios, "float64")
    return OpenFloat(values[0] if op == "cast" else b.call(op, *values), ratio)


def _evaluate(name: str, b: FoldingBuilder, *numbers: Any, result_dtype: str | None) -> Any:
    if name in _ON_FLOATS and result_dtype == "float64" and any(isinstance(x, SymInt | OpenFloat) for x in numbers):
        return _open_float(b, _ON_FLOATS[name], numbers)
    if name in _ROUNDINGS and isinstance(numbers[0], OpenFloat) and numbers[0].ratio is not None:
        return on_floats(_ROUNDINGS[name], [numbers[0].ratio], "float64")
    if name in _ROUNDINGS and isinstance(numbers[0], OpenFloat):
        whole = numbers[0].value if _ROUNDINGS[name] == "trunc" else b.call(_ROUNDINGS[name], numbers[0].value)
        require(b, b.less(b.abs(whole), 2.0**62), "a float that is not finite, or is too large, is made an integer")
        return b.number(b.convert(whole, "int64"), "a rounded float")
    if name in _COMPARISONS and any(isinstance(x, OpenFloat) for x in numbers):
        return b.truth(_COMPARISONS[name](b, *[as_dtype(b, x, "float64") for x in numbers]), "a comparison")
    try:
        return _FUNCTIONS[name](*numbers)
    except (ArithmeticError, ValueError) as error:
        raise ModelError(f"it fails on {', '.join(map(str, numbers))}: {error}") from None


for _name in _FUNCTIONS:
    converter(_name, unless=_has_tensors)(partial(_evaluate, _name))


@converter("operator.getitem", unless=_has_tensors)
def get_item(b: FoldingBuilder, results: Sequence[Any], index: int, *, result_dtype: str | None) -> Any:
    if index >= len(results):
        raise ModelError(f"it takes result number {index + 1} of {len(results)}")
    if results[index] is None and result_dtype is not None:
        raise UnsupportedError(f"result number {index + 1} of the node before it is used, but not supported")
    return results[index]


def _offset_is_read(given: Mapping[str, Any]) -> str | None:
    """Of a slice by a value, export asserts that it starts inside its tensor. Ours have no offsets, and always do."""
    offsets = [x for x in given["self"].users if "sym_storage_offset" in str(x.target)]
    readers = [reader for offset in offsets for test in offset.users for reader in test.users or [test]]
    return (
        None if all("_assert_scalar" in str(x.target) for x in readers) else "a compiled tensor has no storage offset"
    )


converter(*aten("sym_size.int"))(lambda b, x, dim: shape_of(x)[dim])
converter(*aten("sym_storage_offset"), unless=_offset_is_read)(lambda b, x: 0)
converter(*aten("sym_numel"))(lambda b, x: size_of(x))
converter(*aten("is_nonzero"))(lambda b, x: b.truth(x, "the condition"))


@converter(*aten("item", "_local_scalar_dense"))
def item(b: FoldingBuilder, x: Value) -> Any:
    if x.dtype == "bool":
        return b.truth(x, "the item")
    if b.is_symbolic and dtypes.is_float(x.dtype) and not b.is_constant(x):
        return OpenFloat(b.reshaped(b.convert(x, "float64"), ()), None)
    return b.number(x, "the item")


@converter(*aten("_assert_scalar", "_assert_async.default|msg"))
def assertion(b: FoldingBuilder, condition: Any, message: str = "a tensor must be true") -> None:
    if isinstance(condition, Value):
        require(b, condition, f'the assertion "{message}" fails')
        return
    complaint = f"the inputs fail a check in the program: {message}"
    # PyTorch's own wording is in terms of symbols that the caller has never seen.
    if not assume(condition, "" if message.startswith("Runtime assertion failed") else complaint):
        raise InputError(b.origin(complaint))


@converter(*aten("sym_constrain_range", "sym_constrain_range_for_size"))
def constrain(b: FoldingBuilder, number: int, low: int | None, high: int | None) -> None:
    holds = (low is None or low <= number) & (high is None or number <= high)
    assertion(b, holds, f"{number} must lie between {low} and {high}")


@converter(*aten("_assert_tensor_metadata"))
def assert_metadata(b: FoldingBuilder, x: Value, shape: Any, strides: Any, dtype: Any) -> None:
    """Every node's dtype and shape are checked anyway, and strides mean nothing here."""
