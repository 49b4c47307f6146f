"""Finding two iterations of a hand-written loop that meet in one element, which one of them writes.

A loop is refused only with such a pair in hand. The search works out the indices at a sample of the iterations, so it
cannot see what depends on data, or what LLVM IR does with a pointer.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array
from tilewright.te import loops, nodes
from tilewright.te.grid import ON_INDICES
from tilewright.te.index import ON_INTEGERS, Index, Opaque, Var, as_index, number_of
from tilewright.te.loops import Allocate, Block, For, If, Store
from tilewright.te.nodes import Call, Const, Holds, Load, Node, Storage

SIZE = 1080  # What every symbolic integer is taken for, so that symbols which stand for one size agree.
MAX_ITERATIONS = 1025
MAX_POINTS = 1 << 13  # For one access.
MAX_PAIRS = 16  # Of iterations that meet, which are looked at to see whether that does harm.


@dataclass(frozen=True)
class _Access:
    element: Load
    stored: Node | None  # None for a read.
    path: tuple[Node, ...]  # The conditions under which it happens.
    inner: tuple[For, ...]


class _Points(NamedTuple):
    access: _Access
    positions: Array
    values: dict[Var, Array]


def find_race(loop: For, outer: Sequence[Var], facts: Sequence[Node]) -> str:
    """Two iterations that meet, in words, or nothing. `facts` hold around the loop, inside those over `outer`."""
    written = _written(loop)
    search = _Search(loop, frozenset(written), [fact for fact in facts if _is_about_indices(fact)])
    for accesses in written.values():
        for group in search.suspects(accesses):
            for around in _settings(outer):
                if race := search.race(group, around):
                    return race
    return ""


def updates_by_data(loop: For) -> bool:
    """Whether it reads and writes elements that data picks for each iteration, as a histogram does."""
    for accesses in _written(loop).values():
        updated = _updated(accesses)
        picks = [(value, each) for each in accesses if each.element in updated for value in each.element.children]
        if any(_moves(value.free, loop, each) for value, each in picks) and not _are_apart(loop, accesses):
            return True
    return False


def _written(loop: For) -> dict[Storage, list[_Access]]:
    """All memory that the loop writes, with the accesses to it unless each iteration has its own."""
    body = list(loops.statements(loop.body))
    stores = [stmt for stmt in body if isinstance(stmt, Store)]
    written: dict[Storage, list[_Access]] = {target.source: [] for stmt in stores for target in stmt.targets}
    private = {buffer for stmt in body if isinstance(stmt, Allocate) for buffer in stmt.buffers}
    for access in _accesses(loop.body, (), (), frozenset(written) - private):
        written[access.element.source].append(access)
    return written


def _updated(accesses: Sequence[_Access]) -> set[Load]:
    read = {each.element for each in accesses if each.stored is None}
    return read & {each.element for each in accesses if each.stored is not None}


def _moves(variables: frozenset[Var], loop: For, access: _Access) -> bool:
    return not variables.isdisjoint(each.var for each in (loop, *access.inner))


def _are_apart(loop: For, accesses: Sequence[_Access]) -> bool:
    """The usual case, which needs no search: all have one index in common, and it tells the iteration."""
    inner = {each.var for access in accesses for each in access.inner}
    for first, *others in zip(*[(*each.element.indices, _position(each.element)) for each in accesses]):
        stride = first.stride(loop.var)
        if stride is not None and stride.value and inner.isdisjoint(first.free) and set(others) <= {first}:
            return True
    return False


def _accesses(
    block: Block, path: tuple[Node, ...], inner: tuple[For, ...], shared: frozenset[Storage]
) -> Iterator[_Access]:
    for stmt in block:
        roots = list(loops.expressions(stmt))
        match stmt:
            case Store(targets, values):
                yield from (_Access(*pair, path, inner) for pair in zip(targets, values) if pair[0].source in shared)
                roots = [*values, *(child for target in targets for child in target.children)]
            case loops.Native():
                roots = list(stmt.values)
            case If(condition, then, otherwise):
                for side, test in ((then, condition), (otherwise, nodes.call("not", condition))):
                    yield from _accesses(side, (*path, *nodes.conjuncts(test)), inner, shared)
            case For() | Allocate():
                yield from _accesses(stmt.body, path, (*inner, stmt) if isinstance(stmt, For) else inner, shared)
        yield from (_Access(read, None, (*path, *tests), inner) for read, tests in _reads(roots, shared))


def _reads(roots: Sequence[Node], shared: frozenset[Storage]) -> Iterator[tuple[Load, tuple[Node, ...]]]:
    """Each with the conditions of one way to it."""
    seen: set[Node] = set()
    stack: list[tuple[Node, tuple[Node, ...]]] = [(root, ()) for root in roots]
    while stack:
        node, path = stack.pop()
        if node in seen or shared.isdisjoint(node.reads):
            continue
        seen.add(node)
        tests = [nodes.TRUE] * len(node.children)
        match node:
            case Load() if node.source in shared:
                yield node, path
            case Call("select", (condition, _, _)):
                tests[1:] = condition, nodes.call("not", condition)
            case Call("and" | "or" as op, (first, _)):
                tests[1] = first if op == "and" else nodes.call("not", first)
        stack += [(child, (*path, *nodes.conjuncts(test))) for child, test in zip(node.children, tests)]


def _settings(outer: Sequence[Var]) -> Iterator[dict[Var, int]]:
    """The loops around at their start, in their middle and at their end."""
    for halves in (0, 1, 2) if outer else (0,):
        yield {var: max(_extent(var) - 1, 0) * halves // 2 for var in outer}


def _extent(var: Var) -> int:
    assert var.extent is not None
    extent = int(var.extent.evaluate(lambda atom: SIZE, ON_INTEGERS))
    return extent if extent < 1 << 62 else SIZE


class _Search:
    def __init__(self, loop: For, written: frozenset[Storage], facts: Sequence[Node]) -> None:
        self._loop, self._written, self._facts = loop, written, facts

    def suspects(self, accesses: Sequence[_Access]) -> Iterator[list[_Access]]:
        """Groups whose positions differ only by what can be worked out, and that are not plainly apart."""
        groups: dict[Index, list[_Access]] = defaultdict(list)
        for access in accesses:
            unknown = _unknown_part(_position(access.element))
            values = [atom.value for atom in unknown.atoms() if isinstance(atom, Opaque)]
            steady = all(self._written.isdisjoint(each.reads) for each in values)
            if steady and not _moves(unknown.free, self._loop, access):
                groups[unknown].append(access)
        for group in groups.values():
            # Data may let only one iteration through a branch, but a loop that updates one fixed element is meant to
            # do so many times.
            fixed = {element for element in _updated(group) if self._loop.var not in element.free}
            group = [each for each in group if _is_certain(each) or each.element in fixed]
            if any(each.stored is not None for each in group) and not _are_apart(self._loop, group):
                yield group

    def race(self, group: Sequence[_Access], around: Mapping[Var, int]) -> str:
        found = [self._points(access, around) for access in sorted(group, key=lambda each: each.stored is None)]
        owners = np.repeat(np.arange(len(found)), [len(each.positions) for each in found])
        positions = np.concatenate([each.positions for each in found])
        iterations = np.concatenate([each.values[self._loop.var] for each in found])
        writes = sum(len(each.positions) for each in found if each.access.stored is not None)
        if not writes:
            return ""

        def point(n: int) -> tuple[_Access, dict[Var, Index]]:
            points, at = found[owners[n]], n - int(np.searchsorted(owners, owners[n]))
            return points.access, {var: as_index(int(values[at])) for var, values in points.values.items()}

        # An access meets another iteration's write if it meets that of the first or the last to write its element.
        order = np.lexsort((iterations[:writes], positions[:writes]))
        for ends in (
            np.searchsorted(positions[order], positions),
            np.searchsorted(positions[order], positions, "right") - 1,
        ):
            writers = order[np.clip(ends, 0, writes - 1)]
            meeting = np.flatnonzero((positions[writers] == positions) & (iterations[writers] != iterations))
            for n in itertools.chain(meeting[meeting >= writes][:1], meeting[:MAX_PAIRS]):
                if race := self._harm(*point(writers[n]), *point(n)):
                    return race
        return ""

    def _harm(self, write: _Access, here: dict[Var, Index], other: _Access, there: dict[Var, Index]) -> str:
        assert write.stored is not None
        var, element = self._loop.var, write.element.substitute(here)
        if other.stored is None:
            return f"iteration {there[var]} reads {element}, which iteration {here[var]} writes"
        value = write.stored.substitute(here)
        if value is other.stored.substitute(there) and self._written.isdisjoint(value.reads):
            return ""  # The same value in any order.
        first, second = sorted((here[var].const, there[var].const))
        return f"iterations {first} and {second} both write {element}"

    def _points(self, access: _Access, around: Mapping[Var, int]) -> _Points:
        """The access at the start and the end of the loop, and at both ends of each loop inside that."""
        element, loop = access.element, self._loop
        position = _position(element) - _unknown_part(_position(element))
        ends = [nodes.holds(each.stop - 1 - each.var) for each in (loop, *access.inner)]
        tests = [*self._facts, *access.path, *ends, *nodes.conjuncts(nodes.in_bounds(element))]
        tests = list(filter(_is_about_indices, tests))
        used = position.free.union(*[test.free for test in tests])
        samples = {each.var: _ends(each.var, 2, 2) if each.var in used else [0] for each in access.inner}
        while (count := math.prod(map(len, samples.values()))) > MAX_POINTS // 4:
            samples[max(samples, key=lambda var: len(samples[var]))].pop()
        samples[loop.var] = _ends(loop.var, min(MAX_POINTS // max(count, 1), MAX_ITERATIONS), 2)
        samples |= {var: [value] for var, value in around.items()}
        values = dict(zip(samples, np.ix_(*[np.array(each, np.int64) for each in samples.values()])))
        shape = tuple(map(len, samples.values()))
        with np.errstate(all="ignore"):
            happens = np.broadcast_to(_value(nodes.all_of(tests), values), shape)
            positions = np.broadcast_to(_at(position, values), shape)[happens]
        return _Points(access, positions, {var: np.broadcast_to(each, shape)[happens] for var, each in values.items()})


def _ends(var: Var, first: int, last: int) -> list[int]:
    values = range(_extent(var))
    return [*values[:first], *values[first:][-last:]]


def _position(element: Load) -> Index:
    return number_of(element.indices, element.source.dims)


def _unknown_part(index: Index) -> Index:
    return Index({term: scale for term, scale in index.terms.items() if any(atom.opaque for atom in term)})


def _is_certain(access: _Access) -> bool:
    return all(map(_is_about_indices, access.path)) and not any(loop.stop.opaque for loop in access.inner)


def _is_about_indices(test: Node) -> bool:
    if isinstance(test, Call):
        return test.op in ("and", "or", "not") and all(map(_is_about_indices, test.args))
    return isinstance(test, Const) or (isinstance(test, Holds) and not test.index.opaque)


def _at(index: Index, values: Mapping[Var, Array]) -> Any:
    return index.evaluate(lambda atom: values.get(atom, np.int64(SIZE)) if isinstance(atom, Var) else 0, ON_INDICES)


def _value(test: Node, values: Mapping[Var, Array]) -> Any:
    match test:
        case Holds(index):
            return _at(index, values) >= 0
        case Call(op, args):
            function = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}[op]
            return function(*[_value(arg, values) for arg in args])
    return test is nodes.TRUE
