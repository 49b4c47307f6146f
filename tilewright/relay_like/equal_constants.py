"""Finding the constants that have the same bits."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Value

SAMPLED_ELEMENTS = 64


def originals(constants: Iterable[Value]) -> dict[Value, Value]:
    """For each that has a twin, the first of them."""
    # A few elements tell nearly all weights apart, so only those that look alike are read in full.
    alike = _repeated(constants, _sample)
    return {value: same[0] for group in alike for same in _repeated(group, _digest) for value in same}


def _repeated(constants: Iterable[Value], key: Callable[[Array], bytes]) -> list[list[Value]]:
    """The groups of two or more constants that have the same type and key."""
    groups: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for value in constants:
        assert value.data is not None
        groups[value.type, key(value.data)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _sample(array: Array) -> bytes:
    return array.flat[:: array.size // SAMPLED_ELEMENTS + 1].tobytes()


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.ravel().view(np.uint8).data).digest()
