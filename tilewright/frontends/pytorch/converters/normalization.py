"""Softmax and the normalisation layers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten, axis_of, with_an_axis
from tilewright.frontends.pytorch.converters.training import updates_statistics
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.formulas import mean_and_inverse_deviation
from tilewright.relay_like import Value


def _softmax(op: str, b: FoldingBuilder, x: Value, dim: int, widening: Any, *, result_dtype: str) -> Any:
    """`widening` is a dtype, or a flag for float32, and shows in `result_dtype`."""
    return b.reshaped(b.call(op, with_an_axis(b, b.convert(x, result_dtype)), axis=axis_of(x, dim)), x.shape)


for _op in ("softmax", "log_softmax"):
    converter(*aten(f"{_op}.int", f"_{_op}"))(partial(_softmax, _op))


@converter(*aten("_safe_softmax"))
def safe_softmax(b: FoldingBuilder, x: Value, dim: int, dtype: Any, *, result_dtype: str) -> Any:
    """A row of nothing but minus infinity gives zeros."""
    is_empty = b.equal(b.reduce_max(x, axes=(dim,), keepdims=True), -math.inf)
    return b.where(is_empty, 0.0, _softmax("softmax", b, x, dim, dtype, result_dtype=result_dtype))


def _affine(b: FoldingBuilder, x: Value, scale: Value | None, bias: Value | None, shape: Integers) -> list[Value]:
    """The scale and the bias in the given shape, or numbers that change nothing."""
    pairs = ((scale, 1.0), (bias, 0.0))
    return [
        b.constant(n, x.dtype) if each is None else b.reshaped(b.convert(each, x.dtype), shape) for each, n in pairs
    ]


@converter(*aten("layer_norm"), in_float32=True)
def layer_norm(
    b: FoldingBuilder, x: Value, shape: Integers, scale: Any, bias: Any, eps: float, cudnn_enable: bool = False
) -> Any:
    return b.layer_norm(x, *_affine(b, x, scale, bias, shape), axis=x.type.rank - len(shape), epsilon=eps)


@converter(*aten("native_layer_norm"), in_float32=True)
def native_layer_norm(b: FoldingBuilder, x: Value, shape: Integers, scale: Any, bias: Any, eps: float) -> Any:
    return layer_norm(b, x, shape, scale, bias, eps), *mean_and_inverse_deviation(
        b, x, tuple(range(-len(shape), 0)), eps
    )


@converter(*aten("rms_norm"), in_float32=True)
def rms_norm(b: FoldingBuilder, x: Value, shape: Integers, scale: Value | None, eps: float | None) -> Any:
    epsilon = float(np.finfo(x.dtype).eps) if eps is None else eps
    return b.rms_norm(x, _affine(b, x, scale, None, shape)[0], axis=x.type.rank - len(shape), epsilon=epsilon)


converter(*aten("_fused_rms_norm"), in_float32=True)(lambda b, *operands: (rms_norm(b, *operands), None))


@converter(*aten("group_norm"), in_float32=True)
def group_norm(
    b: FoldingBuilder, x: Value, groups: int, scale: Any, bias: Any, eps: float, cudnn_enabled: bool = False
) -> Any:
    grouped = _grouped(b, x, groups)
    affine = _affine(b, x, scale, bias, (*shape_of(grouped)[1:3], 1))
    return b.reshaped(b.layer_norm(grouped, *affine, axis=2, epsilon=eps), x.shape)


@converter(*aten("native_group_norm"), in_float32=True)
def native_group_norm(
    b: FoldingBuilder, x: Value, scale: Any, bias: Any, count: int, channels: int, pixels: int, groups: int, eps: float
) -> Any:
    images = b.reshaped(x, (count, channels, pixels)) if x.shape[:2] != (count, channels) else x
    measured = mean_and_inverse_deviation(b, _grouped(b, images, groups), (2, 3), eps)
    statistics = [b.reshape(each, shape=(count, groups)) for each in measured]
    return b.reshaped(group_norm(b, images, groups, scale, bias, eps), x.shape), *statistics


def _grouped(b: FoldingBuilder, x: Value, groups: int) -> Any:
    count, channels, *sizes = shape_of(x)
    if groups < 1 or channels % groups:
        raise ModelError(f"{channels} channels cannot be divided into {groups} groups")
    return b.reshaped(x, (count, groups, channels // groups, math.prod(sizes)))


@converter(
    *aten("native_batch_norm", "_native_batch_norm_legit.default|no_stats", "_native_batch_norm_legit_no_training"),
    in_float32=True,
    unless=updates_statistics,
)
def native_batch_norm(
    b: FoldingBuilder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    momentum: float,
    eps: float,
) -> Any:
    """A layer that keeps no statistics measures the batch, even in inference."""
    channels = shape_of(x)[1]
    if running_mean is None or running_var is None:
        mean, inverse = mean_and_inverse_deviation(b, x, (0, *range(2, x.type.rank)), eps)
        gain, shift = _affine(b, x, scale, bias, shape_of(mean)[1:])
        result = b.add(b.mul(b.mul(b.sub(x, mean), inverse), gain), shift)
        return result, b.reshaped(mean, (channels,)), b.reshaped(inverse, (channels,))
    scale, bias = scale or b.constant(np.ones(channels), x.dtype), bias or b.constant(np.zeros(channels), x.dtype)
    nothing = b.constant([], x.dtype)
    return b.batch_norm(x, scale, bias, running_mean, running_var, epsilon=eps), nothing, nothing


@converter(*aten("batch_norm"), in_float32=True, unless=updates_statistics)
def batch_norm(b: FoldingBuilder, x: Value, scale: Any, bias: Any, mean: Any, var: Any, *rest: Any, eps: float) -> Any:
    """The rest are the mode, which the statistics imply, the momentum, and a switch for cuDNN."""
    return native_batch_norm(b, x, scale, bias, running_mean=mean, running_var=var, momentum=0, eps=eps)[0]


@converter(*aten("instance_norm"), in_float32=True, unless=updates_statistics)
def instance_norm(b: FoldingBuilder, x: Value, scale: Any, bias: Any, mean: Any, *rest: Any, eps: float) -> Any:
    if mean is not None:
        return batch_norm(b, x, scale, bias, mean, *rest, eps=eps)
    return group_norm(b, x, shape_of(x)[1], scale, bias, eps)
