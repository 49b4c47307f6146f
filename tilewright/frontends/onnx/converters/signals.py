"""Fourier transforms and the mel filters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, check_table, shape_of
from tilewright.frontends.onnx.table import Flag, converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.frontends.recipes.fourier import count_parts, dft, dft_table
from tilewright.relay_like import Value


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
    axis = axis if axis_input is None else b.number(axis_input, "the axis")
    length = b.number(length_input, "the length") if length_input else None
    return dft(b, x, axis, length, inverse=bool(inverse), onesided=bool(onesided))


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
    """A convolution, whose filters are the windowed waves."""
    parts, step = count_parts(x), b.number(step_input, "the frame step")
    if x.type.rank != 3 or (window and window.type.rank != 1):
        raise ModelError("the signal needs 3 dimensions, and the window 1")
    count, size, _ = shape_of(x)
    length = b.number(length_input, "the frame length") if length_input else shape_of(window)[0] if window else size
    if step < 1 or length > size or (window and window.shape != (length,)):
        raise ModelError(f"frames of {length} samples, {step} apart, do not fit the signal {x.type} or the window")
    table = dft_table(length, length, parts, x.dtype, inverse=False, onesided=bool(onesided))
    bins = table.shape[2]
    waves = b.constant(table.reshape(length, parts, 2 * bins).transpose(2, 0, 1))
    if window:
        waves = b.mul(waves, b.reshape(window, shape=(length, 1)))
    signal, filters = (
        b.reshape(x, shape=(count, 1, size * parts)),
        b.reshape(waves, shape=(2 * bins, 1, length * parts)),
    )
    frames = b.transpose(b.conv(signal, filters, strides=(step * parts,)), perm=(0, 2, 1))
    return b.reshape(frames, shape=(*frames.shape[:2], bins, 2))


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
