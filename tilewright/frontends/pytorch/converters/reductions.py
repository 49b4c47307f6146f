"""Reductions, running totals, and sorting."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, axes_of, axis_of, countable, with_an_axis
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.relay_like import Value

Dims: TypeAlias = Integers | int | None

_REDUCTIONS = {
    "reduce_sum": aten("sum.default|dim_IntList"),
    "reduce_prod": aten("prod.default|dim_int"),
    "reduce_mean": aten("mean.default|dim"),
    "reduce_max": aten("amax", "max"),
    "reduce_min": aten("amin", "min"),
}


@dataclass(frozen=True)
class _Over(AttributeGroup):
    dim: Dims = None
    keepdim: bool = False


def _reduce(op: str, b: FoldingBuilder, x: Value, *, over: _Over, dtype: Any = None, result_dtype: str) -> Any:
    """`dtype` shows in `result_dtype`, as does the rule that integers are summed as int64."""
    if result_dtype == "bool":
        op = {"reduce_sum": "reduce_max", "reduce_prod": "reduce_min"}.get(op, op)
    return b.call(op, b.convert(x, result_dtype), axes=axes_of(x, over.dim), keepdims=over.keepdim)


def _quantify(op: str, b: FoldingBuilder, x: Value, *, over: _Over, result_dtype: str) -> Any:
    """Unlike other reductions, these take an empty list of axes to mean none."""
    axes = () if over.dim == [] else axes_of(x, over.dim)
    return b.convert(b.call(op, b.convert(x, "bool"), axes=axes, keepdims=over.keepdim), result_dtype)


def _position(op: str, b: FoldingBuilder, x: Value, dim: int | None, keepdim: bool) -> Any:
    if dim is not None and x.shape:
        return formulas.position_of(b, op, x, axis=axis_of(x, dim), keepdims=keepdim)
    flat = formulas.position_of(b, op, b.reshaped(x, (size_of(x),)), axis=0, keepdims=False)
    return b.reshaped(flat, (1,) * x.type.rank * keepdim)


def _extreme(op: str, b: FoldingBuilder, x: Value, dim: int, keepdim: bool) -> Any:
    return b.call(op, x, axes=axes_of(x, dim), keepdims=keepdim), _position(op, b, x, dim, keepdim)


for _op, _names in _REDUCTIONS.items():
    converter(*_names)(partial(_reduce, _op))
for _op, _extremum, _quantifier in (("reduce_max", "max", "any"), ("reduce_min", "min", "all")):
    converter(*aten(f"{_quantifier}.default|dim|dims"))(partial(_quantify, _op))
    converter(*aten(f"arg{_extremum}"))(partial(_position, _op))
    converter(*aten(f"{_extremum}.dim"))(partial(_extreme, _op))


def _spread(
    name: str, b: FoldingBuilder, x: Value, *, over: _Over, unbiased: bool = True, correction: float | None = None
) -> Any:
    axes, keepdim = axes_of(x, over.dim), over.keepdim
    mean = b.reduce_mean(x, axes=axes, keepdims=True)
    centred = b.sub(x, mean)
    count = b.constant(math.prod(shape_of(x)[axis] for axis in axes), "float64")
    freedom = b.maximum(b.sub(count, float(unbiased if correction is None else correction)), 0.0)
    variance = b.div(b.reduce_sum(b.mul(centred, centred), axes=axes, keepdims=keepdim), b.convert(freedom, x.dtype))
    result = b.sqrt(variance) if name.startswith("std") else variance
    return (result, b.reshaped(mean, result.shape)) if name.endswith("mean") else result


for _name in ("var", "std", "var_mean", "std_mean"):
    converter(*aten(f"{_name}.default|dim|correction"), in_float32=True)(partial(_spread, _name))


@converter(*aten("logsumexp"), in_float32=True)
def log_sum_exp(b: FoldingBuilder, x: Value, dim: Dims, keepdim: bool, *, result_dtype: str) -> Any:
    return formulas.log_sum_exp(b, b.convert(x, result_dtype), axes=axes_of(x, dim), keepdims=keepdim)


@converter(*aten("linalg_vector_norm"), in_float32=True)
def vector_norm(
    b: FoldingBuilder, x: Value, order: float, dim: Dims, keepdim: bool = False, dtype: Any = None, *, result_dtype: str
) -> Any:
    x, over = b.convert(x, result_dtype), {"axes": axes_of(x, dim), "keepdims": keepdim}
    if math.isinf(order):
        return b.call("reduce_max" if order > 0 else "reduce_min", b.abs(x), **over)
    if order == 0:
        return b.reduce_sum(b.convert(b.convert(x, "bool"), x.dtype), **over)
    if order == 2:
        return b.sqrt(b.reduce_sum(b.mul(x, x), **over))
    return b.pow(b.reduce_sum(b.pow(b.abs(x), float(order)), **over), 1 / order)


def _running(kind: str, b: FoldingBuilder, x: Value, dim: int, dtype: Any, *, result_dtype: str) -> Any:
    terms = with_an_axis(b, b.convert(x, result_dtype))
    return b.reshaped(b.cumulative(terms, axis=axis_of(x, dim), kind=kind, exclusive=False, reverse=False), x.shape)


for _kind in ("sum", "prod"):
    converter(*aten(f"cum{_kind}"), in_float32=True)(partial(_running, _kind))


@converter(*aten("topk"))
def top_k(b: FoldingBuilder, x: Value, k: int, dim: int, largest: bool, is_sorted: bool = True) -> Any:
    """The results are always sorted, and equal elements keep their order."""
    keys = with_an_axis(b, b.convert(x, countable(x.dtype)))
    values, indices = b.top_k(keys, k=k, axis=axis_of(x, dim), largest=largest)
    return [b.reshaped(each, each.shape if x.shape else ()) for each in (b.convert(values, x.dtype), indices)]


@converter(*aten("sort.default|stable"))
def sort(b: FoldingBuilder, x: Value, *, dim: int, descending: bool, stable: bool | None = True) -> Any:
    return top_k(b, x, (shape_of(x) or (1,))[axis_of(x, dim)], dim, descending)


@converter(*aten("argsort.default|stable"))
def sorting_order(b: FoldingBuilder, x: Value, *, dim: int, descending: bool, stable: bool = True) -> Any:
    return sort(b, x, dim=dim, descending=descending)[1]
