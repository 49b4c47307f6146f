"""Choosing elements by their values. How many there are is a size that those decide."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.symbolic.integers import assume
from tilewright.relay_like import Value
from tilewright.relay_like.ops.checks import check_same
from tilewright.te.index import as_index


class Distinct(NamedTuple):
    values: Value
    firsts: Value  # Where each of the values first occurs.
    inverse: Value  # Which of the values each element is.
    counts: Value


def flat_nonzero(b: FoldingBuilder, x: Value) -> Any:
    """As `numpy.flatnonzero`: int64[count]."""
    mask = b.reshape(b.convert(x, "bool"), shape=(size_of(x),))
    if b.is_constant(mask) or mask.type.size == 0:
        return b.constant(np.flatnonzero(b.array(mask, "the mask")), "int64")
    positions, count = b.true_positions(mask)
    return b.slice_along(positions, 0, 0, b.count(count, size_of(mask), "the number of selected elements"))


def nonzero(b: FoldingBuilder, x: Value) -> Any:
    """The indices of the elements that are not zero, in row-major order: int64[rank, count]."""
    flat, shape = flat_nonzero(b, x), shape_of(x)
    if not shape or flat.type.size == 0:
        return b.zeros((len(shape), size_of(flat)), "int64")
    # A divisor that is one number becomes a literal, and its division a multiplication.
    row = b.reshape(flat, shape=(1, size_of(flat)))
    digits = [b.mod(b.div(row, math.prod(shape[axis + 1 :])), size, fmod=True) for axis, size in enumerate(shape)]
    return b.concat(*digits, axis=0)


def unique(b: FoldingBuilder, x: Value, *, axis: int | None, ascending: bool) -> Distinct:
    """The distinct elements, or slices along `axis`: ascending, or else as they first occur. All NaNs are one."""
    if axis is None:
        x, axis = b.reshape(x, shape=(size_of(x),)), 0
    shape, others = shape_of(x), [each for each in range(x.type.rank) if each != axis]
    if x.shape[axis] == 0:
        nothing = b.positions(0)
        return Distinct(x, nothing, nothing, nothing)
    rows = b.reshape(b.transpose(x, perm=(axis, *others)), shape=(shape[axis], math.prod(shape[n] for n in others)))
    firsts, inverse, counts, total = b.distinct_rows(rows, ascending=ascending)
    count = b.count(total, shape[axis], "the number of distinct elements")
    firsts = b.slice_along(firsts, 0, 0, count)
    return Distinct(b.gather(x, firsts, axis=axis), firsts, inverse, b.slice_along(counts, 0, 0, count))


def checked_lengths(b: FoldingBuilder, lengths: Value, batch: int, longest: int) -> Any:
    """The lengths of a batch of sequences, as int64. To compute them fails unless all are from 0 to `longest`."""
    complaint = f"the lengths must be {batch} integers, one for each sequence, not {lengths.type}"
    if not dtypes.is_integer(lengths.dtype):
        raise ModelError(complaint)
    check_same(lengths.shape, [as_index(batch)], complaint)
    lengths = b.convert(lengths, "int64")
    if not b.is_constant(lengths):
        return b.gather(b.positions(longest + 1), never_negative(b, lengths, longest + 1))
    if strays := [n for n in b.array(lengths, "the lengths").tolist() if n < 0 or not assume(n <= longest)]:
        raise ModelError(f"the length {strays[0]} is not from 0 to {longest}")
    return lengths


def never_negative(b: FoldingBuilder, indices: Value, size: int) -> Any:
    """Indices into `size` elements, of which a negative one is out of range instead of counting from the back."""
    return b.where(b.less(indices, 0), size, indices)
