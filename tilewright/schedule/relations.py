"""How a stage's loops derive from the axes of its computation: by splitting and fusing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.te.expr import Axis
from tilewright.te.index import ZERO, Index, Var, as_index, ceil_div, is_nonnegative, minimum

TAIL_POLICIES = ("peel", "mask", "pad")


@dataclass(frozen=True, eq=False)
class Split:
    """`parent == outer * extent(inner) + inner`. `count` is the inner extent, or with `by_parts` the outer one."""

    parent: Axis
    outer: Axis
    inner: Axis
    count: int
    by_parts: bool
    tail: str


@dataclass(frozen=True, eq=False)
class Fuse:
    """`fused == outer * extent(inner) + inner`."""

    outer: Axis
    inner: Axis
    fused: Axis


Relation: TypeAlias = Split | Fuse


@dataclass(frozen=True)
class Guard:
    """Loops that run past the end of an axis do their work only where `index >= 0`."""

    index: Index
    tail: str
    is_reduction: bool = False


def split_extents(extent: Index, count: int, by_parts: bool, tail: str) -> tuple[Index, Index]:
    """The extents of the outer and the inner loop."""
    fixed = as_index(count) if tail == "pad" or extent.value is None else minimum(as_index(count), extent)
    other = ceil_div(extent, count)
    return (fixed, other) if by_parts else (other, fixed)


def derive_extents(relations: Sequence[Relation], roots: Mapping[Axis, Index]) -> dict[Axis, Index]:
    """The extent of every axis, given those of the roots, which shrink when a stage is computed in tiles."""
    extents = dict(roots)
    for relation in relations:
        if isinstance(relation, Split):
            sizes = split_extents(extents[relation.parent], relation.count, relation.by_parts, relation.tail)
            extents[relation.outer], extents[relation.inner] = sizes
        else:
            extents[relation.fused] = extents[relation.outer] * extents[relation.inner]
    return extents


def derive_values(
    relations: Sequence[Relation], extents: Mapping[Axis, Index], leaves: Mapping[Axis, Index]
) -> tuple[dict[Axis, Index], list[Guard]]:
    """The value of every axis, given those of the loops, and the guards on splits that do not divide."""
    values, guards = dict(leaves), []
    for relation in reversed(relations):
        if isinstance(relation, Split):
            parent, outer, inner = relation.parent, relation.outer, relation.inner
            values[parent] = values[outer] * extents[inner] + values[inner]
            if not is_nonnegative(extents[parent] - extents[outer] * extents[inner]):
                guards.append(Guard(extents[parent] - 1 - values[parent], relation.tail, parent.is_reduction))
        elif extents[relation.outer] == 1:
            # Under a split with a tail the algebra could not tell that the quotient is zero wherever the guard holds.
            values[relation.outer], values[relation.inner] = ZERO, values[relation.fused]
        else:
            values[relation.outer], values[relation.inner] = _digits(values[relation.fused], extents[relation.inner])
    return values, guards


def derive_steps(
    relations: Sequence[Relation], extents: Mapping[Axis, Index], leaves: Mapping[Axis, Index]
) -> tuple[dict[Axis, Index], list[dict[Var, Index]]]:
    """The same values, but in terms of a variable for each inner axis that is split with a tail; and then theirs.

    An index that is substituted step by step is simplified for the range that each such axis has under its guard. So
    `i // 40`, with `i` split by 40 and the inner part by 16, stays the outer loop where the last vector hangs over.
    """
    inner = {relation.inner for relation in relations if isinstance(relation, Split)}
    values, steps = dict(leaves), list[dict[Var, Index]]()
    for relation in reversed(relations):
        values, guards = derive_values([relation], extents, values)
        if guards and isinstance(relation, Split) and (axis := relation.parent) in inner:
            steps.insert(0, {(var := Var(axis.name, extents[axis])): values[axis]})
            values[axis] = as_index(var)
    return values, steps


def invert(relations: Sequence[Relation], roots: Sequence[Axis]) -> dict[Axis, Index]:
    """The value of every axis in terms of the roots."""
    values = {axis: as_index(axis.var) for axis in roots}
    for relation in relations:
        if isinstance(relation, Split):
            values[relation.outer], values[relation.inner] = _digits(values[relation.parent], relation.inner.extent)
        else:
            values[relation.fused] = values[relation.outer] * relation.inner.extent + values[relation.inner]
    return values


def _digits(value: Index, base: Index) -> tuple[Index, Index]:
    return (value // base, value % base) if base.hi > 0 else (ZERO, ZERO)
