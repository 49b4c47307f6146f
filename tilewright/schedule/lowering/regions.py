"""The box of a tensor that some reads touch, while some loops stand still."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tilewright.te.expr import is_unbounded
from tilewright.te.index import ZERO, Compound, Index, Var, is_nonnegative, maximum, span


@dataclass(frozen=True, eq=False)
class Range:
    start: Index
    extent: Index
    folded: bool = False  # Of storage: an index wraps around, and takes the place of one that is no longer needed.

    @property
    def last(self) -> Index:
        return self.start + self.extent - 1

    def position(self, index: Index) -> Index:
        return (index - self.start) % self.extent if self.folded else index - self.start


Region = tuple[Range, ...]


def whole(dims: Sequence[Index]) -> Region:
    return tuple(Range(ZERO, dim) for dim in dims)


def read_region(
    dims: Sequence[Index],
    reads: Iterable[Sequence[Index]],
    fixed: Collection[Var],
    facts: Sequence[Sequence[Index]] = ((),),
    *,
    in_scan: bool = False,
) -> Region:
    """A box around all the `reads`, as all but the `fixed` variables run.

    `facts` has, for each reader, what is at least 0 whenever it reads. A box that is as long as a dimension starts at
    0, except in a scan, where that would take in steps that have no past.
    """
    region = []
    for dim, column in zip(dims, zip(*reads)):
        indices = list(dict.fromkeys(column))
        found, plain = _hull(indices, fixed), [unclamped(index, dim) for index in indices]
        # Clamping moves an index onto the edge of the tensor, which lies in any range that meets the tensor.
        if plain != indices and (wider := _hull(plain, fixed)):
            before, after = (
                max(_shortfall(side, each, fixed) for each in facts) for side in (dim - 1 - wider.start, wider.last)
            )
            if before + after == 0 or (found is None and before + after < math.inf):
                found = Range(wider.start - int(before), wider.extent + int(before + after))
        if found is None or is_unbounded(found.extent) or (is_nonnegative(found.extent - dim) and not in_scan):
            region.append(Range(ZERO, dim))
        else:
            # Under an empty loop the extent can be negative, and two such would fuse into a loop that runs.
            region.append(Range(found.start, maximum(found.extent, ZERO)))
    return tuple(region)


def _shortfall(index: Index, facts: Sequence[Index], fixed: Collection[Var]) -> float:
    """How far below 0 it can be, if each fact holds for some values of the variables that are not fixed."""
    highest = [found.last for fact in facts if (found := _hull([fact], fixed))]
    gaps = [index - fact for fact in (ZERO, *highest)]
    return 0 if any(map(is_nonnegative, gaps)) else -max(gap.lo for gap in gaps)


def unclamped(index: Index, dim: Index) -> Index:
    """Without the `max(..., 0)` and `min(..., dim - 1)` that keep it inside a dimension."""
    if isinstance(atom := index.atom, Compound) and atom.op in ("min", "max"):
        edge = ZERO if atom.op == "max" else dim - 1
        if edge in (atom.left, atom.right):
            return unclamped(atom.left if atom.right == edge else atom.right, dim)
    return index


def _hull(indices: Sequence[Index], fixed: Collection[Var]) -> Range | None:
    """One range around all of them, if they keep their distances as the fixed variables advance."""
    spans = [span(i, frozenset(v for v in i.free if not v.is_size and v not in fixed)) for i in indices]
    known = [found for found, index in zip(spans, indices) if found and not index.opaque]
    if len(known) < len(spans):
        return None
    start, end = known[0][0], known[0][0] + known[0][1]
    for first, width in known[1:]:
        before, beyond = (start - first).value, (first + width - end).value
        if before is None or beyond is None:
            return None
        start, end = start - max(before, 0), end + max(beyond, 0)
    return Range(start, end - start + 1) if (end - start).hi >= 0 else None
