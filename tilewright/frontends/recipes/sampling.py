"""Reading images at positions that are known only at run time.

The pixels of all images are numbered through, so that a position is worked out once for all channels. One more
number stands for everything outside, which is zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.symbolic.integers import assume, is_symbolic, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_choice, check_same

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

MAX_READS = 1 << 29  # Of pixels. The position and the weight of each read are stored.
CUBIC_COEFFICIENT = -0.75


class Taps(NamedTuple):
    """What is read along one axis of the images. The parts broadcast with each other, and with those of other axes."""

    at: Value  # Whole numbers, as floats. One beyond the image reads its edge.
    weight: Value | None = None
    inside: Value | None = None  # Where this is false, the pixel reads as zero.


def pixel_table(b: FoldingBuilder, x: Value) -> Any:
    """A row for each pixel, so that a read takes its channels as whole vectors."""
    table = b.reshape(b.transpose(x, perm=(0, *range(2, x.type.rank), 1)), shape=(_pixels(x), shape_of(x)[1]))
    return b.pad(table, pads=((0, 1), (0, 0)))


def _pixels(x: Value) -> int:
    count, _, *sizes = shape_of(x)
    if not all(assume(size > 0) for size in sizes):
        raise ModelError(f"the images of {x.type} have no pixels to sample")
    return count * math.prod(sizes)


def read_pixels(b: FoldingBuilder, x: Value, image: Value, axes: Sequence[Taps]) -> Any:
    """The pixels of the images number `image` of `x`, which must exist. The channels are the last axis.

    With weights, they are summed along the first axes, one for each axis of the images.
    """
    (_, channels, *sizes), rows = shape_of(x), _pixels(x)
    dtype = "int32" if not is_symbolic(rows) and rows < 1 << 31 else "int64"
    row = b.convert(image, dtype)
    for taps, size in zip(axes, sizes, strict=True):
        row = b.add(b.mul(row, size), b.clamp(b.convert(taps.at, dtype), 0, size - 1))
    if tests := [taps.inside for taps in axes if taps.inside is not None]:
        row = b.where(reduce(b.logical_and, tests), row, rows)
    if not assume(size_of(row) <= MAX_READS):
        raise UnsupportedError(f"it would read {size_of(row)} pixels; the limit is {MAX_READS}")
    row = b.convert(row, f"u{dtype}")
    if not (weights := [taps.weight for taps in axes if taps.weight is not None]):
        return b.gather(pixel_table(b, x), row)
    weight = b.broadcast_to(b.convert(reduce(b.mul, weights), x.dtype), shape=row.shape)
    around, points = shape_of(row)[: len(axes)], shape_of(row)[len(axes) :]
    flat = math.prod(around), math.prod(points)
    if not assume(rows > 0):
        return b.broadcast_to(b.constant(0, x.dtype), shape=(*points, channels))
    planes = b.reshape(b.transpose(x, perm=(1, 0, *range(2, x.type.rank))), shape=(channels, rows))
    mixed = b.mix_columns(planes, b.reshape(row, shape=flat), b.reshape(weight, shape=flat))
    return b.transpose(b.reshape(mixed, shape=(channels, *points)), perm=(*range(1, len(points) + 1), 0))


def interpolate(
    b: FoldingBuilder,
    x: Value,
    image: Value,
    coordinates: Sequence[Value],
    mode: Mode = "linear",
    padding: Padding = "zeros",
    align_corners: bool = False,
) -> Any:
    """`x` at coordinates in pixels, one tensor of them for each spatial axis, all of one rank. The channels come last.

    `align_corners` says that reflection is about the centres of the outermost pixels, and not about their edges.
    """
    axes = []
    for axis, (at, size) in enumerate(zip(coordinates, shape_of(x)[2:], strict=True)):
        if padding != "reflection":
            at = b.clamp(at, -3, size + 2)  # No tap reaches the image from further away.
        taps = _neighbours(b, at, mode, at.type.rank + len(coordinates) - 1 - axis)
        if padding == "zeros":
            taps = taps._replace(inside=b.logical_and(b.less_equal(0, taps.at), b.less(taps.at, size)))
        elif padding == "reflection":
            taps = taps._replace(at=_reflected(b, taps.at, size, align_corners))
        axes.append(taps)
    return read_pixels(b, x, image, axes)


def grid_sample(
    b: FoldingBuilder,
    x: Value,
    grid: Value,
    *,
    mode: Mode = "linear",
    padding: Padding = "zeros",
    align_corners: bool = False,
    round_first: bool = False,
) -> Any:
    """As PyTorch's `grid_sample`, for any number of spatial axes.

    With `round_first`, the nearest pixel is found before it is reflected, as in ONNX. That shows only in ties.
    """
    check_choice("the mode", mode, ("nearest", "linear", "cubic"))
    check_choice("the padding", padding, ("zeros", "border", "reflection"))
    rank = x.type.rank - 2
    complaint = f"the grid {grid.type} does not hold a point of {x.type} for each result"
    if rank < 1 or grid.type.rank != rank + 2:
        raise ModelError(complaint)
    check_same((grid.shape[0], grid.shape[-1]), (x.shape[0], rank), complaint)
    if not dtypes.is_float(grid.dtype):
        raise ModelError(f"the grid is {grid.dtype}, and must be floats")
    (count, channels, *sizes), outputs = shape_of(x), shape_of(grid)[1:-1]
    wide = "float32" if x.dtype == "float32" or dtypes.BITS[x.dtype] <= 16 else "float64"
    grid = b.convert(grid, "float64" if grid.dtype == "float64" else wide)
    grid = b.reshape(grid, shape=(count, math.prod(outputs), rank))
    coordinates = []
    for axis, size in enumerate(sizes):
        unit = b.add(b.take(grid, b.constant(rank - 1 - axis), 2), 1)
        at = b.mul(unit, b.mul(b.constant(size - align_corners, unit.dtype), 0.5))
        at = at if align_corners else b.sub(at, 0.5)
        mirrors = (mode, padding, round_first) == ("nearest", "reflection", False)
        coordinates.append(_reflected(b, at, size, align_corners) if mirrors else at)
    source = x if mode == "nearest" else b.convert(x, wide)
    pixels = b.convert(
        interpolate(b, source, b.positions(count, 1), coordinates, mode, padding, align_corners), x.dtype
    )
    return b.reshape(b.transpose(pixels, perm=(0, 2, 1)), shape=(count, channels, *outputs))


def _neighbours(b: FoldingBuilder, at: Value, mode: Mode, trailing_axes: int) -> Taps:
    """The pixels around `at`, along a new axis that has so many after it."""
    if mode == "nearest":
        return Taps(b.round(at))
    steps = np.arange(2) if mode == "linear" else np.arange(-1, 3)
    offsets, low = b.constant(steps.reshape(-1, *[1] * trailing_axes), at.dtype), b.floor(at)
    distance = b.abs(b.sub(b.sub(at, low), offsets))
    if mode == "linear":
        return Taps(b.add(low, offsets), b.sub(1, distance))
    a, square = CUBIC_COEFFICIENT, b.mul(distance, distance)
    near = b.add(b.mul(b.sub(b.mul(distance, a + 2), a + 3), square), 1)
    rest = b.sub(distance, 2)
    far = b.mul(b.mul(b.sub(distance, 1), a), b.mul(rest, rest))
    return Taps(b.add(low, offsets), b.where(b.less(distance, 1), near, far))


def _reflected(b: FoldingBuilder, at: Value, size: int, align_corners: bool) -> Any:
    margin, period = (0, most(2 * size - 2, 1)) if align_corners else (0.5, 2 * size)
    distance = b.abs(b.add(at, margin))
    phase = b.sub(distance, b.mul(b.floor(b.div(distance, period)), period))
    return b.sub(b.minimum(phase, b.sub(period, phase)), margin)
