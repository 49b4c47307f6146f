"""SVDF, a layer of keyword spotters: a filter over the features, and then one over its last results."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.tflite.converters.products import bias_of, hybrid_matmul, with_bias
from tilewright.frontends.tflite.operands import Grid, Operand, activated, dequantized, ratio, saturated
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.relay_like import Value

STATE = (4,)


def _transposed(b: FoldingBuilder, x: Value, features: Value) -> Any:
    if (x.type.rank, features.type.rank) != (2, 2):
        raise ModelError(f"{x.type} and {features.type} must be matrices")
    return b.transpose(features, perm=(1, 0))


def _filtered(b: FoldingBuilder, newest: Value, times: Value, bias: Value | None, state: Value, rank: int) -> Any:
    """The sums, and the next state. That has the last results of each filter, and `rank` filters make a unit."""
    batch, filters = shape_of(newest)
    if times.type.rank != 2 or times.shape[0] != filters or not shape_of(times)[1] or rank < 1 or filters % rank:
        raise ModelError(f"{filters} filters do not fit the rank {rank} and the weights {times.type}")
    memory = shape_of(times)[1]
    older = b.slice_along(b.reshape(state, shape=(batch, filters, memory)), 2, 1, memory - 1)
    history = b.concat(older, b.unsqueeze(newest, 2), axis=2)
    terms = b.reshape(b.mul(b.convert(history, times.dtype), times), shape=(batch, filters // rank, rank * memory))
    return with_bias(b, b.reduce_sum(terms, axes=(2,)), bias), b.reshape(history, shape=state.shape)


@converter("SVDF", updates=STATE)
def svdf(
    b: FoldingBuilder,
    x: Value,
    features: Value,
    times: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    fused_activation_function: str,
) -> Any:
    sums, kept = _filtered(b, b.matmul(x, _transposed(b, x, features)), times, bias, state, rank)
    return activated(b, sums, fused_activation_function), kept


@quantized_converter("SVDF", hybrid=True, dtypes=WITH_INT16, updates=STATE)
def quantized_svdf(
    b: FoldingBuilder,
    x: Operand,
    features: Operand,
    times: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    output: Grid | None,
    rank: int,
    fused_activation_function: str,  # The kernel for integers leaves it to the range of the result.
    asymmetric_quantize_inputs: bool = False,
) -> Any:
    matrix = _transposed(b, x.value, features.value)
    if output is None:
        newest = hybrid_matmul(b, x.value, matrix, np.asarray(features.grid.scale), asymmetric_quantize_inputs)
        sums, kept = _filtered(b, newest, dequantized(b, times), bias_of(bias), state.value, rank)
        return activated(b, sums, fused_activation_function), kept
    if [each.value.dtype for each in (x, times, state)] != ["int8", "int16", "int16"] or state.grid.zero:
        raise UnsupportedError("in integers it must have int8 activations, and a symmetric int16 state")
    scale = ratio([x.grid.scale * features.grid.scale / state.grid.scale])
    newest = saturated(b, b.rescale(b.integer_matmul(x.value, matrix, x.grid.zero_point), scale), state.grid)
    sums, kept = _filtered(b, newest, b.convert(times.value, "int32"), bias_of(bias), state.value, rank)
    return saturated(b, b.rescale(sums, ratio([state.grid.scale * times.grid.scale / output.scale])), output), kept
