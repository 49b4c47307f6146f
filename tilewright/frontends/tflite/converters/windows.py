"""Convolutions and pools. TFLite keeps channels last and the graph keeps them first; passes remove the transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.recipes.formulas import Formula
from tilewright.frontends.recipes.padding import same_padding
from tilewright.frontends.symbolic.integers import assume
from tilewright.frontends.tflite.converters.products import bias_of, per_channel, with_bias, with_wide_bias
from tilewright.frontends.tflite.hybrid import to_bytes
from tilewright.frontends.tflite.operands import Grid, Operand, centred, requantized
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.frontends.tflite.wide_products import check_symmetric, is_narrow, nearest, wide_requantized, wide_sums
from tilewright.relay_like import Value

MAX_REACH = 1 << 16  # Of a window, and of a stride.


def channels_first(b: FoldingBuilder, x: Value, perm: Sequence[int] = (0, 3, 1, 2)) -> Any:
    if x.type.rank != 4:
        raise ModelError(f"{x.type} needs 4 dimensions")
    return b.transpose(x, perm=perm)


def channels_last(b: FoldingBuilder, x: Value) -> Any:
    return b.transpose(x, perm=(0, 2, 3, 1))


@dataclass(frozen=True)
class _Steps(AttributeGroup):
    padding: str
    stride_h: int
    stride_w: int

    @property
    def strides(self) -> tuple[int, int]:
        return self.stride_h, self.stride_w

    def pads(self, sizes: Sequence[int], kernel: Sequence[int], dilations: Sequence[int] = (1, 1)) -> list[Any]:
        """SAME gives one window for every `stride` elements, and puts the odd element of padding last."""
        pads = []
        for size, taps, stride, dilation in zip(sizes, kernel, self.strides, dilations):
            reach = (taps - 1) * dilation + 1
            if min(taps, stride, dilation) < 1 or max(reach, stride, dilation) > MAX_REACH:
                raise ModelError(f"a window cannot have {taps} taps, the stride {stride} and the dilation {dilation}")
            total = same_padding(size, reach, stride) if self.padding == "SAME" else 0
            pads.append((total // 2, total - total // 2))
        return pads


@dataclass(frozen=True)
class _DilatedSteps(_Steps):
    dilation_h_factor: int
    dilation_w_factor: int


def _factors(b: FoldingBuilder, x: Value, weights: Value, filter_axis: int, steps: _DilatedSteps) -> tuple[Any, ...]:
    """The operands and the attributes of a convolution. Depthwise weights have their filters last, others first."""
    x, weights = channels_first(b, x), channels_first(b, weights, (filter_axis, 3 - filter_axis, 1, 2))
    channels, depth = shape_of(x)[1], shape_of(weights)[1]
    if not depth or channels % depth:
        raise ModelError(f"the input has {channels} channels, and each filter takes {depth}")
    dilations = steps.dilation_h_factor, steps.dilation_w_factor
    pads = steps.pads(shape_of(x)[2:], shape_of(weights)[2:], dilations)
    return x, weights, {"strides": steps.strides, "pads": pads, "dilations": dilations, "groups": channels // depth}


def _conv(
    filter_axis: int, b: FoldingBuilder, x: Value, weights: Value, bias: Value | None = None, *, steps: _DilatedSteps
) -> Any:
    image, filters, window = _factors(b, x, weights, filter_axis, steps)
    return channels_last(b, with_bias(b, b.conv(image, filters, **window), bias, 2))


def _quantized_conv(
    filter_axis: int,
    b: FoldingBuilder,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    output: Grid | None,
    steps: _DilatedSteps,
    quantized_bias_type: int = 0,
) -> Any:
    image, filters, window = _factors(b, x.value, weights.value, filter_axis, steps)
    scales, zero = per_channel(weights, filter_axis, 2)
    if output is not None and image.dtype == "int16":
        depth = math.prod(shape_of(filters)[1:])
        sums = wide_sums(b, image, depth, lambda part, own: b.integer_conv(part, filters, own, **window))
        return _from_wide(b, sums, bias, x.grid, scales, output, is_narrow(bias, quantized_bias_type))
    if output is not None:
        sums = b.integer_conv(image, filters, x.grid.zero_point, *zero, **window)
        return _requantized(b, sums, bias, x.grid, scales, output)
    # Only TFLite's oldest kernel, for dense filters that share one scale, gives the image no zero point.
    asymmetric = bool(filter_axis or window["groups"] > 1 or np.ptp(scales))
    found = to_bytes(b, image, (1, 2, 3), asymmetric=asymmetric)
    if size_of(found.zero) == 1:
        sums = b.integer_conv(found.values, filters, found.zero, **window)
    else:
        sums = b.conv(found.steps(b), b.convert(filters, "float32"), **window)
    return channels_last(b, with_bias(b, found.scaled(b, sums, scales), bias_of(bias), 2))


def _requantized(b: FoldingBuilder, sums: Value, bias: Operand | None, grid: Grid, scales: Array, output: Grid) -> Any:
    sums = with_bias(b, sums, bias_of(bias), 2)
    return channels_last(b, requantized(b, sums, [grid.scale, scales], output))


def _from_wide(
    b: FoldingBuilder, sums: Value, bias: Operand | None, grid: Grid, scales: Array, output: Grid, narrow: bool
) -> Any:
    check_symmetric(grid, output)
    if narrow:
        return _requantized(b, b.convert(sums, "int32"), bias, grid, scales, output)
    return channels_last(b, wide_requantized(b, with_wide_bias(b, sums, bias, 2), [grid.scale, scales], output))


for _name, _axis in (("CONV_2D", 0), ("DEPTHWISE_CONV_2D", 3)):
    converter(_name)(partial(_conv, _axis))
    quantized_converter(_name, hybrid=True, dtypes=WITH_INT16)(partial(_quantized_conv, _axis))


def _spread(b: FoldingBuilder, shape: Value, weights: Value, x: Value, steps: _Steps) -> Any:
    """The padding is that of the convolution which would take the result back to the input."""
    x, weights = channels_first(b, x), channels_first(b, weights, (3, 0, 1, 2))
    wanted, kernel = b.integers(shape, "the output shape"), shape_of(weights)[2:]
    batch, filters = x.shape[0], weights.shape[1]
    if len(wanted) != 4 or not all(assume(size > 0) for size in wanted) or wanted[::3] != (batch, filters):
        raise ModelError(f"the shape {list(wanted)} does not fit a batch of {batch} and {filters} filters")
    axes = zip(steps.pads(wanted[1:3], kernel), shape_of(x)[2:], steps.strides, kernel, wanted[1:3])
    pads = [(before, (size - 1) * step + taps - before - new) for (before, _), size, step, taps, new in axes]
    return b.conv_transpose(x, weights, strides=steps.strides, pads=pads)


@converter("TRANSPOSE_CONV")
def transpose_conv(
    b: FoldingBuilder, shape: Value, weights: Value, x: Value, bias: Value | None = None, *, steps: _Steps
) -> Any:
    return channels_last(b, with_bias(b, _spread(b, shape, weights, x, steps), bias, 2))


@converter("Convolution2DTransposeBias")
def mediapipe_transpose_conv(b: FoldingBuilder, x: Value, weights: Value, bias: Value, *, steps: _Steps) -> Any:
    """No shape is given. SAME takes off what a convolution of the input, and not of the result, would add."""
    x, weights = channels_first(b, x), channels_first(b, weights, (3, 0, 1, 2))
    pads = steps.pads(shape_of(x)[2:], shape_of(weights)[2:])
    return channels_last(b, with_bias(b, b.conv_transpose(x, weights, strides=steps.strides, pads=pads), bias, 2))


@quantized_converter("TRANSPOSE_CONV", hybrid=True, dtypes=WITH_INT16)
def quantized_transpose_conv(
    b: FoldingBuilder,
    shape: Operand,
    weights: Operand,
    x: Operand,
    bias: Operand | None = None,
    *,
    output: Grid | None,
    steps: _Steps,
    quantized_bias_type: int = 0,
) -> Any:
    scales = per_channel(weights, 0, 2)[0]
    if output is not None and x.value.dtype == "int16":
        sums = _spread(b, shape.value, b.convert(weights.value, "int64"), b.convert(x.value, "int64"), steps)
        return _from_wide(b, sums, bias, x.grid, scales, output, is_narrow(bias, quantized_bias_type))
    if output is not None:
        sums = _spread(b, shape.value, centred(b, weights), centred(b, x), steps)
        return _requantized(b, sums, bias, x.grid, scales, output)
    image = to_bytes(b, x.value, (1, 2, 3), asymmetric=True)
    sums = _spread(b, shape.value, b.convert(weights.value, "float32"), image.steps(b), steps)
    return channels_last(b, with_bias(b, image.scaled(b, sums, scales), bias_of(bias), 2))


def _pool(pool: Formula, b: FoldingBuilder, x: Value, *, steps: _Steps, filter_height: int, filter_width: int) -> Any:
    x, kernel = channels_first(b, x), (filter_height, filter_width)
    return channels_last(b, pool(b, x, kernel=kernel, strides=steps.strides, pads=steps.pads(shape_of(x)[2:], kernel)))


def _average(b: FoldingBuilder, x: Value, **window: Any) -> Any:
    if x.dtype == "int16":
        # The sums are exact. The margin is above the error of the division, and below the spacing of the quotients.
        return b.convert(nearest(b, b.average_pool(b.convert(x, "float64"), **window), 1e-10), x.dtype)
    return b.call("quantized_average_pool" if dtypes.is_integer(x.dtype) else "average_pool", x, **window)


converter("AVERAGE_POOL_2D", quantized="stored")(partial(_pool, _average))
converter("MAX_POOL_2D", quantized="stored")(partial(_pool, lambda b, x, **window: b.max_pool(x, **window)))
converter("L2_POOL_2D")(partial(_pool, lambda b, x, **window: b.sqrt(b.average_pool(b.mul(x, x), **window))))
