"""Reductions, global pools, and the positions of extremes."""

from __future__ import annotations

from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes import formulas
from tilewright.frontends.recipes.axes import read_axes
from tilewright.frontends.recipes.formulas import Formula
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis


def _as_float(b: FoldingBuilder, x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else b.convert(x, "float64")


# Each takes the attributes of a reduce_* operator as keywords.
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
    "ReduceL2": lambda b, x, **over: p_norm(b, _as_float(b, x), 2, "reduce_sum", **over),
    "ReduceLogSumExp": lambda b, x, **over: formulas.log_sum_exp(b, _as_float(b, x), **over),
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
        axes = read_axes(b, axes_input, x.type.rank)
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.type.rank))
    distinct = sorted({to_axis(axis, x.type.rank) for axis in axes})
    return formula(b, x, axes=distinct, keepdims=bool(keepdims))


for _op, _formula in (_SIMPLE | _COMPOSITE).items():
    converter(_op, in_float32=_op in _COMPOSITE)(partial(_reduction, _formula))


def global_pool(formula: Formula, b: FoldingBuilder, x: Value) -> Any:
    channels_of(x)
    return formula(b, x, axes=tuple(range(2, x.type.rank)), keepdims=True)


global_average_pool = converter("GlobalAveragePool")(partial(global_pool, _SIMPLE["ReduceMean"]))
converter("GlobalMaxPool")(partial(global_pool, _SIMPLE["ReduceMax"]))


@converter("GlobalLpPool", in_float32=True)
def global_lp_pool(b: FoldingBuilder, x: Value, *, p: int) -> Any:
    return global_pool(partial(p_norm, p=p, summation="reduce_sum"), b, x)


def p_norm(b: FoldingBuilder, x: Value, p: int, summation: str, **attrs: Any) -> Any:
    """The norms of the elements that the operator `summation` adds up."""
    if p < 1:
        raise ModelError(f"p is {p}, and must be positive")
    total = b.call(summation, b.abs(x) if p == 1 else b.mul(x, x) if p == 2 else b.pow(b.abs(x), p), **attrs)
    return total if p == 1 else b.sqrt(total) if p == 2 else b.pow(total, 1 / p)


def channels_of(x: Value) -> int:
    if x.type.rank < 2:
        raise ModelError(f"{x.type} lacks a batch axis and a channel axis")
    return shape_of(x)[1]


def position_of(
    extreme: str, b: FoldingBuilder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Any:
    axis = to_axis(axis, x.type.rank)
    return formulas.position_of(b, extreme, x, axis=axis, keepdims=bool(keepdims), last=bool(select_last_index))


converter("ArgMax")(partial(position_of, "reduce_max"))
converter("ArgMin")(partial(position_of, "reduce_min"))
