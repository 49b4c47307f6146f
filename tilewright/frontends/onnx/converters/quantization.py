"""Linear quantisation, and products of quantised tensors, which are summed exactly in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.windows import Window, with_bias
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.onnx.values import NarrowValue
from tilewright.frontends.recipes.formulas import Formula
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.quantized import QUANTIZED
from tilewright.relay_like.ops.stages import replaced


@converter("QuantizeLinear")
def quantize(
    b: FoldingBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    """`saturate` concerns only 8-bit floats, which `to_dtype` refuses."""
    dtype = to_dtype(output_dtype) if output_dtype else zero.dtype if zero else "uint8"
    working = to_dtype(precision) if precision else scale.dtype
    working = working if dtypes.is_float(working) else "float64"
    if dtype not in QUANTIZED or (zero and zero.dtype != dtype):
        raise ModelError(f"the result would be {dtype}, and must be like its zero point and in {', '.join(QUANTIZED)}")
    _check_scales(b, scale)

    def rounded(x: Value, step: Value, offset: Value) -> Any:
        if working != "float32":
            x, step = b.convert(b.round(b.div(x, step)), "float32"), b.constant(1, "float32")
        return b.quantize(x, step, offset)

    parameters = b.convert(scale, working), zero or b.constant(0, dtype)
    return _with_parameters(b, rounded, b.convert(x, working), parameters, axis, block_size)


@converter("DequantizeLinear")
def dequantize(
    b: FoldingBuilder,
    x: Value | NarrowValue,
    scale: Value,
    zero: Value | NarrowValue | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    dtype = to_dtype(output_dtype) if output_dtype else scale.dtype
    if not dtypes.is_float(dtype):
        raise ModelError(f"the result would be {dtype}, and must be floats")
    _check_scales(b, scale)
    parameters = b.convert(scale, "float32"), zero or b.constant(0, x.dtype)
    return b.convert(_with_parameters(b, b.dequantize, x, parameters, axis, block_size), dtype)


@converter("MatMulInteger")
def matmul_integer(
    b: FoldingBuilder, left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None
) -> Any:
    zeros = [_per_line(b, left_zero, left, -1) if left_zero else b.constant(0, left.dtype)]
    return b.integer_matmul(left, right, *zeros, *([_per_line(b, right_zero, right, -2)] if right_zero else []))


@converter("QLinearMatMul")
def quantized_matmul(b: FoldingBuilder, *inputs: Value) -> Any:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    total = matmul_integer(b, left, right, left_zero, right_zero)
    return _requantized(b, total, *product_scales(b, left, left_scale, right, right_scale), scale, zero)


def product_scales(
    b: FoldingBuilder, left: Value, left_scale: Value, right: Value, right_scale: Value
) -> tuple[Value, Value]:
    """The scales of two matrices, in shapes that broadcast over their product."""
    _check_scales(b, left_scale, right_scale)
    scales = _per_line(b, left_scale, left, -1), _per_line(b, right_scale, right, -2)
    if min(left.type.rank, right.type.rank) < 2 and any(each.shape for each in scales):
        raise UnsupportedError("a product with a vector must have one scale for each operand")
    return scales


@converter("ConvInteger")
def conv_integer(b: FoldingBuilder, x: Value, weights: Value, *zeros: Value | None, window: Window, group: int) -> Any:
    attrs, (x_zero, weights_zero, *_) = window.for_weights(x, weights), (*zeros, None, None)
    offsets = [_stretched(b, x_zero, x) if x_zero else b.constant(0, x.dtype)]
    offsets += [_stretched(b, weights_zero, weights, 0)] if weights_zero else []
    return b.integer_conv(x, weights, *offsets, **attrs, groups=group)


@converter("QLinearConv")
def quantized_conv(b: FoldingBuilder, *inputs: Value, window: Window, group: int) -> Any:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, *bias = inputs
    total = with_bias(b, conv_integer(b, x, weights, x_zero, weights_zero, window=window, group=group), *bias)
    _check_scales(b, x_scale, weights_scale)
    return _requantized(b, total, _stretched(b, x_scale, x), _stretched(b, weights_scale, total, 1), scale, zero)


def _with_parameters(
    b: FoldingBuilder, function: Formula, x: Value, parameters: tuple[Value, Value], axis: int | None, block: int
) -> Any:
    """`function` of `x`, its scale and its zero point. Blocks get an axis of their own, along which those broadcast."""
    is_single = [each.type.size == 1 and each.type.rank < max(x.type.rank, 1) for each in parameters]
    if block == 0 or axis is None or all(is_single):
        return function(x, *[_stretched(b, each, x, axis) for each in parameters])
    axis, shape = to_axis(axis, x.type.rank), shape_of(x)
    count = -(-shape[axis] // block)
    for each, single in zip(parameters, is_single):
        if not single and (block < 0 or shape_of(each) != replaced(shape, axis, count)):
            raise _misfit(each, f"each block of {block}", axis, x)
    block = min(block, shape[axis])
    if spare := count * block - shape[axis]:
        x = b.pad(x, pads=replaced(((0, 0),) * len(shape), axis, (0, spare)))
    spread = [
        b.reshape(each, shape=() if single else replaced(shape, axis, count, 1))
        for each, single in zip(parameters, is_single)
    ]
    blocks = function(b.reshape(x, shape=replaced(shape, axis, count, block)), *spread)
    result = b.reshape(blocks, shape=x.shape)
    return b.slice_along(result, axis, 0, shape[axis]) if spare else result


def _stretched(b: FoldingBuilder, parameter: Value, x: Value, axis: int | None = None) -> Any:
    """A scale or a zero point, in the shape that broadcasts over `x`. Without an axis it must be one number."""
    if parameter.type.size == 1:
        return b.reshape(parameter, shape=())
    if axis is None:
        raise ModelError(f"the scale and the zero point of {x.type} must be single numbers, not {parameter.type}")
    axis = to_axis(axis, x.type.rank)
    if shape_of(parameter) != (shape_of(x)[axis],):
        raise _misfit(parameter, "each position", axis, x)
    return b.reshape(parameter, shape=(*parameter.shape, *[1] * (x.type.rank - 1 - axis)))


def _misfit(parameter: Value, unit: str, axis: int, x: Value) -> ModelError:
    return ModelError(f"{parameter.type} is not one scale or zero point for {unit} along axis {axis} of {x.type}")


def _per_line(b: FoldingBuilder, parameter: Value, matrix: Value, summed: int) -> Any:
    """A scale or a zero point of a matrix, which may not vary along the axis that the product sums."""
    if parameter.type.size == 1 or matrix.type.rank < 2:
        return _stretched(b, parameter, matrix)
    if parameter.type.rank == 1 and summed == -1:
        parameter = b.reshape(parameter, shape=(*parameter.shape, 1))
    check_stretches("a scale or zero point", parameter.shape, replaced(matrix.shape, matrix.type.rank + summed, 1))
    return parameter


def _check_scales(b: FoldingBuilder, *scales: Value) -> None:
    """Quantisers give a pruned channel the scale zero, and some give a scale the sign of its largest element."""
    for scale in filter(b.is_constant, scales):
        numbers = b.array(scale, "a scale").astype(np.float64)
        if (bad := numbers[~np.isfinite(numbers)]).size:
            name = f' "{scale.name}"' * bool(scale.name)
            raise ModelError(f"the scale{name} holds {bad[0]}, and must be finite")


def _requantized(b: FoldingBuilder, total: Value, first: Value, second: Value, scale: Value, zero: Value) -> Any:
    _check_scales(b, scale)
    first, second, scale = (b.convert(each, "float64") for each in (first, second, _stretched(b, scale, total)))
    return b.requantize(total, b.div(b.mul(first, second), scale), _stretched(b, zero, total), rounding="float32")
