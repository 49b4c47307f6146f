"""Recognising the convolutions that Winograd's method can compute."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import dtypes
from tilewright.schedule.contractions import Contraction, find_plain_contraction
from tilewright.te import cook_toom
from tilewright.te.expr import Axis
from tilewright.te.index import product
from tilewright.te.magnitudes import magnitude
from tilewright.te.nodes import Load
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
    found = find_plain_contraction(op)
    if found is None or any(axis.extent.value == 0 for axis in found.axes):
        return None
    conv = _with_windows(found) or _with_windows(found.swapped())
    if conv and conv.in_integers and not (conv.tile_sizes and _cannot_overflow(op, conv)):
        return None
    return conv


def _cannot_overflow(op: ComputeOp, conv: Convolution) -> bool:
    """Whether the transformed operands fit int16, and the doubled result int32. In between, sums may wrap."""
    image, weights, axes = magnitude(conv.image), magnitude(conv.weights), len(conv.windows)
    terms = product(axis.extent for axis in op.reduce_axis).hi
    return max(image << axes, weights * int(3**axes)) < 1 << 15 and terms * (image * weights << axes) < 1 << 31


def _with_windows(found: Contraction[Load]) -> Convolution | None:
    """The convolution whose image is the left factor: some of its rows each slide with one of its steps."""
    groups, rows, filters, steps = found.roles

    def slides(at: Axis, tap: Axis) -> bool:
        moving = [index for index in found.left.indices if at.var in index.free or tap.var in index.free]
        alike = all(index.stride(at.var) == 1 and index.stride(tap.var) == 1 for index in moving)
        return len(moving) == 1 and alike and (tap.extent.value or 0) > 1

    windows = [(at, tap) for at in rows for tap in steps if slides(at, tap)]
    used = [axis for window in windows for axis in window]
    if groups or not windows or len(set(used)) < len(used):
        return None
    channels, batch = ([axis for axis in axes if axis not in used] for axes in (steps, rows))
    return Convolution(found.left, found.right, windows, channels, filters, batch)
