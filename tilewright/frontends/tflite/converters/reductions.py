"""Reductions, running sums, and the positions of extremes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.axes import read_axes, read_axis
from tilewright.frontends.recipes.formulas import position_of
from tilewright.frontends.tflite.fixed_point import split
from tilewright.frontends.tflite.operands import Grid, Operand, centred, ratio, requantized
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis


def _axes(b: FoldingBuilder, x: Value, axes: Value) -> list[int]:
    """An axis may be named twice, and a scalar ignores them all."""
    rank = x.type.rank
    return sorted({to_axis(axis, rank) for axis in read_axes(b, axes, rank)}) if rank else []


def _reduce(op: str, b: FoldingBuilder, x: Value, axes: Value, *, keep_dims: bool = False) -> Any:
    return b.call(op, x, axes=_axes(b, x, axes), keepdims=keep_dims)


converter("MEAN")(partial(_reduce, "reduce_mean"))
converter("SUM")(partial(_reduce, "reduce_sum"))
converter("REDUCE_PROD")(partial(_reduce, "reduce_prod"))
converter("REDUCE_MAX", quantized="stored")(partial(_reduce, "reduce_max"))
converter("REDUCE_MIN", quantized="stored")(partial(_reduce, "reduce_min"))
converter("REDUCE_ANY")(partial(_reduce, "reduce_max"))
converter("REDUCE_ALL")(partial(_reduce, "reduce_min"))


@quantized_converter("SUM", dtypes=WITH_INT16)
def quantized_sum(b: FoldingBuilder, x: Operand, axes: Operand, *, output: Grid, keep_dims: bool = False) -> Any:
    total = _reduce("reduce_sum", b, centred(b, x), axes.value, keep_dims=keep_dims)
    return requantized(b, total, [x.grid.scale], output)


@quantized_converter("MEAN", dtypes=WITH_INT16)
def quantized_mean(b: FoldingBuilder, x: Operand, axes: Operand, *, output: Grid, keep_dims: bool = False) -> Any:
    total = _reduce("reduce_sum", b, centred(b, x), axes.value, keep_dims=keep_dims)
    count = math.prod(shape_of(x.value)[axis] for axis in _axes(b, x.value, axes.value)) or 1
    factor, exponent = split(float(ratio([x.grid.scale], output.scale)))
    shift = min(count.bit_length() - 1, 32, 31 + exponent)
    factor, exponent = (factor << shift) // count, exponent - shift
    # The count is divided into the multiplier, which then may lack its top bit. So the first rounding is written out.
    product = b.mul(b.convert(total, "int64"), factor << max(exponent, 0))
    rounded = b.convert(b.shift_right(b.add(product, 1 << 30), 31), "int32")
    return requantized(b, rounded, [2.0 ** min(exponent, 0), output.scale], output, "once")


def _position(extreme: str, b: FoldingBuilder, x: Value, axis: Value, *, dtype: str) -> Any:
    return b.convert(position_of(b, extreme, x, axis=read_axis(b, axis, x.type.rank), keepdims=False), dtype)


converter("ARG_MAX", quantized="stored")(partial(_position, "reduce_max"))
converter("ARG_MIN", quantized="stored")(partial(_position, "reduce_min"))


@converter("TOPK_V2", quantized="stored")
def top_k(b: FoldingBuilder, x: Value, k: Value) -> Any:
    values, positions = b.top_k(x, k=b.number(k, "k"))
    return values, b.convert(positions, "int32")


@converter("CUMSUM")
def cumsum(b: FoldingBuilder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Any:
    return b.cumulative(x, axis=read_axis(b, axis, x.type.rank), exclusive=exclusive, reverse=reverse)
