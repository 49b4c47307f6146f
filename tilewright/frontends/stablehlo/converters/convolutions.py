"""Convolutions in any layout. The graph keeps channels first, and passes remove the transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.blocks import Operation
from tilewright.frontends.stablehlo.converters.products import multiplied
from tilewright.frontends.stablehlo.converters.shapes import padded, reverse
from tilewright.frontends.stablehlo.table import converter
from tilewright.frontends.symbolic.integers import is_symbolic
from tilewright.relay_like import Value


def _check_rank(operation: Operation) -> None:
    if (rank := len(operation.attributes["input_spatial_dimensions"])) > 3:
        raise UnsupportedError(f"it has {rank} spatial axes; the limit is 3")


@converter("convolution", "dynamic_conv", check=_check_rank)
def convolution(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    dynamic_padding: Value | None = None,
    *,
    input_batch_dimension: int,
    input_feature_dimension: int,
    input_spatial_dimensions: Sequence[int],
    kernel_input_feature_dimension: int,
    kernel_output_feature_dimension: int,
    kernel_spatial_dimensions: Sequence[int],
    output_batch_dimension: int,
    output_feature_dimension: int,
    output_spatial_dimensions: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Sequence[int] = (),
    padding: Array | None = None,
    lhs_dilation: Sequence[int] = (),
    rhs_dilation: Sequence[int] = (),
    window_reversal: Sequence[bool] = (),
    dtype: str,
) -> Value:
    x = b.transposed(x, (input_batch_dimension, input_feature_dimension, *input_spatial_dimensions))
    weights = b.transposed(
        weights, (kernel_output_feature_dimension, kernel_input_feature_dimension, *kernel_spatial_dimensions)
    )
    weights = reverse(b, weights, dimensions=[axis for axis, flag in enumerate(window_reversal, 2) if flag])
    if batch_group_count > 1:
        x = _batch_as_groups(b, x, batch_group_count)
    if not input_spatial_dimensions:
        x, weights = (b.reshape(each, shape=(*each.shape, 1)) for each in (x, weights))
    rank = x.type.rank - 2
    padding = b.sizes_in(dynamic_padding, "the padding") if dynamic_padding else padding
    pads = (padding if padding is not None and padding.size else np.zeros((rank, 2), int)).tolist()
    strides, spacings, dilations = (each or (1,) * rank for each in (window_strides, lhs_dilation, rhs_dilation))
    groups = feature_group_count * batch_group_count
    result = _correlate(b, x, weights, spacings, dtype, strides=strides, pads=pads, dilations=dilations, groups=groups)
    places = (output_batch_dimension, output_feature_dimension, *output_spatial_dimensions)
    return b.reordered(b.reshaped(result, shape_of(result)[: len(places)]), places)


def _batch_as_groups(b: FoldingBuilder, x: Value, groups: int) -> Any:
    batch, channels, *image = shape_of(x)
    if batch % groups:
        raise ModelError(f"a batch of {batch} cannot be divided into {groups} groups")
    parts, perm = (groups, batch // groups, channels, *image), (1, 0, *range(2, x.type.rank + 1))
    return b.regroup(x, parts, perm, (batch // groups, groups * channels, *image))


def _correlate(b: FoldingBuilder, x: Value, weights: Value, spacings: Any, dtype: str, **window: Any) -> Value:
    """`spacings` are the distances between the elements of `x`, with zeros between them."""
    (filters, depth, *kernel), pads, groups = shape_of(weights), window["pads"], window["groups"]
    if max(spacings) > 1 and max(window["strides"]) == 1 and not is_symbolic(pads):
        # That is how JAX writes a transposed convolution, which has no need to multiply the zeros.
        weights = reverse(b, weights, dimensions=range(2, x.type.rank))
        parts, perm = (groups, filters // groups, depth, *kernel), (0, 2, 1, *range(3, x.type.rank + 1))
        weights = b.regroup(weights, parts, perm, (groups * depth, filters // groups, *kernel))
        axes = zip(kernel, window["dilations"], pads)
        crops = [[(taps - 1) * step - pad for pad in pair] for taps, step, pair in axes]
        return multiplied(b, "conv_transpose", x, weights, dtype, **window | {"strides": spacings, "pads": crops})
    if max(spacings) > 1 or is_symbolic(pads) or min(map(min, pads)) < 0:
        x = padded(b, x, b.constant(0, x.dtype), [(0, 0), (0, 0), *pads], [0, 0, *[each - 1 for each in spacings]])
        window["pads"] = [(0, 0)] * len(pads)
    return multiplied(b, "conv", x, weights, dtype, **window)
