"""Loops, for any importer: unrolled into the graph if their length is known and modest, and otherwise a partition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

from tilewright import dtypes
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.partitioning import Function, WouldPartition
from tilewright.frontends.problems import blame
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.graph import INTERNAL
from tilewright.runtime.partitions import Repeat
from tilewright.runtime.ports import Port

MAX_UNROLLED_NODES = 12_000


class Iteration(NamedTuple):
    carried: Sequence[Any]
    stacked: Sequence[Value] = ()  # One element of each result that has one for every iteration.
    condition: Value | None = None  # Whether to go on. None leaves it as it was.


# From the builder, the iteration's number, the condition, the carried values and the invariant ones.
Step: TypeAlias = Callable[[FoldingBuilder, Value, Value, Sequence[Any], Sequence[Any]], Iteration]


class Loop(NamedTuple):
    step: Step  # It may be given another builder, so it must use no value but its arguments.
    limit: Value | None  # Of the number of iterations.
    condition: Value | None  # Without one, that of an iteration is ignored.
    carried: Sequence[Any]
    invariant: Sequence[Any]
    empty: Sequence[tuple[tuple[int, ...], str]] = ()  # The shape and dtype of each stacked element, if there are none.


def repeat(b: FoldingBuilder, loop: Loop, max_nodes: int = MAX_UNROLLED_NODES) -> list[Any]:
    """The carried values at the end, and then the stacked results."""
    count, condition = loop.limit, loop.condition
    for limit, what, is_right in ((count, "count", dtypes.is_integer), (condition, "condition", "bool".__eq__)):
        if limit is not None and (limit.type.size != 1 or not is_right(limit.dtype)):
            raise ModelError(f"the loop's {what} cannot be a {limit.type}")
    if count is None and condition is None:
        raise ModelError("the loop has neither a count nor a condition, so it would never end")
    checks, generator = len(b.partitioner.checks), b.generator
    unrolled = _unroll(b, loop, max_nodes)
    if unrolled is not None:
        return unrolled
    del b.partitioner.checks[checks:]
    if b.facts:
        raise NeedsFixedSizes("it is a loop that cannot be unrolled, since its steps are too many or not known")
    if generator is None:
        return _as_partition(b, loop)
    b.generator, *results = _as_partition(b, _carrying(generator, loop))
    return results


def _carrying(generator: Value, loop: Loop) -> Loop:
    """With the generator of random numbers as its first carried value."""

    def step(b: FoldingBuilder, number: Value, going: Value, values: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        b.generator, *own = values
        result = loop.step(b, number, going, own, outer)
        return result._replace(carried=[b.generator, *result.carried])

    return loop._replace(step=step, carried=[generator, *loop.carried])


def _unroll(b: FoldingBuilder, loop: Loop, max_nodes: int) -> list[Any] | None:
    """None if that turns out to be impossible. The nodes that were built until then are never used."""
    step, count, condition, carried, invariant, empty = loop
    # Only tensors can pass between partitions, so a loop over anything else is unrolled for each length that it has.
    must = not all(isinstance(value, Value) for value in (*carried, *invariant))
    if count is not None and not (must or b.is_constant(count)):
        return None
    going, first_node = condition or b.constant(True), len(b.nodes)
    rows: list[Sequence[Value]] = []
    length = None if count is None else b.number(count, "the loop's count")
    while length is None or len(rows) < length:
        if condition is not None and not (must or b.is_constant(going)):
            return None
        if condition is not None and not b.number(going, "the loop's condition"):
            break
        # A loop that may yet end early is judged by what it has built, and another by what it will.
        built = len(b.nodes) - first_node + len(rows)
        if built * (length / max(len(rows), 1) if length and condition is None else 1) > max_nodes:
            if must:
                raise UnsupportedError(
                    f"a loop over other things than tensors must unroll to {max_nodes} nodes or fewer"
                )
            return None
        try:
            # Unrolled, a body that asks for values would be compiled anew for every history of answers.
            with nullcontext() if must else b.partitioner.without_questions():
                result = step(b, b.constant(len(rows), "int64"), going, carried, invariant)
        except WouldPartition:
            return None
        carried, going = result.carried, result.condition or going
        rows.append(result.stacked)
    if not rows:
        return [*carried, *[b.zeros((0, *shape), dtype) for shape, dtype in empty]]
    return [*carried, *[b.stack(column) for column in zip(*rows)]]


def _as_partition(b: FoldingBuilder, loop: Loop) -> list[Value]:
    step, count, condition, carried, invariant, empty = loop
    # Weights stay constants of the body, where they can be packed.
    weights = {
        x: Value(x.name, x.type, b.array(x, "a weight")) if x.data is None else x for x in invariant if b.is_constant(x)
    }
    passed, sources = [value for value in invariant if value not in weights], b.sources

    def build(inner: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        number, going, *rest = inputs
        inside = weights | dict(zip(passed, rest[len(carried) :]))
        inner.sources = sources
        with blame(f'node "{sources[-1]}"' if sources else ""):
            result = step(inner, number, going, rest[: len(carried)], [inside[value] for value in invariant])
        outputs = [result.condition or going, *result.carried, *result.stacked]
        if not all(isinstance(value, Value) for value in outputs):
            raise UnsupportedError("a loop whose length is not known in advance can return only tensors")
        found, wanted = ([x.dtype for x in group] for group in (outputs[: len(carried) + 1], (going, *carried)))
        if found != wanted:
            raise ModelError(f"the loop's body takes {', '.join(wanted)}, and returns {', '.join(found)}")
        return outputs

    kinds = ["int64", "bool", *(value.dtype for value in (*carried, *passed))]
    ports = tuple(Port(f"{INTERNAL}loop {n}>", None, dtype) for n, dtype in enumerate(kinds))
    body = Function(ports, build, tuple(map(str, range(1 + len(carried) + len(empty)))))
    slots, limits = b.partitioner.slots, (count, condition)

    def question() -> Repeat:
        first, second = (None if limit is None else slots[limit] for limit in limits)
        own, outer = (tuple(slots[value] for value in group) for group in (carried, passed))
        return Repeat(b.origin("its loop runs as long as values say"), first, second, own, outer, tuple(empty))

    types = b.partitioner.ask([*filter(None, limits), *carried, *passed], question, body)
    return [b.outside_value(TensorType(shape, dtype)) for shape, dtype in types]
