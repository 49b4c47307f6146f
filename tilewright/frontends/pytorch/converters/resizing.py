"""Interpolation: to another size, and at the points of a grid."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.recipes.repeating import clamped_gather, repeated
from tilewright.frontends.recipes.resizing import resize
from tilewright.frontends.recipes.sampling import Mode, Padding, grid_sample
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, is_symbolic
from tilewright.frontends.symbolic.size_fractions import on_numbers
from tilewright.relay_like import Value
from tilewright.te.index import as_index

SMALL_IMAGE = 128  # Up to this sum of a result's height and width, PyTorch resizes by another kernel.
_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")


def _sizes_and_scales(x: Value, sizes: Integers | None, given: Sequence[Any]) -> tuple[Integers, Sequence[Any]]:
    """The scales are one list in the `vec` overloads, and otherwise an argument each."""
    olds = shape_of(x)[2:]
    scales = given[0] if isinstance(given[0], list) else [given[0]] * len(olds) if len(given) == 1 else given
    for old, scale in zip(olds, scales):
        # PyTorch treats an axis in another way if its size happens to stay or to double, as with these it can.
        if is_symbolic(old) and scale and (1 < scale < 1.5 or 2 < scale < 2.5):
            raise NeedsFixedSizes(f"it enlarges a dynamic dimension by {scale}")
    return sizes or list(map(_scaled, olds, scales)), scales


def _scaled(old: int, scale: float) -> Any:
    return on_numbers("floor", math.floor, on_numbers("mul", operator.mul, old, scale))


def _nearest(offset: float, b: FoldingBuilder, x: Value, sizes: Integers | None, *given: Any) -> Any:
    """PyTorch finds the positions in the tensor's own precision, and so at times one before the exact one."""
    real: Any = np.float64 if x.dtype == "float64" else np.float32
    sizes, scales = _sizes_and_scales(x, sizes, given)
    for axis, (new, scale) in enumerate(zip(sizes, scales), 2):
        old = shape_of(x)[axis]
        if is_symbolic((old, new)):
            x = _open_nearest(offset, b, x, axis, new, scale)
            continue
        if scale and new in (old, 2 * old) and scale * old != new and _is_small(offset, sizes):
            scale = None  # That kernel copies or doubles such an axis, whatever the scale.
        step = real(1 / scale) if scale else real(old) / real(max(new, 1))
        positions = np.floor(((np.arange(new, dtype=real) + real(offset)) * step).astype(np.float32)).clip(0, old - 1)
        if np.array_equal(positions, np.arange(new) * old // max(new, 1)):
            x = resize(b, x, mode="nearest", transformation="asymmetric", rounding="floor", axes=[axis], sizes=[new])
        else:
            x = b.gather(x, b.constant(positions, "uint32"), axis=axis)
    return x


def _is_small(offset: float, sizes: Integers) -> bool:
    return not offset and len(sizes) == 2 and bool(sum(sizes) <= SMALL_IMAGE)


def _open_nearest(offset: float, b: FoldingBuilder, x: Value, axis: int, new: int, scale: float | None) -> Any:
    old, real = shape_of(x)[axis], "float64" if x.dtype == "float64" else "float32"
    for factor in (1, 2, 4, 8):  # Nothing is rounded with these.
        if as_index(new) == as_index(factor * old) and scale in (None, factor):
            return repeated(b, x, axis, factor)
    step = b.constant(1 / scale, real) if scale else b.div(b.constant(old, real), b.constant(new, real))
    positions = b.convert(b.mul(b.add(b.convert(b.positions(new), real), offset), step), "float32")
    return clamped_gather(b, x, axis, b.convert(positions, "int64"))


def _interpolate(
    mode: Mode, antialias: bool, b: FoldingBuilder, x: Value, sizes: Integers | None, align_corners: bool, *given: Any
) -> Any:
    sizes, scales = _sizes_and_scales(x, sizes, given)
    # Linear interpolation copies an axis that keeps its size, whatever the scale.
    copies = [old == as_index(new) and mode == "linear" and not antialias for old, new in zip(x.shape[2:], sizes)]
    return resize(
        b,
        x,
        mode=mode,
        transformation="align_corners" if align_corners else "half_pixel",
        axes=range(2, x.type.rank),
        sizes=sizes,
        scales=[None if align_corners or is_copy else scale for scale, is_copy in zip(scales, copies)],
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coefficient=-0.5 if antialias else -0.75,
    )


def _differs_from_the_recipe(given: Any) -> str | None:
    return "antialiasing with align_corners is not supported" if given["align_corners"] else None


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    converter(*aten(f"upsample_nearest{_rank}d.default|vec"))(partial(_nearest, 0))
    converter(*aten(f"_upsample_nearest_exact{_rank}d.default|vec"))(partial(_nearest, 0.5))
    converter(*aten(f"upsample_{_name}{_rank}d.default|vec"))(partial(_interpolate, "linear", False))
converter(*aten("upsample_bicubic2d.default|vec"))(partial(_interpolate, "cubic", False))
for _mode in ("linear", "cubic"):
    _names = aten(f"_upsample_bi{_mode}2d_aa.default|vec")
    converter(*_names, unless=_differs_from_the_recipe)(partial(_interpolate, _mode, True))


@converter(*aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"))
def sample(b: FoldingBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Any:
    if mode not in range(3) or padding not in range(3):
        raise ModelError(f"there is no interpolation mode {mode} with padding mode {padding}")
    return grid_sample(b, x, grid, mode=_MODES[mode], padding=_PADDINGS[padding], align_corners=align_corners)
