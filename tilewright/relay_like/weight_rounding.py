"""Which float matrices are worth storing as small integers, and the integers and scales that stand for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import OptionError

Key = TypeVar("Key", bound=Hashable)

DEFAULT_GROUP = 32
MAX_GROUP = 4096
MIN_DEPTH, MIN_ELEMENTS = 16, 1 << 10  # Of a product's weights.
# Of a table that no product shares. Those of positions and of rotary angles are smaller or narrower, and sensitive.
MIN_TABLE_DEPTH, MIN_TABLE_ELEMENTS = 256, 1 << 20
SMALLEST_PEAK = 2.0**-100  # Smaller ones would make scales that count as zero.
CHUNK = 1 << 16  # Elements that are rounded at once, so that they stay in the cache.


@dataclass(frozen=True)
class Scheme:
    bits: int
    group: int | None  # The elements along K that share a scale. None is all of them.


@dataclass(frozen=True, eq=False)
class Rounded:
    """Element (k, n) of a matrix is close to `steps[k, n] * scales[k // group, n]`."""

    steps: Array
    scales: Array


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
    for uses in (each for known in alike.values() for each in known):
        matrix, is_multiplied = matrices[uses[0]], any(key in products for key in uses)
        depth, size = (MIN_DEPTH, MIN_ELEMENTS) if is_multiplied else (MIN_TABLE_DEPTH, MIN_TABLE_ELEMENTS)
        if len(matrix) >= depth and matrix.size >= size and (rounded := round_matrix(matrix, scheme)):
            yield uses, rounded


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
        found, scales[:, part] = _round_groups(chunk.reshape(groups, group, -1), scheme.bits)
        steps[:, part] = found.reshape(chunk.shape)[:depth]
    return Rounded(steps, scales)


def _round_groups(x: Array, bits: int) -> tuple[Array, Array]:
    """The steps for `x` [groups, elements, columns], and the scales.

    The largest magnitude is kept exactly. Clipping it lowers the squared error, but makes a language model no better.
    """
    high, low = x.max(1), x.min(1)
    peak = np.maximum(np.maximum(high, -low), SMALLEST_PEAK)
    # Four bits have a -8 and no 8, so the scale takes the sign that gives the largest magnitude that extra step.
    scales = peak / 127 if bits == 8 else np.where(high > -low, -peak, peak) / 8
    return np.minimum(np.rint(x / scales[:, None]), (1 << bits - 1) - 1), scales
