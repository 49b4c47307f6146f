"""The discrete Fourier transform, as a product with a constant table.

A signal's last axis holds its real parts, and any imaginary ones. The table has an entry for each number that goes in
and each that comes out. Its limit allows a complex transform of 4096 points, and a one-sided one of 8190.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import LARGEST, FoldingBuilder, shape_of
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis


def dft(
    b: FoldingBuilder, x: Value, axis: int, length: int | None, *, inverse: bool = False, onesided: bool = False
) -> Any:
    """The signal is cut to `length` points, or filled up with zeros."""
    rank, parts = x.type.rank, count_parts(x)
    if (axis := to_axis(axis, rank)) == rank - 1:
        raise ModelError("the last axis holds the real and imaginary parts, and cannot be transformed")
    size, to_real = shape_of(x)[axis], inverse and onesided
    if length is None:
        length = 2 * size - 2 if to_real else size
    used = min(size, length // 2 + 1 if to_real else length)
    table = dft_table(length, used, parts, x.dtype, inverse=inverse, onesided=onesided)
    others = [other for other in range(rank - 1) if other != axis]
    x = b.slice_along(x, axis, 0, used)
    batch, perm = [shape_of(x)[other] for other in others], [*others, axis, rank - 1]
    rows = b.reshape(b.transpose(x, perm=perm), shape=(math.prod(batch), used * parts))
    result = b.matmul(rows, b.constant(table.reshape(used * parts, math.prod(table.shape[2:]))))
    return b.transpose(b.reshape(result, shape=(*batch, *table.shape[2:])), perm=np.argsort(perm))


def count_parts(x: Value) -> int:
    if x.type.rank < 2 or x.shape[-1] not in (1, 2) or not dtypes.is_float(x.dtype):
        raise ModelError(f"{x.type} is not a signal: that is floats, whose last axis has 1 or 2 parts")
    return shape_of(x)[-1]


def dft_table(length: int, used: int, parts: int, dtype: str, *, inverse: bool, onesided: bool) -> Array:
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
