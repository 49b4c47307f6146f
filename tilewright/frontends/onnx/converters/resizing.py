"""Resize and Upsample."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, is_short_list, size_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.recipes.resizing import Policy, Real, Transformation, resize
from tilewright.frontends.recipes.stopping import require
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_flag, to_tuple


@converter("Upsample")
@converter("Resize", since=10)
def resize_from_the_corner(
    b: FoldingBuilder,
    x: Value,
    scales_input: Value | None = None,
    *,
    mode: Literal["nearest", "linear"],
    scales: tuple[float, ...] = (),
) -> Any:
    """These opsets name no rounding. Their node tests round down when enlarging, and up when shrinking."""
    factors = scales if scales_input is None else _floats(b, scales_input, "the scales")
    return resize(b, x, mode=mode, transformation="asymmetric", scales=factors, rounding="floor_unless_shrinking")


@converter("Resize", since=11)
def resize_(
    b: FoldingBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Transformation,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: tuple[int, ...] | None = None,
    keep_aspect_ratio_policy: Policy = "stretch",
) -> Any:
    check_flag("antialias", antialias)
    check_flag("exclude_outside", exclude_outside)
    # Before opset 13, an input is left out by passing an empty tensor.
    roi, scales, sizes = (each if each is not None and size_of(each) else None for each in (roi, scales, sizes))
    if (scales is None) == (sizes is None):
        raise ModelError("it needs either scales or sizes, and not both")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    return resize(
        b,
        x,
        mode=mode,
        transformation=coordinate_transformation_mode,
        axes=axes,
        sizes=None if sizes is None else b.integers(sizes, "the sizes"),
        scales=None if scales is None else _floats(b, scales, "the scales"),
        antialias=bool(antialias),
        rounding=nearest_mode,
        cubic_coefficient=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        policy=keep_aspect_ratio_policy,
        regions=_regions(b, roi, x.type.rank if axes is None else len(axes)) if crops else None,
        fill=extrapolation_value,
    )


def _floats(b: FoldingBuilder, value: Value, what: str) -> tuple[Real, ...]:
    if not dtypes.is_float(value.dtype) or value.type.rank != 1 or not is_short_list(value):
        raise ModelError(f"{what} must be a short list of floats, not {value.type}")
    if b.is_symbolic and not b.is_constant(value):
        # The batch and the channels tend to have constants, and so keep their sizes.
        if (node := b.producers.get(value)) and node.op == "concat":
            return tuple(number for part in node.inputs for number in _floats(b, part, what))
        return tuple(b.take(value, b.constant(n)) for n in range(size_of(value)))
    return tuple(b.array(value, what).astype(np.float64).tolist())


def _regions(b: FoldingBuilder, roi: Value | None, count: int) -> list[tuple[Real, Real]]:
    if roi is None:
        raise ModelError("tf_crop_and_resize needs a roi")
    ends = to_tuple("roi", _floats(b, roi, "the roi"), 2 * count)
    if not b.is_constant(roi):
        require(b, b.less_equal(b.abs(b.convert(roi, "float64")), LARGEST), "the roi is nowhere near the input")
    if not all(isinstance(end, Value) or abs(end) <= LARGEST for end in ends):
        raise ModelError(f"the roi {list(ends)} is nowhere near the input, which lies between 0 and 1")
    return list(zip(ends, ends[count:]))
