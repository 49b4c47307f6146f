"""Resizing. Resampling is separable, so it goes one axis at a time, by tables worked out here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from itertools import compress
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.recipes.dynamic_resizing import MAX_DENOMINATOR, resize_dynamic_axis
from tilewright.frontends.recipes.repeating import repeated
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, is_symbolic
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axes, to_tuple
from tilewright.te.index import as_index

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_unless_shrinking"]

MAX_UNROLLED_TAPS = 4
DECIMALS = 9  # Coordinates are rounded to so many before any decision, so that rounding errors never break a tie.
WHOLE_AXIS = (0.0, 1.0)

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. `scale` is not `new / old` where `new` was rounded."""

    axis: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]

    def coordinates(self, transformation: Transformation) -> Array:
        """Where in the input each element of the result lies."""
        at = np.arange(self.new, dtype=np.float64)
        centres = (at + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                return centres
            case "half_pixel_symmetric":
                return centres + (self.old - self.new / self.scale) / 2
            case "pytorch_half_pixel":
                return centres if self.new > 1 else at
            case "align_corners":
                return at * (self.old - 1) / max(self.new - 1, 1)
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return centres + 0.5
            case "tf_crop_and_resize":
                start, end = self.region
                return (start + (end - start) * (at / (self.new - 1) if self.new > 1 else at + 0.5)) * (self.old - 1)


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[Array], Array]  # Of an element at some distance.
    radius: int
    antialias: bool = False
    exclude_outside: bool = False

    def tables(self, stretch: _Stretch, coordinates: Array) -> tuple[Array, Array]:
        """For each element of the result, a row of positions in the input and a row of their weights."""
        squeeze = min(stretch.scale, 1) if self.antialias else 1
        reach = math.ceil(self.radius / squeeze)
        check_table(2 * reach * stretch.new)
        positions = np.floor(coordinates.round(DECIMALS))[:, None] + np.arange(1 - reach, reach + 1)
        weights = self.weight(np.abs(positions - coordinates[:, None]) * squeeze)
        if self.exclude_outside:
            weights = np.where((positions < 0) | (positions >= stretch.old), 0, weights)
        totals = weights.sum(axis=1, keepdims=True)
        return positions.clip(0, stretch.old - 1), weights / np.where(totals == 0, 1, totals)


def _linear(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance < 1, near, np.where(distance < 2, a * (distance - 1) * (distance - 2) ** 2, 0))


def resize(
    b: FoldingBuilder,
    x: Value,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    transformation: Transformation = "half_pixel",
    axes: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    scales: Sequence[float | None] | None = None,
    antialias: bool = False,
    rounding: Rounding = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    policy: Policy = "stretch",
    regions: Sequence[tuple[float, float]] | None = None,
    fill: float = 0.0,
) -> Value:
    """Resize `axes`, by default all, to `sizes` or by `scales`. The options mean what those of ONNX's Resize do.

    With both, the sizes give the shape, and each scale that is not None the coordinates. That is PyTorch's rule.
    Its "nearest" is `asymmetric` with `floor`, and its "nearest-exact" `tf_half_pixel_for_nn` with `floor`. Its other
    modes are `half_pixel` or `align_corners`; with antialiasing they exclude the outside, and the coefficient is -0.5.
    """
    axes = range(x.type.rank) if axes is None else to_axes(tuple(axes), x.type.rank)
    ends = [WHOLE_AXIS] * len(axes) if regions is None else [(_as_meant(lo), _as_meant(hi)) for lo, hi in regions]
    factors = (None,) * len(axes) if scales is None else to_tuple("scales", tuple(scales), len(axes))
    if not all(sizes is not None if factor is None else 0 < factor < math.inf for factor in factors):
        raise ModelError(f"the scales {list(factors)} must be positive and finite")
    wanted: Sequence[Any] = (None,) * len(axes) if sizes is None else to_tuple("sizes", tuple(sizes), len(axes))
    fixed = [not is_symbolic((x.shape[axis], new)) for axis, new in zip(axes, wanted)]
    for axis, new, by, region, is_fixed in zip(axes, wanted, factors, ends, fixed):
        changes = by not in (None, 1) or (new is not None and as_index(new) != x.shape[axis])
        is_plain = mode == "nearest" or (x.dtype in ("float32", "float64") and not (antialias or exclude_outside))
        if not is_fixed and (policy != "stretch" or region != WHOLE_AXIS or (changes and not is_plain)):
            raise NeedsFixedSizes("with these options, only axes of a fixed size can be resized")
        if not is_fixed and changes:
            method = rounding if mode == "nearest" else cubic_coefficient if mode == "cubic" else None
            x = resize_dynamic_axis(b, x, axis, new, by and _as_meant(by), transformation, method)
    axes, ends, factors = list(compress(axes, fixed)), list(compress(ends, fixed)), tuple(compress(factors, fixed))
    if sizes is None:
        stretches = _by_scales(x, axes, tuple(filter(None, factors)), ends)
    else:
        stretches = _by_sizes(x, axes, tuple(compress(wanted, fixed)), ends, policy)
        stretches = [replace(each, scale=_as_meant(by)) if by else each for each, by in zip(stretches, factors)]
    stretches = _in_order(x, stretches)

    if mode == "nearest":
        for stretch in stretches:
            x = _nearest(b, x, stretch, transformation, rounding)
    else:
        weight, radius = (_linear, 1) if mode == "linear" else (partial(_cubic, cubic_coefficient), 2)
        x = _interpolate(b, x, stretches, transformation, _Filter(weight, radius, antialias, exclude_outside))
    for stretch in stretches if transformation == "tf_crop_and_resize" else ():
        coordinates = stretch.coordinates(transformation).round(DECIMALS)
        if (outside := (coordinates < 0) | (coordinates > stretch.old - 1)).any():
            x = b.where(_along(b, x, stretch.axis, outside, "bool"), b.convert(b.constant(fill, "float32"), x.dtype), x)
    return x


def _as_meant(number: float) -> float:
    """The simple fraction that a float32 stands for, if there is one: 3 / 0.6 must be 5, and not just below it."""
    fraction = float(Fraction(number).limit_denominator(MAX_DENOMINATOR))
    return fraction if float(np.float32(fraction)) == number else number


def _by_scales(
    x: Value, axes: Sequence[int], scales: tuple[float, ...], regions: Sequence[tuple[float, float]]
) -> list[_Stretch]:
    stretches = []
    for axis, scale, (start, end) in zip(axes, map(_as_meant, scales), regions):
        old = shape_of(x)[axis]
        new = math.floor(round(old * (end - start) * scale, DECIMALS))
        stretches.append(_Stretch(axis, old, new, scale, (start, end)))
    return stretches


def _by_sizes(
    x: Value, axes: Sequence[int], sizes: tuple[int, ...], regions: Sequence[tuple[float, float]], policy: Policy
) -> list[_Stretch]:
    olds = [shape_of(x)[axis] for axis in axes]
    scales = [Fraction(new, old or 1) for new, old in zip(sizes, olds)]
    if policy != "stretch":
        common = (min if policy == "not_larger" else max)(scales)
        scales, sizes = [common] * len(axes), tuple(math.floor(common * old + Fraction(1, 2)) for old in olds)
    return list(map(_Stretch, axes, olds, sizes, map(float, scales), regions))


def _in_order(x: Value, stretches: Sequence[_Stretch]) -> list[_Stretch]:
    """Those that change something, after a check. Shrinking comes first, which leaves less for the others to do."""
    for each in stretches:
        if each.new < 0 or (each.new and not each.old):
            raise ModelError(f"axis {each.axis} of {x.type} cannot be resized to {each.new} elements")
        check_table(each.new)
    changes = [each for each in stretches if (each.new, each.scale, each.region) != (each.old, 1, WHOLE_AXIS)]
    return sorted((each for each in changes if each.old), key=lambda each: (each.new / each.old, -each.axis))


def _nearest(b: FoldingBuilder, x: Value, stretch: _Stretch, transformation: Transformation, rounding: str) -> Any:
    if stretch.new == 0:
        return b.slice_along(x, stretch.axis, 0, 0)
    if rounding == "floor_unless_shrinking":
        rounding = "ceil" if stretch.scale < 1 else "floor"
    positions = _ROUNDINGS[rounding](stretch.coordinates(transformation).round(DECIMALS))
    return pick(b, x, stretch.axis, positions.clip(0, stretch.old - 1))


def _interpolate(
    b: FoldingBuilder, x: Value, stretches: Sequence[_Stretch], transformation: Transformation, kernel: _Filter
) -> Any:
    """Integers are interpolated as floats, and then rounded and saturated."""
    dtype = x.dtype
    if dtype == "bool":
        raise ModelError("bools cannot be interpolated; the mode nearest can resize them")
    if not stretches:
        return x
    x = b.convert(x, "float32" if dtype == "float32" or dtypes.BITS[dtype] <= 16 else "float64")
    for stretch in stretches:
        if stretch.new == 0:
            x = b.slice_along(x, stretch.axis, 0, 0)
        else:
            positions, weights = kernel.tables(stretch, stretch.coordinates(transformation))
            x = blend(b, x, stretch.axis, positions, weights, ragged=kernel.antialias)
    x = b.convert(b.round(x) if dtypes.is_integer(dtype) else x, dtype)
    # Constant folding takes a much enlarged constant to be cheaper to compute than to store, which is not so here.
    if b.is_constant(x):
        with suppress(UnsupportedError):
            return b.constant(b.array(x, "the result"))
    return x


def blend(b: FoldingBuilder, x: Value, axis: int, positions: Array, weights: Array, ragged: bool = False) -> Any:
    """Element `i` along the axis becomes the sum over `k` of `weights[i, k]` times the element `positions[i, k]`.

    In `ragged` rows a weight of 0 only fills the table, so a NaN at its position must not count.
    """

    def weighted(elements: Value, by: Array) -> Any:
        terms = b.mul(elements, _along(b, x, axis, by, x.dtype))
        return b.where(_along(b, x, axis, by != 0, "bool"), terms, 0) if ragged and not by.all() else terms

    used = weights.any(axis=0) if weights.any() else slice(1)
    positions, weights = positions[:, used], weights[:, used]
    if weights.shape[1] == 1 and (weights == 1).all():
        return pick(b, x, axis, positions[:, 0])
    if weights.shape[1] <= MAX_UNROLLED_TAPS:
        return reduce(b.add, [weighted(pick(b, x, axis, at), by) for at, by in zip(positions.T, weights.T)])
    neighbours = b.gather(x, b.constant(positions, "uint32"), axis=axis)
    return b.reduce_sum(weighted(neighbours, weights), axes=(axis + 1,))


def pick(b: FoldingBuilder, x: Value, axis: int, positions: Array) -> Any:
    """The elements at `positions`: a view, which its readers absorb, if they are evenly spaced and repeated."""
    repeats = int(np.argmax(positions != positions[0])) or len(positions)
    distinct = positions[::repeats]
    first, count = int(positions[0]), len(distinct)
    step = int(distinct[1]) - first if count > 1 else 1
    if step == 0 or not np.array_equal(positions, np.repeat(first + step * np.arange(count), repeats)):
        return b.gather(x, b.constant(positions, "uint32"), axis=axis)
    if (first, count) != (0, x.shape[axis]):
        x = b.slice_along(x, axis, first, count, step)
    return x if repeats == 1 else repeated(b, x, axis, repeats)


def _along(b: FoldingBuilder, x: Value, axis: int, table: Array, dtype: str) -> Value:
    """`table` as a constant that broadcasts over the axes of `x` that follow `axis`."""
    return b.constant(table.reshape(*table.shape, *[1] * (x.type.rank - 1 - axis)), dtype)
