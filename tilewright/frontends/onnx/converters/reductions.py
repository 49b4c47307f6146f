"""Reductions, global pools, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis

# Takes the builder, a tensor, and the attributes of a reduce_* operator as keywords.
Formula: TypeAlias = Callable[..., Any]


def _l2(b: FoldingBuilder, x: Value, **over: Any) -> Any:
    x = _as_float(b, x)
    return b.sqrt(b.reduce_sum(b.mul(x, x), **over))


def _log_sum_exp(b: FoldingBuilder, x: Value, *, axes: Sequence[int], keepdims: bool) -> Any:
    return formulas.log_sum_exp(b, _as_float(b, x), axes=axes, keepdims=keepdims)


def _as_float(b: FoldingBuilder, x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else b.convert(x, "float64")


_SIMPLE: dict[str, Formula] = {
    "ReduceSum": lambda b, x, **over: b.reduce_sum(x, **over),
    "ReduceProd": lambda b, x, **over: b.reduce_prod(x, **over),
    "ReduceMax": lambda b, x, **over: b.reduce_max(x, **over),
    "ReduceMin": lambda b, x, **over: b.reduce_min(x, **over),
    "ReduceMean": lambda b, x, **over: b.reduce_mean(x, **over),
    "ReduceL1": lambda b, x, **over: b.reduce_sum(b.abs(x), **over),
}
_COMPOSITE: dict[str, Formula] = {
    "ReduceSumSquare": lambda b, x, **over: b.reduce_sum(b.mul(x, x), **over),
    "ReduceLogSum": lambda b, x, **over: b.log(b.reduce_sum(_as_float(b, x), **over)),
    "ReduceL2": _l2,
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(
    formula: Formula,
    b: FoldingBuilder,
    x: Value,
    axes_input: Value | None = None,
    *,
    axes: tuple[int, ...] = (),
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Any:
    if axes_input is not None:
        axes = b.integers(axes_input, "the axes")
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.type.rank))
    distinct = sorted({to_axis(axis, x.type.rank) for axis in axes})
    return formula(b, x, axes=distinct, keepdims=bool(keepdims))


for _op, _formula in (_SIMPLE | _COMPOSITE).items():
    converter(_op, in_float32=_op in _COMPOSITE)(partial(_reduction, _formula))


@converter("GlobalAveragePool")
def global_average_pool(b: FoldingBuilder, x: Value) -> Any:
    return b.reduce_mean(x, axes=_spatial_axes(x), keepdims=True)


@converter("GlobalMaxPool")
def global_max_pool(b: FoldingBuilder, x: Value) -> Any:
    return b.reduce_max(x, axes=_spatial_axes(x), keepdims=True)


@converter("GlobalLpPool", in_float32=True)
def global_lp_pool(b: FoldingBuilder, x: Value, *, p: int) -> Any:
    return p_norm(b, x, p, "reduce_sum", axes=_spatial_axes(x), keepdims=True)


def p_norm(b: FoldingBuilder, x: Value, p: int, summation: str, **attrs: Any) -> Any:
    """The norms of the elements that the operator `summation` adds up."""
    if p < 1:
        raise ModelError(f"p is {p}, and must be positive")
    total = b.call(summation, b.abs(x) if p == 1 else b.mul(x, x) if p == 2 else b.pow(b.abs(x), p), **attrs)
    return total if p == 1 else b.sqrt(total) if p == 2 else b.pow(total, 1 / p)


def _spatial_axes(x: Value) -> tuple[int, ...]:
    if x.type.rank < 2:
        raise ModelError(f"{x.type} lacks a batch axis and a channel axis")
    return tuple(range(2, x.type.rank))


def position_of(
    extreme: str, b: FoldingBuilder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Any:
    axis = to_axis(axis, x.type.rank)
    return formulas.position_of(b, extreme, x, axis=axis, keepdims=bool(keepdims), last=bool(select_last_index))


converter("ArgMax")(partial(position_of, "reduce_max"))
converter("ArgMin")(partial(position_of, "reduce_min"))
