"""Fourier transforms and the mel filters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.axes import read_axis
from tilewright.frontends.recipes.fourier import fft, times
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis


def _parts(b: FoldingBuilder, x: Value) -> list[Value]:
    if x.type.rank < 2 or x.shape[-1] not in (1, 2) or not dtypes.is_float(x.dtype):
        raise ModelError(f"{x.type} is not a signal: that is floats, whose last axis has 1 or 2 parts")
    return [b.take(x, b.constant(part), x.type.rank - 1) for part in range(shape_of(x)[-1])]


@converter("DFT", in_float32=True)
def transform(
    b: FoldingBuilder,
    x: Value,
    length_input: Value | None = None,
    axis_input: Value | None = None,
    *,
    inverse: Flag,
    onesided: Flag,
    axis: int = -2,
) -> Any:
    parts, rank = _parts(b, x), x.type.rank
    if (axis := to_axis(axis, rank) if axis_input is None else read_axis(b, axis_input, rank)) == rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and cannot be transformed")
    size = shape_of(x)[axis]
    length = b.number(length_input, "the length") if length_input else 2 * size - 2 if inverse and onesided else size
    result = b.stack(fft(b, parts, axis, length, inverse=bool(inverse), onesided=bool(onesided)), rank - 1)
    return b.mul(result, 1 / int(length)) if inverse else result


@converter("STFT", in_float32=True)
def stft(
    b: FoldingBuilder,
    x: Value,
    step_input: Value,
    window: Value | None = None,
    length_input: Value | None = None,
    *,
    onesided: Flag,
) -> Any:
    """PyTorch's exporters write a real signal without the axis of parts, which ONNX Runtime accepts."""
    if x.type.rank not in (2, 3) or (window and window.type.rank != 1):
        raise ModelError("the signal needs 2 or 3 dimensions, and the window 1")
    parts, size = _parts(b, x if x.type.rank == 3 else b.unsqueeze(x, 2)), shape_of(x)[1]
    step = int(b.number(step_input, "the frame step"))
    length = b.number(length_input, "the frame length") if length_input else shape_of(window)[0] if window else size
    if step < 1 or not assume(length <= size) or (window and not assume(shape_of(window)[0] == length)):
        raise ModelError(f"frames of {length} samples, {step} apart, do not fit the signal {x.type} or the window")
    frames = [b.windows(part, axis=1, size=length, step=step) for part in parts]
    return b.stack(fft(b, times(b, frames, [window]) if window else frames, 2, length, onesided=bool(onesided)), 3)


@converter("MelWeightMatrix")
def mel_weights(
    b: FoldingBuilder, bands: Value, length: Value, rate: Value, lower: Value, upper: Value, *, output_datatype: int
) -> Any:
    """The standard's text leaves the corners of the triangles open. These are the ones in its test."""
    count, points = b.number(bands, "the number of bands"), b.number(length, "the length")
    hertz, edges = b.number(rate, "the sample rate"), [float(b.number(edge, "an edge")) for edge in (lower, upper)]
    if not (isinstance(count + points, int) and min(count, points, hertz) > 0 and 0 <= edges[0] <= edges[1] <= hertz):
        raise ModelError(
            f"there are no {count} bands from {edges[0]} to {edges[1]} Hz in {points} points at {hertz} Hz"
        )
    bins = points // 2 + 1
    check_table(bins * count, "weights")
    # The mel scale is a multiple of this logarithm.
    pitches = np.linspace(math.log1p(edges[0] / 700), math.log1p(edges[1] / 700), count + 2, endpoint=False)
    corners = (points + 1) * 700 * np.expm1(pitches) // hertz
    if corners[-1] > bins:
        raise ModelError(f"the upper edge, {edges[1]} Hz, lies above half the sample rate")
    at, low, peak, high = np.arange(bins)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(at < peak, (at - low) / np.maximum(peak - low, 1), (high - at) / np.maximum(high - peak, 1))
    return b.constant(np.where(at == peak, 1, slopes.clip(0)), to_dtype(output_datatype))
