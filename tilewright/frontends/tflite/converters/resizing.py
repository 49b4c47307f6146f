"""Resizing. TFLite works out its coordinates in float32, or in fixed point, and ties fall as they do there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.resampling import blend, pick
from tilewright.frontends.symbolic.integers import assume
from tilewright.frontends.tflite.converters.windows import channels_first, channels_last
from tilewright.frontends.tflite.fixed_point_graph import halved
from tilewright.frontends.tflite.operands import Operand
from tilewright.frontends.tflite.table import WITH_INT16, converter, quantized_converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_choice

MAX_SIZE = 1 << 20
UNIT_BITS = 10
UNIT = 1 << UNIT_BITS  # One element, in the coordinates of the kernel for integers.


def _axes(b: FoldingBuilder, x: Value, size: Value) -> list[tuple[int, int, int]]:
    """Each spatial axis of an image whose channels are first, with its old size and its new one."""
    sizes = b.integers(size, "the size")
    is_filled = all(assume(length >= 1) for length in (*sizes, *shape_of(x)[2:]))
    if len(sizes) != 2 or not is_filled or not all(assume(length <= MAX_SIZE) for length in sizes):
        raise ModelError(f"an image of {list(x.shape[2:])} cannot be resized to {list(sizes)}")
    return list(zip((2, 3), shape_of(x)[2:], sizes))


@dataclass(frozen=True)
class _Alignment(AttributeGroup):
    align_corners: bool = False
    half_pixel_centers: bool = False

    def spans(self, b: FoldingBuilder, old: int, new: int) -> list[Value]:
        """Lengths in the input and in the result that cover the same part of the image."""
        lengths = [b.constant(length, "int64") for length in (old, new)]
        return [b.sub(x, b.convert(b.less(1, lengths[1]), "int64")) for x in lengths] if self.align_corners else lengths

    def centres(self, b: FoldingBuilder, old: int, new: int) -> Any:
        step = b.div(*[b.convert(x, "float32") for x in self.spans(b, old, new)])
        return b.mul(b.add(b.convert(b.positions(new), "float32"), 0.5 * self.half_pixel_centers), step)


def _neighbours(b: FoldingBuilder, at: Value, low: Value, high: Value, old: int, unit: int = 1) -> tuple[Value, Value]:
    """The two elements around each coordinate, and their weights, which add up to `unit`."""
    share = b.sub(at, b.mul(b.clamp(low, 0, old - 1), unit))
    return b.stack([low, high], 1), b.stack([b.sub(unit, share), share], 1)


@converter("RESIZE_NEAREST_NEIGHBOR", quantized="stored")
def resize_nearest(b: FoldingBuilder, x: Value, size: Value, *, alignment: _Alignment) -> Any:
    x = channels_first(b, x)
    for axis, old, new in _axes(b, x, size):
        at = b.convert(alignment.centres(b, old, new), "float64")
        x = pick(b, x, axis, b.floor(b.add(at, 0.5 * alignment.align_corners)))
    return channels_last(b, x)


@converter("RESIZE_BILINEAR")
def resize_bilinear(b: FoldingBuilder, x: Value, size: Value, *, alignment: _Alignment) -> Any:
    check_choice("the dtype of an input with no scale", x.dtype, ("float32",))
    if alignment.align_corners and alignment.half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers contradict each other")
    x = channels_first(b, x)
    for axis, old, new in reversed(_axes(b, x, size)):
        at = b.sub(alignment.centres(b, old, new), 0.5 * alignment.half_pixel_centers)
        x = blend(b, x, axis, *_neighbours(b, at, b.floor(at), b.ceil(at), old))
    return channels_last(b, x)


@quantized_converter("RESIZE_BILINEAR", exact=False, dtypes=WITH_INT16)
def quantized_resize_bilinear(b: FoldingBuilder, x: Operand, size: Operand, *, alignment: _Alignment) -> Any:
    """The kernel for int8 and int16 is in fixed point, and is matched exactly. That for uint8 is in float."""
    dtype = x.value.dtype
    if dtype == "uint8":
        reals = resize_bilinear(b, b.convert(x.value, "float32"), size.value, alignment=alignment)
        return b.convert(b.add(reals, 0.5), dtype)
    image = b.convert(channels_first(b, x.value), "int64" if dtype == "int16" else "int32")
    for axis, old, new in reversed(_axes(b, image, size.value)):
        source, result = alignment.spans(b, old, new)
        step = b.div(b.add(b.mul(source, UNIT), b.div(result, 2)), result)
        first = b.mul(b.sub(b.div(step, 2), UNIT // 2), int(alignment.half_pixel_centers))
        at = b.add(b.mul(b.positions(new), step), first)
        image = blend(b, image, axis, *_neighbours(b, at, b.div(at, UNIT), b.div(b.add(at, UNIT - 1), UNIT), old, UNIT))
    if dtype == "int16":
        return channels_last(b, b.convert(halved(b, image, 2 * UNIT_BITS), dtype))
    return channels_last(b, b.requantize(image, np.float64(UNIT**-2), np.zeros((), dtype), rounding="once"))
