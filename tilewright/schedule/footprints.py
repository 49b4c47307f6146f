"""How much of each tensor some loops touch, estimated from the schedule's state with plain arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from tilewright import dtypes
from tilewright.schedule.relations import Fuse, Split
from tilewright.schedule.stage import Stage
from tilewright.te.expr import Axis
from tilewright.te.index import Atom, Compound, Index, Var, as_index
from tilewright.te.nodes import Load

CACHE_LINE = 64


def unfused(stage: Stage, loops: Iterable[Axis]) -> list[Axis]:
    """The loops, with each one that is a fusion of others replaced by those."""
    fusions = {r.fused: r for r in stage.relations if isinstance(r, Fuse)}
    parts, pending = [], list(loops)[::-1]
    while pending:
        axis = pending.pop()
        if axis in fusions:
            pending += [fusions[axis].inner, fusions[axis].outer]
        else:
            parts.append(axis)
    return parts


def coverage(stage: Stage, running: Iterable[Axis]) -> dict[Var, int]:
    """How many values each axis of the computation takes while the `running` loops run and the others stand."""
    counts = {axis: axis.extent.typical for axis in running}
    for relation in reversed(stage.relations):
        if isinstance(relation, Split):
            both = counts.get(relation.outer, 1) * counts.get(relation.inner, 1)
            counts[relation.parent] = min(both, relation.parent.extent.typical)
        elif (count := counts.get(relation.fused, 1)) > 1:
            counts[relation.inner] = min(count, relation.inner.extent.typical)
            counts[relation.outer] = -(-count // relation.inner.extent.typical)
    return {axis.var: counts.get(axis, 1) for axis in stage.roots}


def extents(read: Load, covered: Mapping[Var, int]) -> list[int]:
    """The size of the box that `read` touches."""
    return [int(min(_width(index, covered) + 1, dim.typical)) for index, dim in zip(read.indices, read.source.dims)]


def touched_bytes(read: Load, covered: Mapping[Var, int]) -> int:
    """The bytes of all the cache lines that `read` touches."""
    sizes, run = extents(read, covered), dtypes.itemsize(read.dtype)
    dims = list(read.source.dims)
    while sizes:
        size = sizes.pop()
        run *= size
        if size != dims.pop().typical:
            break
    return math.prod(sizes) * -(-run // CACHE_LINE) * CACHE_LINE


def _width(index: Index, covered: Mapping[Var, int]) -> float:
    return sum(
        abs(scale) * math.prod(as_index(a).typical if _is_size(a) else _atom_width(a, covered) for a in term)
        for term, scale in index.terms.items()
        if not all(map(_is_size, term))
    )


def _is_size(atom: Atom) -> bool:
    return not atom.opaque and all(var.is_size for var in atom.free)


def _atom_width(atom: Atom, covered: Mapping[Var, int]) -> float:
    if isinstance(atom, Var):
        return covered.get(atom, 1) - 1
    if not isinstance(atom, Compound):
        return math.prod(covered.get(var, 1) for var in atom.free) - 1
    width = _width(atom.left, covered)
    if atom.op == "//":
        return width // max(atom.right.typical, 1)
    return min(width, atom.right.typical - 1) if atom.op == "%" else max(width, _width(atom.right, covered))


def iteration_sizes(stage: Stage, loop: Axis) -> list[float]:
    """The work of each iteration of `loop`, as a share of a whole one. The last block of a split may be short."""
    splits = {r.outer: r for r in stage.relations if isinstance(r, Split)}
    count, size, whole = loop.extent.typical, 1, loop
    while whole in splits:
        size, whole = size * splits[whole].inner.extent.typical, splits[whole].parent
    return [1.0] * (count - 1) + [max(whole.extent.typical - (count - 1) * size, 0) / size]
