"""Fourier transforms, as products with a constant table, and the mel filters.

The table has an entry for each number that goes in and each that comes out. Its limit allows a complex transform
of 4096 points, and a one-sided one of 8190.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, shape_of
from tilewright.frontends.onnx.table import converter
from tilewright.frontends.onnx.tensors import to_dtype
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis
from tilewright.relay_like.ops.stages import replaced


@converter("DFT", in_float32=True)
def dft(
    b: FoldingBuilder,
    x: Value,
    length_input: Value | None = None,
    axis_input: Value | None = None,
    *,
    inverse: Literal[0, 1],
    onesided: Literal[0, 1],
    axis: int = -2,
) -> Any:
    rank, parts = x.type.rank, _parts(x)
    axis = to_axis(axis if axis_input is None else b.number(axis_input, "the axis"), rank)
    if axis == rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and cannot be transformed")
    size, to_real = shape_of(x)[axis], bool(inverse and onesided)
    length = b.number(length_input, "the length") if length_input else 2 * size - 2 if to_real else size
    used = min(size, length // 2 + 1 if to_real else length)
    table = _table(length, used, parts, x.dtype, inverse=bool(inverse), onesided=bool(onesided))
    others = [other for other in range(rank - 1) if other != axis]
    x = b.slice(x, starts=(0,) * rank, sizes=replaced(x.shape, axis, used))
    batch, perm = [shape_of(x)[other] for other in others], [*others, axis, rank - 1]
    rows = b.reshape(b.transpose(x, perm=perm), shape=(math.prod(batch), used * parts))
    result = b.matmul(rows, b.constant(table.reshape(used * parts, math.prod(table.shape[2:]))))
    return b.transpose(b.reshape(result, shape=(*batch, *table.shape[2:])), perm=np.argsort(perm))


@converter("STFT", in_float32=True)
def stft(
    b: FoldingBuilder,
    x: Value,
    step_input: Value,
    window: Value | None = None,
    length_input: Value | None = None,
    *,
    onesided: Literal[0, 1],
) -> Any:
    """A convolution, whose filters are the windowed waves."""
    parts, step = _parts(x), b.number(step_input, "the frame step")
    if x.type.rank != 3 or (window and window.type.rank != 1):
        raise ModelError("the signal needs 3 dimensions, and the window 1")
    count, size, _ = shape_of(x)
    length = b.number(length_input, "the frame length") if length_input else shape_of(window)[0] if window else size
    if step < 1 or length > size or (window and window.shape != (length,)):
        raise ModelError(f"frames of {length} samples, {step} apart, do not fit the signal {x.type} or the window")
    table = _table(length, length, parts, x.dtype, inverse=False, onesided=bool(onesided))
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


def _parts(x: Value) -> int:
    if x.type.rank < 2 or x.shape[-1] not in (1, 2) or not dtypes.is_float(x.dtype):
        raise ModelError(f"{x.type} is not a signal: that is floats, whose last axis has 1 or 2 parts")
    return shape_of(x)[-1]


def _table(length: int, used: int, parts: int, dtype: str, *, inverse: bool, onesided: bool) -> Array:
    """The transform of the first `used` points, laid out as (point, part, point of the result, part)."""
    if not isinstance(length, int) or length < 1:
        raise ModelError(f"a transform cannot have {length} points")
    if onesided and parts != 1 + inverse:
        raise ModelError(f"a one-sided transform in this direction takes {'complex' if inverse else 'real'} numbers")
    count, result_parts = length // 2 + 1 if onesided and not inverse else length, 1 if onesided and inverse else 2
    if (entries := max(used, 1) * parts * count * result_parts) > LARGEST:
        raise UnsupportedError(f"a transform of {length} points needs a table of {entries}; the limit is {LARGEST}")
    turns = np.arange(length)
    roots = np.exp((2j if inverse else -2j) * np.pi * turns / length)
    roots = np.where(4 * turns % length == 0, roots.round(), roots) / (length if inverse else 1)
    # What the real part and the imaginary part of a point add to each part of the result.
    matrices = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]], dtype)[:parts, :result_parts]
    table: Array = matrices[:, :, np.outer(turns[:used], turns[:count]) % length].transpose(2, 0, 3, 1)
    if onesided and inverse:
        table[1 : (length + 1) // 2] *= 2  # These stand for their conjugates too.
    return table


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
    if bins * count > LARGEST:
        raise UnsupportedError(f"it needs a table of {bins * count}; the limit is {LARGEST}")
    # The mel scale is a multiple of this logarithm.
    pitches = np.linspace(math.log1p(edges[0] / 700), math.log1p(edges[1] / 700), count + 2, endpoint=False)
    corners = (points + 1) * 700 * np.expm1(pitches) // hertz
    if corners[-1] > bins:
        raise ModelError(f"the upper edge, {edges[1]} Hz, lies above half the sample rate")
    at, low, peak, high = np.arange(bins)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(at < peak, (at - low) / np.maximum(peak - low, 1), (high - at) / np.maximum(high - peak, 1))
    return b.constant(np.where(at == peak, 1, slopes.clip(0)), to_dtype(output_datatype))
