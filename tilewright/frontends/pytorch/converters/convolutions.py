"""Convolution, plain and transposed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, per_axis
from tilewright.frontends.pytorch.table import converter
from tilewright.relay_like import Value


@converter(*aten("convolution", *[f"conv{rank}d.default|padding" for rank in (1, 2, 3)]))
def convolution(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    stride: Integers,
    padding: Integers | str,
    dilation: Integers,
    groups: int,
    transposed: bool = False,
    output_padding: Integers = (0,),
) -> Any:
    kernel = shape_of(weights)[2:]
    rank, is_batched = len(kernel), x.type.rank == weights.type.rank
    window = {"strides": per_axis(stride, rank), "dilations": per_axis(dilation, rank), "groups": groups}
    images, pads = x if is_batched else b.unsqueeze(x, 0), _pads(padding, kernel, per_axis(dilation, rank))
    if transposed:
        result = b.conv_transpose(images, weights, pads=pads, output_padding=per_axis(output_padding, rank), **window)
    else:
        result = b.conv(images, weights, pads=pads, **window)
    result = result if bias is None else b.add_bias(result, bias)
    return result if is_batched else b.reshape(result, shape=result.shape[1:])


@converter(*aten("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"))
def transposed_convolution(b: FoldingBuilder, x: Value, weights: Value, bias: Value | None, *window: Any) -> Any:
    options = dict(zip(("stride", "padding", "output_padding", "groups", "dilation"), window, strict=True))
    return convolution(b, x, weights, bias, transposed=True, **options)


def _pads(padding: Integers | str, kernel: Integers, dilations: Integers) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(n, n) for n in per_axis(padding, len(kernel))]
    if padding not in ("valid", "same"):
        raise ModelError(f"the padding {padding!r} is not valid or same")
    totals = [(taps - 1) * dilation * (padding == "same") for taps, dilation in zip(kernel, dilations)]
    return [(total // 2, total - total // 2) for total in totals]


@converter(*aten("col2im"))
def fold(b: FoldingBuilder, x: Value, *window: Integers) -> Any:
    """Adding up overlapping patches is a scatter onto the padded image."""
    (*batch, depth, _), (size, kernel, dilation, padding, stride) = shape_of(x), [per_axis(each, 2) for each in window]
    axes = list(zip(size, kernel, dilation, padding, stride))
    rows, columns = (
        np.arange(taps)[:, None] * apart + np.arange(0, length + 2 * margin - (taps - 1) * apart, step)
        for length, taps, apart, margin, step in axes
    )
    height, width = (length + 2 * margin for length, _, _, margin, _ in axes)
    targets = (rows[:, None, :, None] * width + columns[None, :, None, :]).reshape(-1)
    outer = (*batch, depth // math.prod(kernel))
    patches = b.reshaped(x, (*outer, targets.size))
    image = b.zeros((*outer, height * width), x.dtype)
    indices = b.broadcast_to(b.constant(targets), shape=patches.shape)
    image = b.scatter_elements(image, indices, patches, axis=len(outer), reduction="add")
    image = b.reshape(image, shape=(*outer, height, width))
    return b.slice(image, starts=(*[0] * len(outer), *padding), sizes=(*outer, *size))
