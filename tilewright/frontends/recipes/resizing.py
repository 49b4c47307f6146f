"""Resizing. Resampling is separable, so it goes one axis at a time.

The tables of positions and weights are computed by operators, in float64. For fixed sizes they are constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.recipes.formulas import position_of
from tilewright.frontends.recipes.repeating import repeated
from tilewright.frontends.recipes.resampling import along, blend, pick
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import assume, is_symbolic
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axes, to_tuple
from tilewright.relay_like.ops.stages import replaced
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
Real: TypeAlias = float | Value  # A scalar, if it is known only when the model runs.

MAX_DENOMINATOR = 4096  # Of the fraction that a scale is taken for.
PRECISION = 1e9  # Coordinates are rounded to its reciprocal before any decision, so that errors never break a tie.
WHOLE_AXIS = (0.0, 1.0)


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. `scale` is not `new / old` where `new` was rounded."""

    axis: int
    old: int
    new: int
    scale: Real
    region: tuple[Real, Real] = WHOLE_AXIS

    @property
    def is_fixed(self) -> bool:
        return not is_symbolic((self.old, self.new))

    @property
    def changes(self) -> bool:
        return as_index(self.new) != as_index(self.old) or (self.scale, *self.region) != (1, *WHOLE_AXIS)

    def coordinates(self, b: FoldingBuilder, transformation: Transformation) -> Any:
        """Where in the input each element of the result lies."""
        at, (old, new, scale) = b.convert(b.positions(self.new), "float64"), _reals(b, self.old, self.new, self.scale)
        centres = b.sub(b.div(b.add(at, 0.5), scale), 0.5)
        match transformation:
            case "half_pixel":
                return centres
            case "half_pixel_symmetric":
                return b.add(centres, b.div(b.sub(old, b.div(new, scale)), 2))
            case "pytorch_half_pixel":
                return b.where(b.less(1, new), centres, at)
            case "align_corners":
                return b.div(b.mul(at, b.sub(old, 1)), b.maximum(b.sub(new, 1), 1))
            case "asymmetric":
                return b.div(at, scale)
            case "tf_half_pixel_for_nn":
                return b.add(centres, 0.5)
            case "tf_crop_and_resize":
                start, end = _reals(b, *self.region)
                share = b.where(b.less(1, new), b.div(at, b.maximum(b.sub(new, 1), 1)), 0.5)
                return b.mul(b.add(start, b.mul(b.sub(end, start), share)), b.sub(old, 1))


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[FoldingBuilder, Value], Any]  # Of an element at some distance.
    radius: int
    antialias: bool = False
    exclude_outside: bool = False

    def apply(self, b: FoldingBuilder, x: Value, stretch: _Stretch, transformation: Transformation) -> Any:
        squeeze = b.minimum(*_reals(b, stretch.scale if self.antialias else 1, 1))
        reach = _whole(b, b.ceil(b.div(self.radius, squeeze)), "the filter's width")
        if not is_symbolic(count := 2 * reach * stretch.new):
            check_table(count)
        # A row for each element of the result.
        centres = b.unsqueeze(stretch.coordinates(b, transformation), 1)
        taps = b.convert(b.add(b.positions(2 * reach), 1 - reach), "float64")
        positions = b.add(b.floor(_rounded(b, centres)), taps)
        weights = self.weight(b, b.mul(b.abs(b.sub(positions, centres)), squeeze))
        if self.exclude_outside:
            weights = b.where(_is_inside(b, positions, stretch), weights, 0)
        if self.exclude_outside or self.antialias:
            totals = b.reduce_sum(weights, axes=(1,), keepdims=True)
            weights = b.div(weights, b.where(b.equal(totals, 0), 1, totals))
        return blend(b, x, stretch.axis, positions, weights, ragged=self.antialias)


def _linear(b: FoldingBuilder, distance: Value) -> Any:
    return b.maximum(b.sub(1, distance), 0)


def _cubic(a: float, b: FoldingBuilder, distance: Value) -> Any:
    near = b.add(b.mul(b.sub(b.mul(distance, a + 2), a + 3), b.mul(distance, distance)), 1)
    rest = b.maximum(b.sub(2, distance), 0)
    return b.where(b.less(distance, 1), near, b.mul(b.mul(b.sub(distance, 1), float(a)), b.mul(rest, rest)))


def resize(
    b: FoldingBuilder,
    x: Value,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    transformation: Transformation = "half_pixel",
    axes: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    scales: Sequence[Real | None] | None = None,
    antialias: bool = False,
    rounding: Rounding = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    policy: Policy = "stretch",
    regions: Sequence[tuple[Real, Real]] | None = None,
    fill: float = 0.0,
) -> Any:
    """Resize `axes`, by default all, to `sizes` or by `scales`. The options mean what those of ONNX's Resize do.

    With both, the sizes give the shape, and each scale that is not None the coordinates. That is PyTorch's rule.
    Its "nearest" is `asymmetric` with `floor`, and its "nearest-exact" `tf_half_pixel_for_nn` with `floor`. Its other
    modes are `half_pixel` or `align_corners`; with antialiasing they exclude the outside, and the coefficient is -0.5.
    """
    axes = range(x.type.rank) if axes is None else to_axes(tuple(axes), x.type.rank)
    factors = (None,) * len(axes) if scales is None else to_tuple("scales", tuple(scales), len(axes))
    for factor in factors:
        complaint = "the scales must be positive and finite"
        if isinstance(factor, Value):
            require(b, b.logical_and(b.less(0, factor), b.less(factor, math.inf)), complaint)
        elif sizes is None if factor is None else not 0 < factor < math.inf:
            raise ModelError(f"{complaint}, not {factor}")
    factors = tuple(factor and _as_meant(b, factor) for factor in factors)
    ends = [(_as_meant(b, start), _as_meant(b, end)) for start, end in regions or [WHOLE_AXIS] * len(axes)]
    if sizes is None:
        stretches = list(map(partial(_by_scale, b, x), axes, factors, ends))
    else:
        stretches = _by_sizes(b, x, axes, to_tuple("sizes", tuple(sizes), len(axes)), policy)
        stretches = [replace(each, scale=by or each.scale, region=to) for each, by, to in zip(stretches, factors, ends)]
    stretches = _in_order(x, stretches)

    if mode == "nearest":
        x = _each_axis(b, x, stretches, partial(_nearest, transformation=transformation, rounding=rounding))
    else:
        weight, radius = (_linear, 1) if mode == "linear" else (partial(_cubic, cubic_coefficient), 2)
        kernel = _Filter(weight, radius, antialias, exclude_outside)
        x = _interpolate(b, x, stretches, partial(kernel.apply, transformation=transformation))
    for stretch in stretches if transformation == "tf_crop_and_resize" else ():
        inside = along(b, x, stretch.axis, _is_inside(b, _rounded(b, stretch.coordinates(b, transformation)), stretch))
        if inside.data is None or not inside.data.all():
            x = b.where(inside, x, b.convert(b.constant(fill, "float32"), x.dtype))
    return x


def _reals(b: FoldingBuilder, *numbers: Any) -> list[Value]:
    return [b.convert(x, "float64") if isinstance(x, Value) else b.constant(x, "float64") for x in numbers]


def _rounded(b: FoldingBuilder, x: Value) -> Any:
    return b.div(b.round(b.mul(x, PRECISION)), PRECISION)


def _whole(b: FoldingBuilder, x: Value, what: str) -> int:
    return cast(int, b.number(b.convert(x, "int64"), what))


def _is_inside(b: FoldingBuilder, positions: Value, stretch: _Stretch) -> Any:
    return b.logical_and(b.less_equal(0, positions), b.less_equal(positions, *_reals(b, stretch.old - 1)))


def _as_meant(b: FoldingBuilder, number: Real) -> Real:
    """The simple fraction that a float32 stands for, if there is one: 3 / 0.6 must be 5, and not just below it."""
    if not isinstance(number, Value):
        fraction = float(Fraction(number).limit_denominator(MAX_DENOMINATOR))
        return fraction if float(np.float32(fraction)) == number else number
    number, denominators = b.convert(number, "float64"), np.arange(1.0, MAX_DENOMINATOR + 1)
    fractions = b.div(b.round(b.mul(number, denominators)), denominators)
    closest = b.gather(fractions, position_of(b, "reduce_min", b.abs(b.sub(fractions, number)), axis=0, keepdims=False))
    return cast(Value, b.where(b.equal(*_reals(b, b.convert(closest, "float32"), number)), closest, number))


def _by_scale(b: FoldingBuilder, x: Value, axis: int, scale: Any, region: tuple[Real, Real]) -> _Stretch:
    old = shape_of(x)[axis]
    simple = None if isinstance(scale, Value) else Fraction(scale).limit_denominator(MAX_DENOMINATOR)
    if simple and float(simple) == scale and region == WHOLE_AXIS:  # As a formula, it stays related to other sizes.
        return _Stretch(axis, old, old * simple.numerator // simple.denominator, scale)
    size, factor, start, end = _reals(b, old, scale, *region)
    new = b.floor(_rounded(b, b.mul(b.mul(size, b.sub(end, start)), factor)))
    return _Stretch(axis, old, _whole(b, new, "the new size"), scale, region)


def _by_sizes(
    b: FoldingBuilder, x: Value, axes: Sequence[int], sizes: tuple[int, ...], policy: Policy
) -> list[_Stretch]:
    olds = [shape_of(x)[axis] for axis in axes]
    scales = list(map(partial(_ratio, b), sizes, olds))
    if policy != "stretch":
        common = reduce(b.minimum if policy == "not_larger" else b.maximum, _reals(b, *scales))
        lengths = [b.floor(_rounded(b, b.add(b.mul(common, old), 0.5))) for old in _reals(b, *olds)]
        sizes = tuple(_whole(b, length, "the new size") for length in lengths)
        scales = [common if common.data is None else float(common.data)] * len(axes)
    return list(map(_Stretch, axes, olds, sizes, scales))


def _ratio(b: FoldingBuilder, new: int, old: int) -> Real:
    if not is_symbolic((new, old)):
        return new / old if old else 1.0
    if is_symbolic(old) and (factor := (as_index(new) // as_index(old)).value) and as_index(new - factor * old) == 0:
        return float(factor)
    top, bottom = _reals(b, new, old)
    return cast(Value, b.div(b.maximum(top, 1), b.maximum(bottom, 1)))


def _in_order(x: Value, stretches: Sequence[_Stretch]) -> list[_Stretch]:
    """Those that change something, after a check. Shrinking comes first, which leaves less for the others to do."""
    for each in stretches:
        complaint = f"axis {each.axis} of {x.type} cannot be resized to {each.new} elements"
        if not (assume(each.new >= 0, complaint) and assume((each.old > 0) | (each.new <= 0), complaint)):
            raise ModelError(complaint)
        if each.is_fixed:
            check_table(each.new)
    changes = [each for each in stretches if each.changes and as_index(each.old) != 0]
    return sorted(changes, key=lambda x: (as_index(x.new).typical / max(as_index(x.old).typical, 1), -x.axis))


_Method: TypeAlias = Callable[[FoldingBuilder, Value, _Stretch], Any]


def _each_axis(b: FoldingBuilder, x: Value, stretches: Sequence[_Stretch], method: _Method) -> Any:
    for stretch in stretches:
        if as_index(stretch.new) == 0:
            x = b.slice_along(x, stretch.axis, 0, 0)
        elif isinstance(stretch.scale, Value) and b.is_symbolic and not (stretch.axis and is_symbolic(stretch.old)):
            # This may well be the batch or the channels, which keep their size, and whose elements must not be mixed.
            stays = [b.equal(*_reals(b, *pair)) for pair in zip((stretch.scale, *stretch.region), (1, *WHOLE_AXIS))]
            same = partial(b.reshape_to, x, replaced(x.shape, stretch.axis, stretch.new))
            x = branch(b, reduce(b.logical_and, stays), same, partial(method, b, x, stretch))
        else:
            x = method(b, x, stretch)
    return x


def _nearest(b: FoldingBuilder, x: Value, stretch: _Stretch, transformation: Transformation, rounding: str) -> Any:
    def positions(stretch: _Stretch) -> Any:
        at = _rounded(b, stretch.coordinates(b, transformation))
        if rounding == "floor_unless_shrinking":
            return b.where(b.less(*_reals(b, stretch.scale, 1)), b.ceil(at), b.floor(at))
        if rounding.startswith("round"):
            return b.ceil(b.sub(at, 0.5)) if rounding == "round_prefer_floor" else b.floor(b.add(at, 0.5))
        return b.call(rounding, at)

    # By a whole factor the positions repeat, so a short axis shows whether each element is just copied.
    factor = 0 if isinstance(stretch.scale, Value) or stretch.is_fixed else int(stretch.scale)
    is_whole = factor == stretch.scale and as_index(stretch.new) == as_index(stretch.old * factor)
    if is_whole and transformation not in ("align_corners", "tf_crop_and_resize"):
        sample = b.array(positions(replace(stretch, old=3, new=3 * factor)), "the positions")
        if np.array_equal(sample, np.arange(3).repeat(factor)):
            return repeated(b, x, stretch.axis, factor)
    return pick(b, x, stretch.axis, positions(stretch))


def _interpolate(b: FoldingBuilder, x: Value, stretches: Sequence[_Stretch], method: _Method) -> Any:
    """Integers are interpolated as floats, and then rounded and saturated."""
    dtype = x.dtype
    if dtype == "bool":
        raise ModelError("bools cannot be interpolated; the mode nearest can resize them")
    if not stretches:
        return x
    x = b.convert(x, "float32" if dtype == "float32" or dtypes.BITS[dtype] <= 16 else "float64")
    x = _each_axis(b, x, stretches, method)
    x = b.convert(b.round(x) if dtypes.is_integer(dtype) else x, dtype)
    # Constant folding takes a much enlarged constant to be cheaper to compute than to store, which is not so here.
    if b.is_constant(x):
        with suppress(UnsupportedError):
            return b.constant(b.array(x, "the result"))
    return x
