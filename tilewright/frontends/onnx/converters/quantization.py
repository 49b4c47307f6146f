"""Linear quantisation, and products of quantised tensors, which are summed exactly in int32."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.onnx.converters.windows import AutoPad, Integers, conv
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced

QUANTIZED = ("int8", "uint8", "int16", "uint16")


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
    steps = b.div(b.convert(x, working), _stretched(b, b.convert(scale, working), x, axis, block_size))
    return _rounded(b, steps, zero and _stretched(b, zero, x, axis, block_size), dtype)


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
    steps = b.convert(_centred(b, x, zero and _stretched(b, zero, x, axis, block_size)), "float32")
    return b.convert(b.mul(steps, _stretched(b, b.convert(scale, "float32"), x, axis, block_size)), dtype)


@converter("MatMulInteger")
def matmul_integer(
    b: FoldingBuilder, left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None
) -> Any:
    rows = _centred(b, left, left_zero and _per_line(b, left_zero, left, -1))
    return b.matmul(rows, _centred(b, right, right_zero and _per_line(b, right_zero, right, -2)))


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
    scales = _per_line(b, left_scale, left, -1), _per_line(b, right_scale, right, -2)
    if min(left.type.rank, right.type.rank) < 2 and any(each.shape for each in scales):
        raise UnsupportedError("a product with a vector must have one scale for each operand")
    return _requantized(b, total, *scales, scale, zero)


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
    image, filters = _centred_images(b, x, weights, x_zero, weights_zero)
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "dilations": dilations}
    return conv(b, image, filters, None, auto_pad=auto_pad, group=group, **window)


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
    image, filters = _centred_images(b, x, weights, x_zero, weights_zero)
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "dilations": dilations}
    total = conv(b, image, filters, bias, auto_pad=auto_pad, group=group, **window)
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


def _centred(b: FoldingBuilder, x: Value, zero: Value | None) -> Any:
    if x.dtype not in (*QUANTIZED, "int32") or (zero and zero.dtype != x.dtype):
        raise ModelError(f"{x.type} must be integers of up to 32 bits, and its zero point of the same dtype")
    return b.convert(x, "int32") if zero is None else b.sub(b.convert(x, "int32"), b.convert(zero, "int32"))


def _centred_images(
    b: FoldingBuilder, x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None
) -> tuple[Value, Value]:
    """The padding stands for real zeros, so it is added once the zero point is gone."""
    image = _centred(b, x, x_zero and _stretched(b, x_zero, x))
    return image, _centred(b, weights, weights_zero and _stretched(b, weights_zero, weights, 0))


def _requantized(b: FoldingBuilder, total: Value, first: Value, second: Value, scale: Value, zero: Value) -> Any:
    """In float64, which holds every int32."""
    first, second, scale = (b.convert(each, "float64") for each in (first, second, _stretched(b, scale, total)))
    steps = b.mul(b.convert(total, "float64"), b.div(b.mul(first, second), scale))
    return _rounded(b, steps, _stretched(b, zero, total), zero.dtype)


def _rounded(b: FoldingBuilder, steps: Value, zero: Value | None, dtype: str) -> Value:
    """The cast saturates."""
    if dtype not in QUANTIZED or (zero and zero.dtype != dtype):
        raise ModelError(f"the result would be {dtype}, and must be like its zero point and in {', '.join(QUANTIZED)}")
    whole = b.round(b.convert(steps, "float64" if steps.dtype == "float64" else "float32"))
    return b.convert(whole if zero is None else b.add(whole, b.convert(zero, whole.dtype)), dtype)
