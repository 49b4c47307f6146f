"""Resizing. TFLite works out its coordinates in float32, or in fixed point, and ties fall as they do there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.converter import AttributeGroup
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.recipes.resizing import blend, pick
from tilewright.frontends.tflite.converters.windows import channels_first, channels_last
from tilewright.frontends.tflite.operands import Operand
from tilewright.frontends.tflite.table import converter, quantized_converter
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_choice

MAX_SIZE = 1 << 20
UNIT = 1 << 10  # One element, in the coordinates of the int8 kernel.


def _axes(b: FoldingBuilder, x: Value, size: Value) -> list[tuple[int, int, int]]:
    """Each spatial axis of an image whose channels are first, with its old size and its new one."""
    sizes = b.integers(size, "the size")
    if len(sizes) != 2 or min(*sizes, *shape_of(x)[2:]) < 1 or max(sizes) > MAX_SIZE:
        raise ModelError(f"an image of {list(x.shape[2:])} cannot be resized to {list(sizes)}")
    return list(zip((2, 3), shape_of(x)[2:], sizes))


@dataclass(frozen=True)
class _Alignment(AttributeGroup):
    align_corners: bool = False
    half_pixel_centers: bool = False

    def spans(self, old: int, new: int) -> tuple[int, int]:
        """Lengths in the input and in the result that cover the same part of the image."""
        return (old - 1, new - 1) if self.align_corners and new > 1 else (old, new)

    def centres(self, old: int, new: int) -> Any:
        step = np.divide(*self.spans(old, new), dtype=np.float32)
        return (np.arange(new, dtype=np.float32) + 0.5 * self.half_pixel_centers) * step


def _neighbours(at: Array, old: int, unit: int = 1) -> tuple[Array, Array]:
    """The two elements around each coordinate, and their weights, which add up to `unit`."""
    low, high = np.clip(at // unit, 0, old - 1), np.clip(-(-at // unit), 0, old - 1)
    share = at - low * unit
    return np.stack([low, high], axis=1).astype(np.int64), np.stack([unit - share, share], axis=1)


@converter("RESIZE_NEAREST_NEIGHBOR", quantized="stored")
def resize_nearest(b: FoldingBuilder, x: Value, size: Value, *, alignment: _Alignment) -> Any:
    x = channels_first(b, x)
    for axis, old, new in _axes(b, x, size):
        at = alignment.centres(old, new).astype(np.float64)
        x = pick(b, x, axis, np.floor(at + 0.5 * alignment.align_corners).clip(0, old - 1))
    return channels_last(b, x)


@converter("RESIZE_BILINEAR")
def resize_bilinear(b: FoldingBuilder, x: Value, size: Value, *, alignment: _Alignment) -> Any:
    check_choice("the dtype of an input with no scale", x.dtype, ("float32",))
    if alignment.align_corners and alignment.half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers contradict each other")
    x = channels_first(b, x)
    for axis, old, new in reversed(_axes(b, x, size)):
        x = blend(b, x, axis, *_neighbours(alignment.centres(old, new) - 0.5 * alignment.half_pixel_centers, old))
    return channels_last(b, x)


@quantized_converter("RESIZE_BILINEAR", exact=False)
def quantized_resize_bilinear(b: FoldingBuilder, x: Operand, size: Operand, *, alignment: _Alignment) -> Any:
    """The kernel for int8 is in fixed point, and is matched exactly. That for uint8 is in float."""
    dtype = x.value.dtype
    if dtype == "uint8":
        reals = resize_bilinear(b, b.convert(x.value, "float32"), size.value, alignment=alignment)
        return b.convert(b.add(reals, 0.5), dtype)
    image = b.convert(channels_first(b, x.value), "int32")
    for axis, old, new in reversed(_axes(b, image, size.value)):
        source, result = alignment.spans(old, new)
        step = (UNIT * source + result // 2) // result
        at = np.arange(new) * step + (step // 2 - UNIT // 2) * alignment.half_pixel_centers
        image = blend(b, image, axis, *_neighbours(at, old, UNIT))
    return channels_last(b, b.requantize(image, np.float64(UNIT**-2), np.zeros((), dtype), rounding="once"))
