"""Finding tiles in the loop IR. A perfect nest of loops around one store is what one instruction can do.

The NPU has no branches, so all other loops run at compile time. So does a loop of the nest that an instruction's
strides cannot express, and where a condition changes inside the nest, it is cut there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.runtime.npu.isa import View
from tilewright.te import loops, nodes
from tilewright.te.index import ON_INTEGERS, Atom, Compound, Index, Var
from tilewright.te.loops import For, If, Stmt, Store
from tilewright.te.nodes import Holds, IndexValue, Load

Values: TypeAlias = dict[Var, int]
Box: TypeAlias = dict[Var, range]


def value_of(index: Index, values: Values) -> int:
    total = index.const
    for term, scale in index.terms.items():
        for atom in term:
            scale *= values[atom] if isinstance(atom, Var) else _compound(atom, values)
        total += scale
    return total


def _compound(atom: Atom, values: Values) -> int:
    assert isinstance(atom, Compound)
    result: int = ON_INTEGERS[atom.op](value_of(atom.left, values), value_of(atom.right, values))
    return result


def known_offset(access: Load) -> Index:
    """The offset without the part that depends on data, which only a look-up in a table has."""
    offset = loops.offset(access)
    return Index({t: s for t, s in offset.terms.items() if not any(atom.opaque for atom in t)}, offset.const)


@dataclass(frozen=True, eq=False)
class Tile:
    loops: tuple[For, ...]
    guards: tuple[Index, ...]  # The store runs where none is negative.
    store: Store

    @classmethod
    def at(cls, stmt: Stmt) -> Tile | None:
        nest: list[For] = []
        guards: list[Index] = []
        while True:
            match stmt:
                case For(body=(inner,)) if stmt.kind not in ("core", "parallel"):
                    nest.append(stmt)
                case If(condition, (inner,), ()) if all(_is_known(part) for part in nodes.conjuncts(condition)):
                    guards += [part.index for part in nodes.conjuncts(condition) if isinstance(part, Holds)]
                case Store():
                    return cls(tuple(nest), tuple(guards), stmt)
                case _:
                    return None
            stmt = inner

    @property
    def on_array(self) -> bool:
        return any(loop.kind == "tensorized" for loop in self.loops)

    @cached_property
    def conditions(self) -> list[Holds]:
        """Those within the stored value."""
        return [node for node in nodes.walk(self.store.values) if isinstance(node, Holds) and _is_known(node)]

    @cached_property
    def axes(self) -> list[Var]:
        """The loops that an instruction's extents stand for."""
        axes = [loop.var for loop in self.loops]
        everything = list(nodes.walk(loops.expressions(self.store)))
        tests = [*self.guards, *(condition.index for condition in self.conditions)]
        numbers = [node.index for node in everything if isinstance(node, IndexValue)]
        numbers += [bound for loop in self.loops for bound in (loop.start, loop.stop)]
        linear = tests + [known_offset(node) for node in everything if isinstance(node, Load)]
        axes = [var for var in axes if not any(var in index.free for index in numbers)]
        axes = [var for var in axes if all((s := index.stride(var)) is not None and not s.terms for index in linear)]
        for index in tests:
            # A test of several loops is no edge of a box, until all but one of them stand still.
            moving = [var for var in axes if var in index.free]
            axes = [var for var in axes if var not in moving[:-1]]
        return axes

    def boxes(self, values: Values, depth: int = 0, box: Box | None = None) -> Iterator[Box]:
        """The ranges of the axes for each instruction. Meanwhile `values` has those of the nest's other loops."""
        box = {} if box is None else box
        if depth == len(self.loops):
            for guard in self.guards:
                if (box := self.where(guard, box, values)) is None:
                    return
            if all(box.values()):
                yield box
            return
        loop = self.loops[depth]
        span = range(value_of(loop.start, values), value_of(loop.stop, values))
        if loop.var in self.axes:
            yield from self.boxes(values, depth + 1, {**box, loop.var: span})
            return
        for position in span:
            values[loop.var] = position
            yield from self.boxes(values, depth + 1, box)

    def where(self, index: Index, box: Box, values: Values) -> Box | None:
        """The part of `box` where `index` is not negative, or None."""
        var = next((each for each in box if each in index.free), None)
        if var is None:
            return box if value_of(index, values) >= 0 else None
        values[var] = 0
        rest, stride, span = value_of(index, values), index.terms[var,], box[var]
        if stride > 0:
            span = range(max(span.start, -(rest // stride)), span.stop)
        else:
            span = range(span.start, min(span.stop, rest // -stride + 1))
        return {**box, var: span} if span else None

    def pieces(self, box: Box, values: Values) -> list[Box]:
        """`box`, cut so that each condition is the same throughout each piece."""
        found = [box]
        for index in (condition.index for condition in self.conditions):
            parts = [self.where(side, each, values) for each in found for side in (index, -1 - index)]
            found = [part for part in parts if part is not None]
        return found


def _is_known(node: nodes.Node) -> bool:
    return isinstance(node, Holds) and not node.index.opaque


def merged(extents: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The dimensions, each with every operand's stride, after joining neighbours that all operands walk as one."""
    dims: list[tuple[int, tuple[int, ...]]] = []
    for extent, column in zip(extents, zip(*strides)):
        if dims and all(outer == inner * extent for outer, inner in zip(dims[-1][1], column)):
            dims[-1] = dims[-1][0] * extent, column
        elif extent > 1:
            dims.append((extent, column))
    return dims


def corners(dims: Sequence[tuple[int, tuple[int, ...]]], count: int) -> Iterator[list[int]]:
    """For each position along these dimensions, how far each of `count` operands has moved."""
    for position in itertools.product(*[range(extent) for extent, _ in dims]):
        yield [sum(at * column[n] for at, (_, column) in zip(position, dims)) for n in range(count)]


def fitted(extents: Sequence[int], views: Sequence[View], rank: int) -> Iterator[tuple[tuple[int, ...], list[View]]]:
    """The same tile as one or more that have at most `rank` dimensions, and at least one."""
    dims = merged(extents, [view.strides for view in views]) or [(1, (0,) * len(views))]
    shape, columns = zip(*dims[-rank:])
    for moved in corners(dims[:-rank], len(views)):
        yield shape, [v._replace(offset=v.offset + by, strides=own) for v, by, own in zip(views, moved, zip(*columns))]


def extents_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box.values()))


def volume_of(box: Box) -> int:
    return math.prod(map(len, box.values()))


def chunks(box: Box, most: int) -> Iterator[Box]:
    """Parts of at most that many elements."""
    if volume_of(box) <= most:
        yield box
        return
    var, span = next((var, span) for var, span in box.items() if len(span) > 1)
    step = max(most * len(span) // volume_of(box), 1)
    for start in range(0, len(span), step):
        yield from chunks({**box, var: span[start : start + step]}, most)
