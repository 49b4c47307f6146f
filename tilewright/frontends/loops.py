"""Loops, for any importer: unrolled into the graph if their length is known and modest, and otherwise a region."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, is_certainly, least, most
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.control import NUMBER, control_node
from tilewright.relay_like.graph import IF, MEASURE, WHILE
from tilewright.runtime.sizing import MAX_VALUE
from tilewright.te.index import Index, as_index

MAX_UNROLLED_NODES = 12_000
USUAL_TRIPS = 16  # Where a loop has no count.


class Iteration(NamedTuple):
    carried: Sequence[Any]
    stacked: Sequence[Value] = ()  # One element of each result that has one for every iteration.
    condition: Value | None = None  # Whether to go on. None does.


class Loop(NamedTuple):
    step: Callable[[Value, Sequence[Any]], Iteration]  # From the iteration's number and the carried values.
    limit: Value | None  # Of the number of iterations.
    condition: Value | None  # Without one, that of an iteration is ignored.
    carried: Sequence[Any]
    empty: Sequence[tuple[tuple[int, ...], str]] = ()  # The shape and dtype of each stacked element, if there are none.


_Axis: TypeAlias = tuple[int, int]  # Of a carried value.


def repeat(
    b: FoldingBuilder, loop: Loop, max_nodes: int = MAX_UNROLLED_NODES, region: Callable[[], list[Any]] | None = None
) -> list[Any]:
    """The carried values at the end, and then the stacked results. `region` replaces `as_region`."""
    count, condition = loop.limit, loop.condition
    for limit, what, is_right in ((count, "count", dtypes.is_integer), (condition, "condition", "bool".__eq__)):
        if limit is not None and (limit.type.size != 1 or not is_right(limit.dtype)):
            raise ModelError(f"the loop's {what} cannot be a {limit.type}")
    if count is None and condition is None:
        raise ModelError("the loop has neither a count nor a condition, so it would never end")
    if all(x is None or b.is_constant(x) for x in (count, condition)):
        with suppress(NeedsFixedSizes), b.trial():
            return _unroll(b, loop, max_nodes, plainly=True)
    if b.facts:
        try:
            with b.trial():
                results = region() if region else as_region(b, loop)
        except NeedsFixedSizes:
            if b.is_symbolic and not (count and b.is_constant(count)):
                raise
        else:
            return [b.settled(x) if isinstance(x, Value) else x for x in results]
    return _unroll(b, loop, max_nodes, plainly=False)


def _unroll(b: FoldingBuilder, loop: Loop, max_nodes: int, *, plainly: bool) -> list[Any]:
    """`plainly`, it gives up where a value decides anything, which a region would compile just once."""
    step, count, going, carried, empty = loop
    first_node, length = len(b.nodes), None if count is None else b.number(count, "the loop's count")
    rows: list[Sequence[Value]] = []
    while length is None or len(rows) < length:
        if going is not None and (plainly or b.is_symbolic) and not b.is_constant(going):
            raise NeedsFixedSizes("values end the loop, and its steps differ too much to be one region")
        if going is not None and not b.array(going, "the loop's condition").item():
            break
        # A loop that may yet end early is judged by what it has built, and another by what it will.
        built, start = len(b.nodes) - first_node + len(rows), len(b.nodes)
        if built * (length / max(len(rows), 1) if length and going is None else 1) > max_nodes:
            complaint = f"the loop must unroll to {max_nodes} nodes or fewer, since it cannot be a region here"
            raise (NeedsFixedSizes if plainly else UnsupportedError)(complaint)
        result = step(b.constant(len(rows), "int64"), carried)
        if plainly and any(node.op in (IF, WHILE, MEASURE) for node in b.nodes[start:]):
            raise NeedsFixedSizes("its body has control flow")
        carried, going = result.carried, going and (result.condition or going)
        rows.append(result.stacked)
    if not rows:
        return [*carried, *[b.zeros((0, *shape), dtype) for shape, dtype in empty]]
    return [*carried, *[b.stack(column) for column in zip(*rows)]]


def as_region(b: FoldingBuilder, loop: Loop) -> list[Value]:
    """The body is built until it is known which sizes of the carried values change, and which of those stay equal."""
    assert b.facts is not None
    generator = b.generator
    initial = [*loop.carried, *filter(None, [generator])]
    if not all(isinstance(x, Value) for x in initial):
        raise NeedsFixedSizes("a loop whose length is not known in advance can carry only tensors")
    count = _count(b, loop.limit)
    high = MAX_VALUE if count is None or count.terms else count.const
    trips = b.facts.decided("trips", USUAL_TRIPS if count is None else min(count.typical, 4 * USUAL_TRIPS), 0, high)
    kinds: dict[_Axis, Hashable] = {}  # Axes of one kind share a size.
    while True:
        first = {kind: as_index(initial[n].shape[axis]) for (n, axis), kind in kinds.items()}
        sizes = {kind: b.facts.decided("size", size.typical + trips.typical) for kind, size in first.items()}
        shapes = [[sizes.get(kinds.get((n, k)), dim) for k, dim in enumerate(x.shape)] for n, x in enumerate(initial)]
        with b.inside(b.scope.inner(is_region=True)) as scope:
            number = b.parameter(NUMBER)
            carried = [b.parameter(TensorType(tuple(shape), x.dtype)) for shape, x in zip(shapes, initial)]
            b.decided.note(number, trips)
            b.facts.note(*[count - 1 - trips] if count is not None else ())
            condition, following, rows = _trip(b, loop, number, carried, has_generator=generator is not None)
        changed = {
            (n, axis): (kinds.get((n, axis), as_index(old)), as_index(new))
            for n, (before, after) in enumerate(zip(carried, following))
            for axis, (old, new) in enumerate(zip(before.shape, after.shape))
            if old != new or (n, axis) in kinds
        }
        if changed.keys() == kinds.keys() and len(set(changed.values())) == len(sizes):
            break
        kinds = dict(changed)

    varying = {trips.atom, *(size.atom for size in sizes.values())}
    inner = [x for row in rows for x in map(as_index, row.shape) if x.free & varying or not b.facts.is_visible(x)]
    row_sizes = {size: b.facts.decided("size", size.typical) for size in dict.fromkeys(inner)}
    going = b.reshaped(loop.condition or b.constant(True), ())
    is_counted = count is not None and all(x.data is not None and x.data.all() for x in (going, condition))
    length = count if count is not None and is_counted else trips
    types = [x.type for x in carried]
    types += [TensorType((length, *[row_sizes.get(as_index(n), n) for n in row.shape]), row.dtype) for row in rows]
    regions, captured = b.close([(scope, [number, *carried], [condition, *following, *rows])])
    attributes = {"carried": len(initial), "count": count, "defines": [trips, *sizes.values(), *row_sizes.values()]}
    b.append(node := control_node(WHILE, [going, *initial, *captured], types, regions, b.sources, **attributes))
    results = list(node.outputs)
    b.generator = generator and results.pop(len(loop.carried))
    return results


def _count(b: FoldingBuilder, limit: Value | None) -> Index | None:
    """Exporters write the largest integer for a loop that has no count."""
    if limit is None:
        return None
    if b.is_constant(limit):
        count = max(int(b.array(limit, "the loop's count").item()), 0)
        return None if count >= MAX_VALUE else as_index(count)
    size = b.number(limit, "the loop's count") if b.is_symbolic else b.decided.measure(limit)
    size = least(most(size, 0), MAX_VALUE - 1) if any(x.lo < 0 for x in as_index(size).free) else most(size, 0)
    return as_index(b.decided.named(size, MAX_VALUE) if b.facts and b.facts.is_decided(as_index(size)) else size)


def _trip(
    b: FoldingBuilder, loop: Loop, number: Value, carried: Sequence[Value], *, has_generator: bool
) -> tuple[Value, list[Value], Sequence[Value]]:
    """The condition, the carried values and the rows that one trip gives."""
    b.generator = carried[-1] if has_generator else None
    result = loop.step(number, carried[: len(loop.carried)])
    following = [*result.carried, *filter(None, [b.generator])]
    condition = (loop.condition and result.condition) or b.constant(True)
    if not all(isinstance(x, Value) for x in following):
        raise NeedsFixedSizes("a loop whose length is not known in advance can carry only tensors")
    if (found := [x.dtype for x in following]) != (wanted := [x.dtype for x in carried]):
        raise ModelError(f"the loop's body takes {', '.join(wanted)}, and returns {', '.join(found)}")
    for n, (old, new) in enumerate(zip(carried, following)):
        if old.type.rank != new.type.rank:
            raise NeedsFixedSizes(f"its body takes {old.type}, and returns {new.type}")
        pairs = zip(old.shape, new.shape)
        following[n] = b.decided.refit(new, [x if is_certainly(x, y) else y for x, y in pairs])
    return b.reshape(condition, shape=()) if condition.shape else condition, following, result.stacked
