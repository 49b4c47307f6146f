"""Softmax and the normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import at_least_float32
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.reductions import channels_of, position_of
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.recipes.formulas import Formula, mean_and_inverse_deviation, root_mean_square
from tilewright.relay_like import Value
from tilewright.relay_like.ops.broadcasting import check_stretches
from tilewright.relay_like.ops.checks import to_axes, to_axis


def _hardmax(b: FoldingBuilder, x: Value, axis: int) -> Any:
    winner = position_of("reduce_max", b, x, axis=axis, keepdims=1)
    return b.convert(b.equal(b.positions(shape_of(x)[axis], x.type.rank - 1 - axis), winner), x.dtype)


_NORMALIZERS: dict[str, Formula] = {
    "Softmax": lambda b, x, axis: b.softmax(x, axis=axis),
    "LogSoftmax": lambda b, x, axis: b.log_softmax(x, axis=axis),
    "Hardmax": _hardmax,
}


def _over_trailing_axes(normalize: Formula, b: FoldingBuilder, x: Value, *, axis: int) -> Any:
    """Before opset 13, `axis` and all axes after it are normalised as one."""
    axis = to_axis(axis, x.type.rank)
    if axis == x.type.rank - 1:
        return normalize(b, x, axis)
    rows = b.reshape(x, shape=(*x.shape[:axis], math.prod(shape_of(x)[axis:])))
    return b.reshape(normalize(b, rows, axis), shape=x.shape)


def _over_one_axis(normalize: Formula, b: FoldingBuilder, x: Value, *, axis: int) -> Any:
    return normalize(b, x, to_axis(axis, x.type.rank))


for _op, _normalizer in _NORMALIZERS.items():
    converter(_op)(partial(_over_trailing_axes, _normalizer))
    converter(_op, since=13)(partial(_over_one_axis, _normalizer))


@converter("BatchNormalization")
def batch_norm_by_outputs(
    b: FoldingBuilder, *inputs: Value, epsilon: float, momentum: float, spatial: Flag = 1, output_count: int
) -> Any:
    """In these opsets, asking for the statistics is what selects training, even if nothing reads them."""
    if output_count > 1:
        raise UnsupportedError("training mode has outputs that are undefined before opset 14; export for inference")
    x, *parameters = inputs
    if spatial:
        return _batch_norm(b, x, parameters, epsilon)
    features = channels_of(x) * math.prod(shape_of(x)[2:])
    vectors = [b.reshape(each, shape=(features,)) for each in parameters]
    return b.reshape(_batch_norm(b, b.reshape(x, shape=(x.shape[0], features)), vectors, epsilon), shape=x.shape)


@converter("BatchNormalization", since=14)
def batch_norm(
    b: FoldingBuilder, *inputs: Value, epsilon: float, momentum: float, training_mode: Flag, output_count: int
) -> Any:
    x, *parameters = inputs
    if not training_mode:
        if output_count > 1:
            raise ModelError("it has the running statistics as outputs, which only training mode computes")
        return _batch_norm(b, x, parameters, epsilon)
    wide, axes = at_least_float32(b, x), (0, *range(2, x.type.rank))
    mean = b.reduce_mean(wide, axes=axes)
    centred = b.sub(wide, b.reshape(mean, shape=(channels_of(x), *[1] * (x.type.rank - 2))))
    current = mean, b.reduce_mean(b.mul(centred, centred), axes=axes)
    results = [_batch_norm(b, x, (*parameters[:2], *current), epsilon)]
    for old, new in zip(parameters[2:], current):
        if old.shape != new.shape:
            raise ModelError(f"the statistics are {old.type}, and the input has {channels_of(x)} channels")
        running = b.add(b.mul(b.convert(old, new.dtype), momentum), b.mul(new, 1 - momentum))
        results.append(b.convert(running, old.dtype))
    return results


def _batch_norm(b: FoldingBuilder, x: Value, parameters: Sequence[Value], epsilon: float) -> Any:
    if x.type.rank == 1:  # A vector is a batch with one channel.
        column = _batch_norm(b, b.reshape(x, shape=(*x.shape, 1)), parameters, epsilon)
        return b.reshape(column, shape=x.shape)
    inputs = [x, *parameters]
    if len(found := {each.dtype for each in inputs}) > 1 and all(map(dtypes.is_float, found)):
        inputs = [b.convert(each, "float64" if "float64" in found else "float32") for each in inputs]
    return b.convert(b.batch_norm(*inputs, epsilon=epsilon), x.dtype)


@converter("LayerNormalization")
def layer_norm(
    b: FoldingBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Literal[1],
    output_count: int,
) -> Any:
    axis = to_axis(axis, x.type.rank)
    result = b.layer_norm(x, scale, bias or 0.0, axis=axis, epsilon=epsilon)
    if output_count == 1:
        return result
    return result, *mean_and_inverse_deviation(b, b.convert(x, "float32"), tuple(range(axis, x.type.rank)), epsilon)


@converter("RMSNormalization")
def rms_norm(b: FoldingBuilder, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: Literal[1]) -> Any:
    check_stretches("the scale", scale.shape, x.shape)
    axes = tuple(range(to_axis(axis, x.type.rank), x.type.rank))
    wide = at_least_float32(b, x)
    return b.mul(b.convert(b.div(wide, root_mean_square(b, wide, axes, epsilon)), scale.dtype), scale)


@converter("MeanVarianceNormalization", in_float32=True)
def mean_variance_norm(b: FoldingBuilder, x: Value, *, axes: tuple[int, ...], epsilon: float = 1e-9) -> Any:
    axes = to_axes(axes, x.type.rank) or tuple(range(x.type.rank))
    centred = b.sub(x, b.reduce_mean(x, axes=axes, keepdims=True))
    return b.div(centred, b.add(root_mean_square(b, centred, axes, 0.0), epsilon))


@converter("InstanceNormalization")
def instance_norm(b: FoldingBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    shape = (channels_of(x), *[1] * (x.type.rank - 2))
    return b.layer_norm(x, b.reshape(scale, shape=shape), b.reshape(bias, shape=shape), axis=2, epsilon=epsilon)


def group_norm(
    by_channel: bool, b: FoldingBuilder, *inputs: Value, num_groups: int, epsilon: float, stash_type: Literal[1] = 1
) -> Any:
    x, *affine = inputs
    channels = channels_of(x)
    if num_groups < 1 or channels % num_groups:
        raise ModelError(f"{channels} channels cannot be divided into {num_groups} groups")
    grouped = b.reshape(x, shape=(x.shape[0], num_groups, channels // num_groups, math.prod(shape_of(x)[2:])))
    affine = [b.reshape(each, shape=(num_groups, grouped.shape[2] if by_channel else 1, 1)) for each in affine]
    return b.reshape(b.layer_norm(grouped, *affine, axis=2, epsilon=epsilon), shape=x.shape)


converter("GroupNormalization", since=18)(partial(group_norm, False))
converter("GroupNormalization", since=21)(partial(group_norm, True))


@converter("LpNormalization", in_float32=True)
def lp_norm(b: FoldingBuilder, x: Value, *, axis: int, p: Literal[1, 2]) -> Any:
    total = b.reduce_sum(b.abs(x) if p == 1 else b.mul(x, x), axes=(to_axis(axis, x.type.rank),), keepdims=True)
    return b.where(b.equal(total, 0.0), 0.0, b.div(x, total if p == 1 else b.sqrt(total)))


@converter("LRN", in_float32=True)
def local_response_norm(b: FoldingBuilder, x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Any:
    # With the channels as a spatial axis, the mean over neighbouring channels is a pool.
    channels = channels_of(x)
    squares = b.reshape(b.mul(x, x), shape=(x.shape[0], 1, channels, math.prod(shape_of(x)[2:])))
    pads = (((size - 1) // 2, size // 2), (0, 0))
    mean = b.reshape(b.average_pool(squares, kernel=(size, 1), pads=pads, count_include_pad=True), shape=x.shape)
    return b.div(x, b.pow(b.add(b.mul(mean, alpha), bias), beta))
