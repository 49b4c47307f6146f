"""Linear quantisation, and products of quantised tensors, which are summed exactly in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.windows import AutoPad, Integers, read_kernel, read_window, with_bias
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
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
    x, step = b.convert(x, working), _stretched(b, b.convert(scale, working), x, axis, block_size)
    if working != "float32":
        x, step = b.convert(b.round(b.div(x, step)), "float32"), b.constant(1, "float32")
    return b.quantize(x, step, _stretched(b, zero, x, axis, block_size) if zero else b.constant(0, dtype))


@converter("DequantizeLinear")
def dequantize(
    b: FoldingBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    dtype = to_dtype(output_dtype) if output_dtype else scale.dtype
    if not dtypes.is_float(dtype):
        raise ModelError(f"the result would be {dtype}, and must be floats")
    _check_scales(b, scale)
    step = _stretched(b, b.convert(scale, "float32"), x, axis, block_size)
    offset = _stretched(b, zero, x, axis, block_size) if zero else b.constant(0, x.dtype)
    return b.convert(b.dequantize(x, step, offset), dtype)


@converter("MatMulInteger")
def matmul_integer(
    b: FoldingBuilder, left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None
) -> Any:
    zeros = [_per_line(b, left_zero, left, -1) if left_zero else b.constant(0, left.dtype)]
    return b.integer_matmul(left, right, *zeros, *([_per_line(b, right_zero, right, -2)] if right_zero else []))


@converter("QLinearMatMul")
def quantized_matmul(
    b: FoldingBuilder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    scale: Value,
    zero: Value,
) -> Any:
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
def conv_integer(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Integers = (),
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
) -> Any:
    window = read_window(x.shape, read_kernel(weights, kernel_shape), auto_pad, strides, pads, dilations)
    zeros = [_stretched(b, x_zero, x) if x_zero else b.constant(0, x.dtype)]
    zeros += [_stretched(b, weights_zero, weights, 0)] if weights_zero else []
    return b.integer_conv(x, weights, *zeros, **window, groups=group)


@converter("QLinearConv")
def quantized_conv(
    b: FoldingBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Integers = (),
    strides: Integers = (),
    pads: Integers = (),
    dilations: Integers = (),
) -> Any:
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "dilations": dilations}
    total = with_bias(
        b, conv_integer(b, x, weights, x_zero, weights_zero, auto_pad=auto_pad, group=group, **window), bias
    )
    _check_scales(b, x_scale, weights_scale)
    return _requantized(b, total, _stretched(b, x_scale, x), _stretched(b, weights_scale, total, 1), scale, zero)


def _stretched(b: FoldingBuilder, parameter: Value, x: Value, axis: int | None = None, block: int = 0) -> Any:
    """A scale or a zero point, in the shape that broadcasts over `x`. Without an axis it must be one number."""
    if size_of(parameter) == 1 and (block == 0 or parameter.type.rank < x.type.rank):
        return b.reshape(parameter, shape=())
    if axis is None:
        raise ModelError(f"the scale and the zero point of {x.type} must be single numbers, not {parameter.type}")
    axis = to_axis(axis, x.type.rank)
    length = shape_of(x)[axis]
    if block == 0 and parameter.shape == (length,):
        return b.reshape(parameter, shape=(length, *[1] * (x.type.rank - 1 - axis)))
    if block < 1 or parameter.shape != replaced(x.shape, axis, count := -(-length // block)):
        each = f"each block of {block}" if block else "each position"
        raise ModelError(f"{parameter.type} is not one scale or zero point for {each} along axis {axis} of {x.type}")
    block = min(block, length)
    blocks = b.reshape(parameter, shape=replaced(x.shape, axis, count, 1))
    blocks = b.broadcast_to(blocks, shape=replaced(x.shape, axis, count, block))
    repeated = b.reshape(blocks, shape=replaced(x.shape, axis, count * block))
    return b.slice(repeated, starts=(0,) * x.type.rank, sizes=x.shape)


def _per_line(b: FoldingBuilder, parameter: Value, matrix: Value, summed: int) -> Any:
    """A scale or a zero point of a matrix, which may not vary along the axis that the product sums."""
    if size_of(parameter) == 1 or matrix.type.rank < 2:
        return _stretched(b, parameter, matrix)
    if parameter.type.rank == 1 and summed == -1:
        parameter = b.reshape(parameter, shape=(*parameter.shape, 1))
    check_stretches("a scale or zero point", parameter.shape, replaced(matrix.shape, matrix.type.rank + summed, 1))
    return parameter


def _check_scales(b: FoldingBuilder, *scales: Value) -> None:
    for scale in filter(b.is_constant, scales):
        numbers = b.array(scale, "a scale").astype(np.float64)
        if (bad := numbers[~(np.isfinite(numbers) & (numbers > 0))]).size:
            name = f' "{scale.name}"' * bool(scale.name)
            raise ModelError(f"the scale{name} holds {bad[0]}, and must be positive and finite")


def _requantized(b: FoldingBuilder, total: Value, first: Value, second: Value, scale: Value, zero: Value) -> Any:
    _check_scales(b, scale)
    first, second, scale = (b.convert(each, "float64") for each in (first, second, _stretched(b, scale, total)))
    return b.requantize(total, b.div(b.mul(first, second), scale), _stretched(b, zero, total), rounding="float32")
