"""Which float matrices are worth storing as small integers, and the integers and scales that stand for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import OptionError

Key = TypeVar("Key", bound=Hashable)

DEFAULT_GROUP = 32
MAX_GROUP = 4096
MIN_DEPTH, MIN_ELEMENTS = 16, 1 << 10  # Of a product's weights.
# Of a table that no product shares. Those of positions and of rotary angles are smaller or narrower, and sensitive.
MIN_TABLE_DEPTH, MIN_TABLE_ELEMENTS = 256, 1 << 20
SMALLEST_PEAK = 2.0**-100  # Smaller ones would make scales that count as zero.
LARGEST_SCALE = 2.0**125 * 255 / 256  # Whose multiples by 8 are finite.
PEAK_STEPS = (8, 7, 7.5, 8.4)  # What the largest element of a group is tried as, in four bits.
SPARED_SHARE = 1 / 12  # Of the elements that would get four bits, these keep eight.
CHUNK = 1 << 16  # Elements that are rounded at once, so that they stay in the cache.


@dataclass(frozen=True)
class Scheme:
    bits: int
    group: int | None  # The elements along K that share a scale. None is all of them.


EIGHT_BITS = Scheme(8, None)


@dataclass(frozen=True, eq=False)
class Rounded:
    """Element (k, n) of a matrix is close to `steps[k, n] * scales[k // group, n]`."""

    steps: Array
    scales: Array
    scheme: Scheme


def check_kind(kind: Any) -> Scheme:
    """What a name such as "int8", "int4" or "int4:64" stands for."""
    if not isinstance(kind, str) or not (found := re.fullmatch("int([48])(?::([0-9]{1,9}))?", kind)):
        raise OptionError(f'weights must be "int8", "int4", or one with a group size such as "int4:64", not {kind!r}')
    bits = int(found[1])
    group = int(found[2]) if found[2] else DEFAULT_GROUP if bits == 4 else None
    if group is not None and (group % 8 or not 0 < group <= MAX_GROUP):
        raise OptionError(f"weights={kind!r}: the size of a group must be a multiple of 8, from 8 to {MAX_GROUP}")
    return Scheme(bits, group)


def round_matrices(
    products: Mapping[Key, Array], tables: Mapping[Key, Array], scheme: Scheme
) -> Iterator[tuple[list[Key], Rounded]]:
    """Round each distinct matrix once, and name its uses, tables first.

    All are [K, N]: a product sums over K, and a look-up picks along N. Small ones are left out, and any not finite.
    Eight bits are kept for the smallest of the rest, and for a table that a product shares, whose error counts twice.
    """
    matrices = {**tables, **products}
    alike: defaultdict[Hashable, list[list[Key]]] = defaultdict(list)
    for key, matrix in matrices.items():
        # A few elements tell nearly all matrices apart.
        known = alike[matrix.shape, matrix.diagonal().tobytes()]
        if uses := next((each for each in known if np.array_equal(matrices[each[0]], matrix)), None):
            uses.append(key)
        else:
            known.append([key])
    chosen = []
    for uses in (each for known in alike.values() for each in known):
        matrix, is_multiplied = matrices[uses[0]], any(key in products for key in uses)
        depth, size = (MIN_DEPTH, MIN_ELEMENTS) if is_multiplied else (MIN_TABLE_DEPTH, MIN_TABLE_ELEMENTS)
        if len(matrix) >= depth and matrix.size >= size:
            chosen.append(uses)
    tied = {uses[0] for uses in chosen if uses[0] in tables and uses[-1] in products}
    sensitive = tied | _smallest({uses[0]: matrices[uses[0]].size for uses in chosen if uses[0] in products})
    for uses in chosen:
        if rounded := round_matrix(
            matrices[uses[0]], EIGHT_BITS if uses[0] in sensitive and scheme.bits < 8 else scheme
        ):
            yield uses, rounded


def _smallest(sizes: Mapping[Key, int]) -> set[Key]:
    """A small matrix adds as much noise to its result as a large one, and costs less to keep exact."""
    order = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[key] for key in order)
    return {key for key, total in zip(order, totals) if total <= SPARED_SHARE * sum(sizes.values())}


def round_matrix(matrix: Array, scheme: Scheme) -> Rounded | None:
    """None if the matrix holds NaN or infinity."""
    depth, columns = matrix.shape
    group = min(scheme.group or depth, depth)
    groups, width = -(-depth // group), max(CHUNK // depth, 16)
    steps, scales = np.empty((depth, columns), np.int8), np.empty((groups, columns), np.float32)
    for start in range(0, columns, width):
        part = slice(start, start + width)
        # Zeros fill the last group. They change no scale.
        chunk = np.zeros((groups * group, min(width, columns - start)), np.float32)
        chunk[:depth] = matrix[:, part]
        if not np.isfinite(chunk).all():
            return None
        x, limit = chunk.reshape(groups, group, -1), 1 << scheme.bits - 1
        scales[:, part] = _peaks(x) / 127 if scheme.bits == 8 else _searched_scales(x)
        steps[:, part] = np.rint(x / scales[:, None, part]).clip(-limit, limit - 1).reshape(chunk.shape)[:depth]
    return Rounded(steps, scales, scheme)


def _peaks(x: Array) -> Array:
    """Of `x` [groups, elements, columns]."""
    peaks: Array = np.maximum(abs(x).max(1), SMALLEST_PEAK)
    return peaks


def _searched_scales(x: Array) -> Array:
    """For four bits: the least squares scale of the best of a few roundings, as a bfloat16.

    Large elements count more in the error, since a language model is no better for clipping them.
    """
    peaks = _peaks(x)
    # There is a -8 and no 8, so the scale takes the sign that gives the largest magnitude that extra step.
    unit = np.where(x.max(1) == peaks, -peaks, peaks)
    x = x / unit[:, None]
    weights = abs(x) + np.sqrt(np.einsum("gen,gen->gn", x, x) / x.shape[1])[:, None]
    best, most = np.full_like(unit, 1 / 8), np.zeros_like(unit)
    for peak in PEAK_STEPS:
        steps = np.rint(x * peak).clip(-8, 7)
        weighted = weights * steps
        fit, norm = (np.einsum("gen,gen->gn", weighted, each) for each in (x, steps))
        scales = fit / np.maximum(norm, SMALLEST_PEAK)
        best, most = np.where(fit * scales > most, scales, best), np.maximum(fit * scales, most)
    return (best * unit).clip(-LARGEST_SCALE, LARGEST_SCALE).astype(dtypes.to_numpy("bfloat16"))
