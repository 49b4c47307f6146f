"""Fourier transforms. PyTorch decomposes those of `torch.fft` into three operators."""

from __future__ import annotations

import math
from typing import Any

from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.pytorch.converters.complex_numbers import parts_of
from tilewright.frontends.pytorch.converters.operands import Integers, aten
from tilewright.frontends.pytorch.table import Complex, complex_converter, converter
from tilewright.frontends.recipes.fourier import Parts, fft, times
from tilewright.frontends.recipes.stopping import require
from tilewright.frontends.symbolic.integers import least, most
from tilewright.relay_like import Value

_LEAST_ENVELOPE = 1e-11  # As in PyTorch.


def _along(b: FoldingBuilder, x: Parts, axes: Integers, *, inverse: bool) -> Parts:
    for axis in axes:
        x = fft(b, x, axis, shape_of(x[0])[axis], inverse=inverse)
    return x


def _normalised(b: FoldingBuilder, x: Parts, mode: int, sizes: Integers) -> list[Value]:
    """The modes divide by 1, by the root of the number of points, and by that number."""
    return [b.mul(part, math.prod(map(int, sizes)) ** (-mode / 2)) if mode else part for part in x]


@complex_converter(*aten("_fft_c2c"))
def transform(b: FoldingBuilder, x: Complex, axes: Integers, mode: int, forward: bool) -> Complex:
    result = _along(b, [x.real, x.imag], axes, inverse=not forward)
    return Complex(*_normalised(b, result, mode, [shape_of(x.real)[axis] for axis in axes]))


@complex_converter(*aten("_fft_r2c"))
def transform_reals(b: FoldingBuilder, x: Value, axes: Integers, mode: int, onesided: bool) -> Complex:
    sizes = [shape_of(x)[axis] for axis in axes]
    result = _along(b, fft(b, [x], axes[-1], sizes[-1], onesided=onesided), axes[:-1], inverse=False)
    return Complex(*_normalised(b, result, mode, sizes))


@complex_converter(*aten("_fft_c2r"))
def transform_to_reals(b: FoldingBuilder, x: Complex, axes: Integers, mode: int, length: int) -> Value:
    result = fft(b, _along(b, [x.real, x.imag], axes[:-1], inverse=True), axes[-1], length, inverse=True, onesided=True)
    return _normalised(b, result, mode, [shape_of(result[0])[axis] for axis in axes])[0]


def _window(b: FoldingBuilder, given: Any, width: int | None, length: int, dtype: str) -> list[Value]:
    """A window that is shorter than the frames lies in their middle."""
    spare = length - (width or length)
    parts = [b.expanded(b.constant(1, dtype), (length - spare,))] if given is None else parts_of(b, given, dtype)
    return [b.pad(part, pads=((spare // 2, spare - spare // 2),)) if spare else part for part in parts]


@converter(*aten("stft"))
@complex_converter(*aten("stft"))
def short_time_transform(
    b: FoldingBuilder,
    x: Any,
    length: int,
    step: int | None,
    width: int | None,
    window: Any,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    *,
    result_dtype: str,
) -> Any:
    signal = parts_of(b, x, result_dtype)
    axis = signal[0].type.rank - 1
    frames = [b.windows(part, axis=axis, size=length, step=step or length // 4) for part in signal]
    frames = times(b, frames, _window(b, window, width, length, result_dtype))
    is_real = len(frames) == 1
    spectra = fft(b, frames, axis + 1, length, onesided=is_real if onesided is None else onesided)
    result = [b.transpose_matrices(part) for part in _normalised(b, spectra, normalized, [length])]
    return (
        Complex(*result) if (not is_real if return_complex is None else return_complex) else b.stack(result, axis + 2)
    )


@complex_converter(*aten("istft"), unless=lambda given: "its result must be real" if given["return_complex"] else None)
def inverse_short_time_transform(
    b: FoldingBuilder,
    x: Complex,
    length: int,
    step: int | None,
    width: int | None,
    window: Value | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    samples: int | None,
    *,
    result_dtype: str,
) -> Value:
    """Overlapping frames are added up, and divided by what the same makes of the window's square."""
    *batch, _, count = shape_of(x.real)
    [weights] = _window(b, window, width, length, result_dtype)
    frames = fft(b, [x.real, x.imag], len(batch), length, inverse=True, onesided=True)
    frames = _normalised(b, frames, 2 - normalized, [length])
    weights, start, total = b.unsqueeze(weights, 1), length // 2 * center, length + (count - 1) * (step or length // 4)
    kept = total - 2 * start if samples is None else least(samples, total - start)

    def overlapped(columns: Value, rows: int) -> Any:
        added = b.add_windows(b.reshape(columns, shape=(rows, 1, length, count)), strides=(step or length // 4,))
        return b.slice_along(b.reshape(added, shape=(rows, total)), 1, start, kept)

    envelope = overlapped(b.expanded(b.mul(weights, weights), (length, count)), 1)
    require(b, b.less_equal(_LEAST_ENVELOPE, envelope), "the windows of istft do not cover every sample")
    signal = b.div(overlapped(b.mul(frames[0], weights), math.prod(batch)), envelope)
    if samples is not None:
        signal = b.pad(signal, pads=((0, 0), (0, most(samples - kept, 0))))
    return b.reshaped(signal, (*batch, kept if samples is None else samples))
