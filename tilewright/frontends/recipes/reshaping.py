"""Reshapes in which -1 stands for the size that is left, and 0 perhaps for the operand's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder, shape_of, size_of
from tilewright.frontends.symbolic.integers import as_size, assume, indicator, is_exact, is_symbolic, least, most
from tilewright.relay_like import Value
from tilewright.te.index import as_index


def reshape_with_gaps(b: FoldingBuilder, x: Value, asked: Sequence[int], *, zero_copies: bool = False) -> Any:
    complaint, own = f"{x.type} cannot take the shape {list(asked)}", shape_of(x) if zero_copies else ()
    if any(is_exact(size) and (size >= 0) is not True for size in asked):
        return b.reshape(x, shape=_worked_out(b, x, asked, own, zero_copies, complaint))
    if zero_copies and not all(assume(size != 0) for size in asked[x.type.rank :] if not is_exact(size)):
        raise ModelError(f"a 0 in the shape {list(asked)} copies a dimension that {x.type} lacks")
    sizes = list(asked)
    for axis, (size, old) in enumerate(zip(asked, own)):
        if as_index(size) in (0, as_index(old)):
            sizes[axis] = old
        elif is_exact(size) and not _divides(size, size_of(x)):
            sizes[axis] = size + indicator(size <= 0) * old
        elif is_symbolic(size) and not is_exact(size):
            # A size of the tensor that is 0 leaves it empty, whatever is copied.
            sizes[axis] = size if b.suppose(size > 0) else old
    if free := [axis for axis, size in enumerate(sizes) if as_index(size) == -1]:
        known = -math.prod(sizes)
        if not free[1:] and is_exact(known) and _divides(known, size_of(x)):
            sizes[free[0]] = as_size(as_index(size_of(x)) // as_index(known))
        elif free[1:] or not b.suppose(known > 0) or (not is_symbolic((size_of(x), known)) and size_of(x) % known):
            raise ModelError(complaint)
        else:
            sizes[free[0]] = size_of(x) // known
    return b.reshape(x, shape=sizes)


def _divides(factor: int, total: int) -> bool:
    return as_index(total) // as_index(factor) * as_index(factor) == as_index(total)


def _worked_out(
    b: FoldingBuilder, x: Value, asked: Sequence[int], own: Sequence[int], zero_copies: bool, complaint: str
) -> list[int]:
    """Any of the sizes may turn out to be -1 or 0."""
    named, is_free = b.decided.named, [indicator(least(size, 0) < 0) for size in asked]
    if not (all(assume(least(size, 0) >= -1, complaint) for size in asked) and assume(sum(is_free) <= 1, complaint)):
        raise ModelError(complaint)
    sizes = [most(size, 0) + free for size, free in zip(asked, is_free)]
    for axis in range(len(asked) * zero_copies):
        if axis < len(own):
            sizes[axis] += indicator(sizes[axis] <= 0) * own[axis]
        elif not assume(sizes[axis] > 0, complaint):
            raise ModelError(complaint)
    known = math.prod(sizes := list(map(named, sizes)))
    if not assume(known >= sum(is_free), complaint):
        raise ModelError(complaint)
    rest = named(size_of(x) // most(known, 1), size_of(x) if isinstance(size_of(x), int) else 1 << 48)
    return [named(size + free * (rest - 1)) for size, free in zip(sizes, is_free)]
