"""Recognising the convolutions that Winograd's method can compute."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import dtypes
from tilewright.te import cook_toom
from tilewright.te.expr import Axis
from tilewright.te.index import product
from tilewright.te.magnitudes import magnitude
from tilewright.te.nodes import Call, Load, Reduce
from tilewright.te.tensor import ComputeOp


@dataclass(frozen=True)
class Convolution:
    """The roles of the axes in a sum of `image[..., at + tap, ...] * weights[..., tap, ...]`."""

    image: Load
    weights: Load
    windows: list[tuple[Axis, Axis]]  # Each `at` with its `tap`.
    channels: list[Axis]  # The other axes of the sum.
    filters: list[Axis]  # The output's axes that the weights move with.
    batch: list[Axis]  # And its others.

    @property
    def in_integers(self) -> bool:
        return dtypes.is_integer(self.image.dtype)

    @property
    def tile_sizes(self) -> list[int]:
        counts = [4] if self.in_integers else list(cook_toom.PAIRS)
        sizes = [{points + 1 - taps.extent.const for points in counts} for _, taps in self.windows]
        return sorted(size for size in set.intersection(*sizes) if size > 1)


def find_convolution(op: ComputeOp) -> Convolution | None:
    """The roles, if `op` is a convolution without groups, with some window axis of stride and dilation 1."""
    match op.reduction:
        case Reduce(combiner, [Call("mul", (Load() as a, Load() as b), dtype="float32" | "float64")]):
            if combiner.name == "sum" and not (a.children or b.children):
                return _roles(op, a, b) or _roles(op, b, a)
        case Reduce(
            combiner, [Call("mul", (Call("cast", (Load() as a,)), Call("cast", (Load() as b,))), dtype="int32")]
        ):
            if combiner.name == "sum" and not any(x.children or not dtypes.is_integer(x.dtype) for x in (a, b)):
                conv = _roles(op, a, b) or _roles(op, b, a)
                return conv if conv and conv.tile_sizes and _cannot_overflow(op, conv) else None
    return None


def _cannot_overflow(op: ComputeOp, conv: Convolution) -> bool:
    """Whether the transformed operands fit int16, and the doubled result int32. In between, sums may wrap."""
    image, weights, axes = magnitude(conv.image), magnitude(conv.weights), len(conv.windows)
    terms = product(axis.extent for axis in op.reduce_axis).hi
    return max(image << axes, weights * int(3**axes)) < 1 << 15 and terms * (image * weights << axes) < 1 << 31


def _roles(op: ComputeOp, image: Load, weights: Load) -> Convolution | None:
    def slides(at: Axis, tap: Axis) -> bool:
        moving = [index for index in image.indices if at.var in index.free or tap.var in index.free]
        alike = all(index.stride(at.var) == 1 and index.stride(tap.var) == 1 for index in moving)
        return len(moving) == 1 and alike and at.var not in weights.free and (tap.extent.value or 0) > 1

    windows = [(at, tap) for at in op.axis for tap in op.reduce_axis if slides(at, tap)]
    used = [axis for window in windows for axis in window]
    filters = [axis for axis in op.axis if axis.var in weights.free]
    if not windows or len(set(used)) < len(used) or any(axis.var in image.free for axis in filters):
        return None
    if any(axis.extent.value == 0 for axis in (*op.axis, *op.reduce_axis)):
        return None
    channels = [axis for axis in op.reduce_axis if axis not in used]
    return Convolution(image, weights, windows, channels, filters, [a for a in op.axis if a not in used + filters])
