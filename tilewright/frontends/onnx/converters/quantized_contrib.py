"""The operators that ONNX Runtime's quantiser writes in its own domain.

Most are a float operator between `dequantize` and `quantize`, and `fold_quantization` turns those into integer kernels.
The domain has no schemas here, so the defaults are in the signatures.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.converters.quantization import dequantize, matmul_integer, product_scales, quantize
from tilewright.frontends.onnx.converters.reductions import global_average_pool
from tilewright.frontends.onnx.converters.shapes import concat
from tilewright.frontends.onnx.converters.windows import Window
from tilewright.frontends.onnx.table import Flag, converter, find_converter
from tilewright.frontends.onnx.values import NarrowValue
from tilewright.frontends.recipes.formulas import prelu
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches

Input: TypeAlias = Value | None

contrib = partial(converter, domain="com.microsoft")


@contrib("QuantizeLinear")
def quantize_linear(b: FoldingBuilder, x: Input, scale: Input, zero: Input = None, *, axis: int = 1) -> Any:
    return quantize(b, given(x), given(scale), zero, axis=axis)


@contrib("DequantizeLinear")
def dequantize_linear(
    b: FoldingBuilder, x: Input | NarrowValue, scale: Input, zero: Input | NarrowValue = None, *, axis: int = 1
) -> Any:
    return dequantize(b, given(x), given(scale), zero, axis=axis)


contrib("QLinearAdd")(lambda b, *inputs: _in_floats(b, b.add, 2, *inputs))
contrib("QLinearMul")(lambda b, *inputs: _in_floats(b, b.mul, 2, *inputs))
contrib("QLinearWhere")(lambda b, condition, *inputs: _in_floats(b, partial(b.where, given(condition)), 2, *inputs))
contrib("QLinearSigmoid")(lambda b, *inputs: _in_floats(b, b.sigmoid, 1, *inputs))
contrib("QLinearLeakyRelu")(lambda b, *inputs, alpha=0.01: _in_floats(b, partial(prelu, b, slope=alpha), 1, *inputs))


@contrib("QLinearSoftmax")
def softmax(b: FoldingBuilder, *inputs: Input, opset: int, axis: int = -1) -> Any:
    """`opset` says which of the standard's two meanings of `axis` holds."""
    if type(opset) is not int or (standard := find_converter("", "Softmax", opset)) is None:
        raise ModelError(f"there is no opset {opset!r}")
    return _in_floats(b, partial(standard.function, b, axis=axis), 1, *inputs)


@contrib("QLinearConcat")
def join(b: FoldingBuilder, scale: Input, zero: Input, *inputs: Input, axis: int) -> Any:
    if not inputs or len(inputs) % 3:
        raise ModelError("each operand must come with a scale and a zero point")
    return _in_floats(b, partial(concat, b, axis=axis), len(inputs) // 3, *inputs, scale, zero)


@contrib("QLinearGlobalAveragePool")
def global_pool(b: FoldingBuilder, *inputs: Input, channels_last: Flag = 0) -> Any:
    return _in_floats(b, partial(_pooled, b, global_average_pool, channels_last), 1, *inputs)


@contrib("QLinearAveragePool")
def average_pool(
    b: FoldingBuilder,
    *inputs: Input,
    pool: Window,
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    channels_last: Flag = 0,
) -> Any:
    def average(b: FoldingBuilder, x: Value) -> Any:
        window = pool.for_pool(x, ceil_mode) | {"ceil_mode": bool(ceil_mode)}
        if ceil_mode and count_include_pad:  # Unlike AveragePool, this counts what hangs over the end as padding.
            return b.div(b.sum_pool(x, **window), math.prod(pool.kernel_shape))
        return b.average_pool(x, **window, count_include_pad=bool(count_include_pad))

    return _in_floats(b, partial(_pooled, b, average, channels_last), 1, *inputs)


@contrib("QGemm")
def gemm(
    b: FoldingBuilder,
    left: Input,
    left_scale: Input,
    left_zero: Input,
    right: Input,
    right_scale: Input,
    right_zero: Input,
    bias: Input = None,
    scale: Input = None,
    zero: Input = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Any:
    """`alpha` scales the bias too. Without a scale for it, the result is in floats."""
    left, right = given(left), given(right)
    if (left.type.rank, right.type.rank) != (2, 2):
        raise ModelError(f"{left.type} and {right.type} are not two matrices")
    left, right = (b.transpose(x, perm=(1, 0)) if turned else x for x, turned in ((left, transA), (right, transB)))
    total = matmul_integer(b, left, right, left_zero, right_zero)
    if bias:
        check_stretches("the bias", bias.shape, total.shape)
        total = b.add(total, bias)
    step = b.mul(b.mul(*product_scales(b, left, given(left_scale), right, given(right_scale))), alpha)
    product = b.dequantize(total, step, b.constant(0, "int32"))
    return quantize(b, product, given(scale), zero or b.constant(0, left.dtype)) if scale or zero else product


@contrib("MatMulIntegerToFloat")
def scaled_product(
    b: FoldingBuilder,
    x: Input,
    weights: Input,
    x_scale: Input,
    weight_scale: Input,
    x_zero: Input = None,
    weight_zero: Input = None,
    bias: Input = None,
) -> Any:
    total = b.convert(matmul_integer(b, given(x), given(weights), x_zero, weight_zero), "float32")
    factors = [b.convert(given(each), "float32") for each in (x_scale, weight_scale)]
    result = b.convert(b.mul(total, b.mul(*factors)), given(x_scale).dtype)
    return b.add(result, bias) if bias else result


@contrib("DynamicQuantizeMatMul")
def product_in_bytes(
    b: FoldingBuilder, x: Input, weights: Input, scale: Input, zero: Input = None, bias: Input = None
) -> Any:
    low, high = b.minimum(b.reduce_min(given(x)), 0.0), b.relu(b.reduce_max(x))
    step = b.where(b.equal(low, high), 1.0, b.div(b.sub(high, low), 255.0))
    offset = b.convert(b.round(b.clamp(b.div(b.neg(low), step), 0.0, 255.0)), "uint8")
    return scaled_product(b, quantize(b, given(x), step, offset), weights, step, scale, offset, zero, bias)


def _in_floats(b: FoldingBuilder, function: Callable[..., Any], count: int, *inputs: Input) -> Any:
    """The inputs are `count` operands, each with its scale and zero point, and then those two for the result."""
    if len(inputs) not in (3 * count + 1, 3 * count + 2):
        raise ModelError(f"it needs {count} operands with their scales and zero points, and those of the result")
    padded = [*inputs, None]
    reals = [dequantize(b, given(padded[n]), given(padded[n + 1]), padded[n + 2]) for n in range(0, 3 * count, 3)]
    scale, zero = padded[3 * count : 3 * count + 2]
    return quantize(b, function(*reals), given(scale), zero or b.constant(0, given(inputs[0]).dtype))


def _pooled(b: FoldingBuilder, function: Callable[..., Any], channels_last: int, x: Value) -> Any:
    if not channels_last or (rank := x.type.rank) < 3:
        return function(b, x)
    result = function(b, b.transpose(x, perm=(0, rank - 1, *range(1, rank - 1))))
    return b.transpose(result, perm=(0, *range(2, rank), 1))


def given(x: Input) -> Value:
    if x is None:
        raise ModelError("an operand or a scale is missing")
    return x
