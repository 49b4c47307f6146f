"""Axes that are operands. If values decide them, the converter is run for each choice that is possible."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.branches import one_of
from tilewright.frontends.folding import FoldingBuilder, is_short_list, size_of
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, indicator, least, most
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import to_axis

MAX_RANK = 8


def read_axis(b: FoldingBuilder, axis: Value, rank: int) -> int:
    """Counted from the front."""
    if isinstance(number := b.number(axis, "the axis"), int | float | bool):
        return to_axis(number, rank)
    within = least(most(number, -rank - 1), rank)
    complaint = f"the axis must be from {-rank} to {rank - 1}"
    return one_of(within + rank * indicator(within < 0), range(rank), complaint)


def read_axes(
    b: FoldingBuilder, axes: Value, rank: int, *, ordered: bool = False, among: Sequence[int] | None = None
) -> tuple[int, ...]:
    """As they are given, if they are known. Otherwise they are distinct, and `among` those that could be meant."""
    if not b.is_symbolic or b.is_constant(axes) or not (dtypes.is_integer(axes.dtype) and is_short_list(axes)):
        return b.integers(axes, "the axes")
    if not (count := size_of(axes)):
        return ()
    if rank > MAX_RANK:
        raise NeedsFixedSizes("values decide its axes, and there are too many to choose from")
    if not rank:
        raise ModelError("a scalar has no axes")
    # Each choice gets a number, which one lookup per axis gives.
    listed, digits = b.reshape(axes, shape=(count,)), rank ** np.arange(count, dtype=np.int64)
    terms = b.mul(b.gather(b.positions(rank), listed), digits) if ordered else b.gather(1 << np.arange(rank), listed)
    choices = (permutations if ordered else combinations)(range(rank) if among is None else among, count)
    known = {int(digits @ choice) if ordered else sum(1 << axis for axis in choice): choice for choice in choices}
    number = b.count(b.reduce_sum(terms), max(rank**count, count << rank), "the axes")
    return known[one_of(number, list(known), "the axes repeat one, or are not such as it can take")]
