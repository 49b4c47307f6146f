"""Matrix products, and what they share with convolutions: the bias, and the way back from int32 to bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.problems import blame
from tilewright.frontends.tflite.hybrid import to_bytes
from tilewright.frontends.tflite.operands import (
    Grid,
    Operand,
    in_blocks,
    quantization_of,
    ratio,
    requantized,
    saturated,
)
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.frontends.tflite.wide_products import check_symmetric, nearest, wide_requantized, wide_sums
from tilewright.relay_like import Value


def with_bias(b: FoldingBuilder, x: Value, bias: Value | None, trailing_axes: int = 0) -> Any:
    if bias is None:
        return x
    channels = shape_of(x)[-1 - trailing_axes]
    if size_of(bias) != channels:
        raise ModelError(f"the bias is {bias.type}, and there are {channels} channels")
    return b.add(x, b.reshape(bias, shape=(channels, *[1] * trailing_axes)))


def with_wide_bias(b: FoldingBuilder, sums: Value, bias: Operand | None, trailing_axes: int = 0) -> Any:
    value = bias_of(bias)
    return with_bias(b, sums, value and b.convert(value, "int64"), trailing_axes)


def bias_of(bias: Operand | None) -> Value | None:
    """The scale of an integer bias is by definition that of the sums."""
    if bias and bias.tensor.quantization:
        with blame(f'the tensor "{bias.tensor.name}"'):
            bias.tensor.quantization.check_scales()
    return bias.value if bias else None


def per_channel(weights: Operand, axis: int, trailing_axes: int = 0) -> tuple[Array, list[Array]]:
    """The scales of weights whose channels lie along `axis`, and their zero point unless that is 0."""
    found = quantization_of(weights.tensor)
    if not found.scale.ndim:
        return found.scale, [found.zero] if found.zero else []
    if found.scale.ndim != weights.value.type.rank or found.scale.shape[axis] != found.scale.size or found.zero.any():
        raise UnsupportedError(
            f'the scales of "{weights.tensor.name}" must be for its output channels, with zero points of 0'
        )
    return found.scale.reshape(-1, *[1] * trailing_axes), []


def _rows(b: FoldingBuilder, x: Value, weights: Value, keep_num_dims: bool) -> tuple[Any, Any]:
    """The two factors of a fully connected layer."""
    depth = shape_of(weights)[1] if weights.type.rank == 2 else 0
    if not depth or size_of(x) % depth or (keep_num_dims and x.shape[-1:] != (depth,)):
        raise ModelError(f"{x.type} cannot be multiplied by the weights {weights.type}")
    return x if keep_num_dims else b.reshape(x, shape=(size_of(x) // depth, depth)), b.transpose(weights, perm=(1, 0))


@converter("FULLY_CONNECTED")
def fully_connected(
    b: FoldingBuilder, x: Value, weights: Value, bias: Value | None = None, *, keep_num_dims: bool = False
) -> Any:
    return with_bias(b, b.matmul(*_rows(b, x, weights, keep_num_dims)), bias)


def hybrid_matmul(b: FoldingBuilder, x: Value, weights: Value, scales: Array, asymmetric: bool) -> Any:
    rows = to_bytes(b, x, (-1,), asymmetric=asymmetric)
    return rows.scaled(b, b.integer_matmul(rows.values, weights, rows.zero), scales)


@quantized_converter("FULLY_CONNECTED", hybrid=True, dtypes=WITH_INT16)
def quantized_fully_connected(
    b: FoldingBuilder,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    output: Grid | None,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Any:
    factors = _rows(b, x.value, weights.value, keep_num_dims)
    if output is None and (matrix := in_blocks(weights)):
        rows = to_bytes(b, factors[0], (-1,), asymmetric=True)  # Whatever the option says.
        return with_bias(b, b.mul(matrix.multiply(b, rows.steps(b)), rows.scale), bias_of(bias))
    scales, zero = per_channel(weights, 0)
    if output is None:
        return with_bias(b, hybrid_matmul(b, *factors, scales, asymmetric_quantize_inputs), bias_of(bias))
    if x.value.dtype == "int16":
        check_symmetric(x.grid, output)
        if weights.value.dtype == "int16":
            sums = b.matmul(*[b.convert(factor, "int64") for factor in factors])
        else:
            sums = wide_sums(
                b, factors[0], shape_of(factors[1])[0], lambda part, own: b.integer_matmul(part, factors[1], own, *zero)
            )
        steps = b.mul(b.convert(with_wide_bias(b, sums, bias), "float64"), ratio([x.grid.scale, scales], output.scale))
        return saturated(b, nearest(b, steps), output)
    sums = with_bias(b, b.integer_matmul(*factors, x.grid.zero_point, *zero), bias_of(bias))
    return requantized(b, sums, [x.grid.scale, scales], output, "once")


def _adjoint(b: FoldingBuilder, x: Value, wanted: bool) -> Any:
    if x.type.rank < 2:
        raise ModelError(f"{x.type} is not a matrix")
    return b.transpose_matrices(x) if wanted else x


@converter("BATCH_MATMUL")
def batch_matmul(b: FoldingBuilder, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False) -> Any:
    return b.matmul(_adjoint(b, x, adj_x), _adjoint(b, y, adj_y))


@quantized_converter("BATCH_MATMUL", hybrid=True, dtypes=WITH_INT16)
def quantized_batch_matmul(
    b: FoldingBuilder,
    x: Operand,
    y: Operand,
    *,
    output: Grid | None,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Any:
    factors = _adjoint(b, x.value, adj_x), _adjoint(b, y.value, adj_y)
    if output is None:
        return hybrid_matmul(b, *factors, np.asarray(y.grid.scale), asymmetric_quantize_inputs)
    if x.value.dtype == "int16":
        check_symmetric(x.grid, y.grid, output)
        sums = b.matmul(*[b.convert(factor, "int64") for factor in factors])
        return wide_requantized(b, sums, [x.grid.scale, y.grid.scale], output)
    sums = b.integer_matmul(*factors, x.grid.zero_point, *[y.grid.zero_point] * bool(y.grid.zero))
    return requantized(b, sums, [x.grid.scale, y.grid.scale], output)
