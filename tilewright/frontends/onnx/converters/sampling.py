"""Operators that read images at positions which other tensors give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.onnx.converters.windows import Window, count_windows, with_bias
from tilewright.frontends.onnx.table import Flag, Integers, converter
from tilewright.frontends.recipes.sampling import (
    Mode,
    Padding,
    Taps,
    grid_sample,
    interpolate,
    pixel_table,
    read_pixels,
)
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_integers
from tilewright.runtime.sizing import MAX_SIZE

Pooling: TypeAlias = Literal["avg", "max"]

_OldMode: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
_OLD_MODES: dict[str, Mode] = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}


@converter("GridSample", since=20)
def sample(b: FoldingBuilder, x: Value, grid: Value, *, mode: Mode, padding_mode: Padding, align_corners: Flag) -> Any:
    return grid_sample(b, x, grid, mode=mode, padding=padding_mode, align_corners=bool(align_corners), round_first=True)


@converter("GridSample", since=16)
def sample_plane(b: FoldingBuilder, *inputs: Value, mode: _OldMode, padding_mode: Padding, align_corners: Flag) -> Any:
    return sample(b, *inputs, mode=_OLD_MODES[mode], padding_mode=padding_mode, align_corners=align_corners)


@converter("DeformConv", in_float32=True)
def deform_conv(
    b: FoldingBuilder,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    placement: Window,
) -> Any:
    """The samples under each tap become channels, which a convolution of one tap then mixes."""
    kernel, window = shape_of(weights)[2:], placement.for_weights(x, weights)
    count, channels, *sizes = shape_of(x)
    outputs = [windows for windows, _ in count_windows(tuple(sizes), kernel, window)]
    rank, taps, points, images = len(kernel), math.prod(kernel), math.prod(outputs), count * offset_group
    if offset_group < 1 or channels % offset_group:
        raise ModelError(f"{channels} channels cannot be divided into {offset_group} groups of offsets")
    for name, value, each in (("offsets", offsets, rank), ("mask", mask, 1)):
        if value is not None and value.shape != (wanted := (count, offset_group * taps * each, *outputs)):
            raise ModelError(f"the {name} must have shape {list(wanted)}, not {value.type}")
    offsets, coordinates = b.reshape(offsets, shape=(images, taps, rank, points)), []
    for axis, (tap, at) in enumerate(zip(np.indices(kernel), np.indices(outputs))):
        regular = tap.reshape(-1, 1) * window["dilations"][axis] + at.reshape(-1) * window["strides"][axis]
        moved = b.take(offsets, b.constant(axis), 2)
        coordinates.append(b.add(moved, b.constant(regular - window["pads"][axis][0], moved.dtype)))
    grouped = b.reshape(x, shape=(images, channels // offset_group, *sizes))
    samples = interpolate(b, grouped, b.positions(images, 2), coordinates)
    if mask is not None:
        samples = b.mul(samples, b.reshape(mask, shape=(images, taps, points, 1)))
    columns = b.reshape(b.transpose(samples, perm=(0, 3, 1, 2)), shape=(count, channels * taps, *outputs))
    filters, depth = shape_of(weights)[:2]
    return with_bias(
        b, b.conv(columns, b.reshape(weights, shape=(filters, depth * taps, *[1] * rank)), groups=group), bias
    )


@converter("RoiAlign", in_float32=True)
def roi_align(
    b: FoldingBuilder,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    mode: Pooling,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
) -> Any:
    """As the standard's test and ONNX Runtime have it, "max" is over the weighted corners of all samples."""
    bins = to_integers("the output's size", (output_height, output_width), least=1)
    _check_boxes(x, boxes, 4)
    if images.shape != boxes.shape[:1] or not dtypes.is_integer(images.dtype):
        raise ModelError(f"the batch indices are {images.type}, and there are {boxes.shape[0]} boxes")
    centred = coordinate_transformation_mode == "half_pixel"
    starts, ends = (
        b.sub(b.mul(b.gather(boxes, b.constant(columns, "int64"), axis=1), spatial_scale), 0.5 * centred)
        for columns in ([1, 0], [3, 2])
    )
    extents = b.sub(ends, starts) if centred else b.maximum(b.sub(ends, starts), 1)
    lengths = b.div(extents, b.constant(bins, boxes.dtype))
    fixed = b.broadcast_to(b.constant(sampling_ratio, boxes.dtype), shape=lengths.shape)
    regions = [b.convert(each, x.dtype) for each in (starts, lengths, fixed if sampling_ratio > 0 else b.ceil(lengths))]
    owners = b.reshape(_checked(b, images, x), shape=images.shape)
    pooled = b.pool_regions(pixel_table(b, x), owners, *regions, sizes=x.shape[2:], bins=bins, mode=mode)
    return b.transpose(pooled, perm=(0, 3, 1, 2))


@converter("MaxRoiPool", in_float32=True)
def max_roi_pool(b: FoldingBuilder, x: Value, boxes: Value, *, pooled_shape: Integers, spatial_scale: float) -> Any:
    """The standard gives no formula, so the bins are those of Fast R-CNN. An empty one is 0."""
    bins = to_integers("pooled_shape", pooled_shape, 2, least=1)
    _check_boxes(x, boxes, 5)

    def corner(column: int) -> Any:
        at = b.mul(_column(b, boxes, column), spatial_scale)
        return b.mul(b.sign(at), b.floor(b.add(b.abs(at), 0.5)))

    firsts, counts = [], []
    for axis, size in enumerate(shape_of(x)[2:]):
        start, number = corner(2 - axis), _counting(b, bins[axis], 1 - axis, boxes.dtype)
        length = b.div(b.maximum(b.add(b.sub(corner(4 - axis), start), 1), 1), bins[axis])
        ends = b.floor(b.mul(number, length)), b.ceil(b.mul(b.add(number, 1), length))
        first, stop = (b.clamp(b.add(start, end), 0, size) for end in ends)
        firsts.append(first)
        counts.append(b.sub(stop, first))
    most, axes = _bound(b, counts), []
    for axis, (first, count) in enumerate(zip(firsts, counts)):
        steps = b.minimum(_counting(b, most, 4 - axis, boxes.dtype), b.sub(count, 1))
        axes.append(Taps(b.add(first, steps), inside=b.less(0, count)))
    pixels = read_pixels(b, x, _checked(b, _column(b, boxes, 0), x), axes)
    return b.transpose(b.reduce_max(pixels, axes=(0, 1)), perm=(0, 3, 1, 2))


def _check_boxes(x: Value, boxes: Value, columns: int) -> None:
    if x.type.rank != 4 or boxes.shape[1:] != (columns,) or not dtypes.is_float(boxes.dtype):
        raise ModelError(
            f"it needs images of 4 dimensions and boxes of {columns} floats, not {x.type} and {boxes.type}"
        )


def _column(b: FoldingBuilder, boxes: Value, column: int) -> Any:
    return b.reshape(b.take(boxes, b.constant(column), 1), shape=(boxes.shape[0], 1, 1))


def _counting(b: FoldingBuilder, count: int, trailing_axes: int, dtype: str) -> Value:
    return b.convert(b.positions(count, trailing_axes), dtype)


def _checked(b: FoldingBuilder, images: Value, x: Value) -> Any:
    """The numbers of the boxes' images, looked up so that one which `x` lacks, or a negative one, is an error."""
    numbers = b.reshape(b.convert(images, "int64"), shape=(images.shape[0], 1, 1))
    return b.gather(b.positions(shape_of(x)[0]), b.convert(numbers, "uint64"))


def _bound(b: FoldingBuilder, counts: Sequence[Value]) -> int:
    """At least every count. Where the model is compiled for each, it is a power of two, so that there are few."""
    rows, columns = (b.reduce_max(b.convert(count, "int32")) for count in counts)
    if b.is_symbolic:
        return cast(int, b.count(b.maximum(b.maximum(rows, columns), 1), MAX_SIZE, "the number of samples in a bin"))
    rest = b.sub(b.maximum(b.maximum(rows, columns), 1), 1)
    digits = b.reduce_sum(b.convert(b.less_equal(b.constant(1 << np.arange(31), "int32"), rest), "int32"))
    return 1 << int(b.number(digits, "the number of samples in a bin"))


@converter("AffineGrid", in_float32=True)
def affine_grid(b: FoldingBuilder, theta: Value, size: Value, *, align_corners: Flag) -> Any:
    """The standard's own body squeezes whatever has one element, so its ranks would depend on the sizes."""
    sizes = b.integers(size, "the size")
    rank, spatial = len(sizes) - 2, sizes[2:]
    if rank not in (2, 3) or theta.shape[1:] != (rank, rank + 1) or not assume(shape_of(theta)[0] == sizes[0]):
        raise ModelError(f"{theta.type} holds no affine map for each image of {list(sizes)}")
    columns = [b.reshape(x, shape=(theta.shape[0], *[1] * rank, rank)) for x in b.split(theta, 2, [1] * (rank + 1))]
    grid = columns[-1]
    for axis, (length, column) in enumerate(zip(spatial[::-1], columns)):
        doubled = b.convert(b.add(b.mul(b.positions(length, axis + 1), 2), 1 - align_corners), theta.dtype)
        span = b.maximum(b.constant(length - align_corners, theta.dtype), 1)
        grid = b.add(grid, b.mul(b.sub(b.div(doubled, span), 1), column))
    return grid
