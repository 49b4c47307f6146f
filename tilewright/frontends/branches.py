"""Branches, for any importer: those of the source model, and those that a converter takes on a size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tilewright.errors import InputError, ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.scopes import Scope
from tilewright.frontends.symbolic.integers import (
    Condition,
    NeedsFixedSizes,
    SymInt,
    Undecided,
    assume,
    is_certainly,
    negated,
)
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.control import control_node
from tilewright.relay_like.graph import IF
from tilewright.te.index import Index, as_index

MAX_CASES = 32  # That one node is converted for.

Build = Callable[[], Any]


@runtime_checkable
class Gathering(Protocol):
    """What holds any number of tensors, and so has no form that two branches must share."""

    def common_form(self, other: Any) -> Callable[[FoldingBuilder, Any], Any]:
        """A function that puts either into one form, which is made of the same tensors for both."""


class _Side(NamedTuple):
    scope: Scope
    result: Any


class _UnequalRanks(NeedsFixedSizes):
    pass


def branch(b: FoldingBuilder, condition: Any, then: Build, otherwise: Build) -> Any:
    """The result of one of two functions: tensors and sizes, in any lists and dataclasses.

    The condition is a bool, a tensor of one, or a comparison of sizes.
    """
    holds = b.truth(condition, "the condition") if isinstance(condition, Value) else condition
    if not isinstance(holds, Condition):
        return (then if holds else otherwise)()
    assert b.facts is not None
    claims = holds.index, negated(holds).index
    sides = [_side(b, claim, build) for claim, build in zip(claims, (then, otherwise))]
    if isinstance(sides[0], _Side) and isinstance(sides[1], _Side):
        try:
            return _joined(b, holds.index, sides[0], sides[1])
        except _UnequalRanks:
            if b.facts.is_decided(holds.index):
                raise
        # PyTorch squeezes an axis only if it is 1. What follows tends to work for just one of the ranks.
        taken = int(not b.facts.choose(holds.index.typical >= 0))
        b.facts.narrow(claims[taken], f"{b.origin('the rank of its result')} was chosen for other sizes")
    elif isinstance(sides[0], _Side) or isinstance(sides[1], _Side):
        taken = int(isinstance(sides[1], _Side))
        b.facts.narrow(claims[taken], str(sides[1 - taken]))
    else:
        raise sides[0]
    return (then, otherwise)[taken]()


def by_cases(b: FoldingBuilder, convert: Build) -> Any:
    """If a converter branches on a size in Python, it is run again for either outcome, and the graph branches."""
    cases = 1

    def attempt() -> Any:
        nonlocal cases
        generator = b.generator
        try:
            result = convert()
            return list(result) if isinstance(result, Iterator) else result
        except Undecided as undecided:
            if (cases := cases + 1) > MAX_CASES or not b.is_symbolic:
                raise NeedsFixedSizes(str(undecided)) from None
            b.generator, condition = generator, undecided.condition
        return branch(b, condition, attempt, attempt)

    return attempt()


def one_of(number: Any, options: Sequence[int], complaint: str) -> int:
    """A number that values decide, in a converter, which is then run for each of the options."""
    options = sorted(option for option in options if (number == option) is not False)
    while len(options) > 1:
        half = len(options) // 2
        options = options[:half] if number < options[half] else options[half:]
    if not (options and assume(number == options[0], complaint)):
        raise ModelError(complaint)
    return options[0]


def _side(b: FoldingBuilder, claim: Index, build: Build) -> _Side | ModelError | InputError:
    """Or the error, if the model is at fault there. That counts only if the branch is taken."""
    assert b.facts is not None
    choices, first_error = b.facts.choices_made, None
    while True:
        try:
            with b.inside(b.scope.inner(is_region=True)) as scope:
                b.facts.note(claim)
                return _Side(scope, build())
        except (ModelError, InputError) as error:
            first_error = first_error or error
            if not b.facts.turn_back(choices):
                if isinstance(first_error, NeedsFixedSizes):
                    raise first_error from None
                return first_error


def _joined(b: FoldingBuilder, holds: Index, *sides: _Side) -> Any:
    assert b.facts is not None
    pairs: list[list[Value]] = []

    def on_each(function: Callable[[Any], Any], things: Sequence[Any]) -> list[Any]:
        results = []
        for side, thing in zip(sides, things):
            with b.inside(side.scope):
                results.append(function(thing))
        return results

    def pair_up(first: Any, second: Any) -> Callable[[Sequence[Value]], Any]:
        """Notes the pairs of tensors, and returns what puts the same things together from the node's results."""
        if first is second:
            return lambda _: first
        if isinstance(first, Gathering):
            first, second = on_each(partial(first.common_form(second), b), (first, second))
        if isinstance(first, Value) and isinstance(second, Value):
            pairs.append([first, second])
            return itemgetter(len(pairs) - 1)
        if all(type(x) in (int, SymInt) for x in (first, second)) and as_index(first) != as_index(second):
            number = pair_up(*on_each(lambda x: b.constant(x, "int64"), (first, second)))
            return lambda results: b.number(number(results), "a size")
        if type(first) is type(second) and isinstance(first, tuple | list) and len(first) == len(second):
            items, make = list(map(pair_up, first, second)), getattr(first, "_make", type(first))
            return lambda results: make(item(results) for item in items)
        if type(first) is type(second) and is_dataclass(first) and not isinstance(first, type):
            parts = {x.name: pair_up(getattr(first, x.name), getattr(second, x.name)) for x in fields(first)}
            return lambda results: replace(first, **{name: part(results) for name, part in parts.items()})
        if type(first) is not type(second) or (first == second) is not True:
            raise NeedsFixedSizes("its branches return different kinds of things")
        return lambda _: first

    rebuild = pair_up(*[side.result for side in sides])
    generator = pair_up(*[side.scope.generator for side in sides])
    new_sizes: dict[tuple[Index, Index], Index] = {}

    def common(*sizes: Index) -> Index:
        """One of the two, if it is defined outside and is right for both."""
        assert b.facts is not None
        for size in sorted(dict.fromkeys(sizes), key=lambda each: not each.terms):
            if b.facts.is_visible(size) and all(on_each(partial(is_certainly, size), sizes)):
                return size
        if sizes not in new_sizes:
            new_sizes[sizes[0], sizes[1]] = b.facts.decided("size", max(1, *(size.typical for size in sizes)))
        return new_sizes[sizes[0], sizes[1]]

    types = []
    for pair in pairs:
        if pair[0].dtype != pair[1].dtype or pair[0].type.rank != pair[1].type.rank:
            raise _UnequalRanks(f"its branches return {pair[0].type} and {pair[1].type}")
        shape = [common(*map(as_index, sizes)) for sizes in zip(pair[0].shape, pair[1].shape)]
        types.append(TensorType(tuple(shape), pair[0].dtype))

        def respelled(x: Value, shape: Sequence[Index] = shape) -> Value:
            return b.decided.refit(
                x, [own if size in new_sizes.values() else size for own, size in zip(x.shape, shape)]
            )

        pair[:] = on_each(respelled, pair)
    regions, operands = b.close([(side.scope, (), [pair[n] for pair in pairs]) for n, side in enumerate(sides)])
    b.append(node := control_node(IF, operands, types, regions, b.sources, holds=holds, defines=[*new_sizes.values()]))
    b.generator = generator(node.outputs)
    return rebuild(node.outputs)
