"""Operators that hold graphs. Each graph has `build(b, inputs)`, which returns its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.pytorch.table import converter
from tilewright.relay_like import Value


def _casts(given: Mapping[str, Any]) -> str | None:
    return "autocast must be decomposed first" if given["2"] else None


# These switch a mode around their body. Autocast has four arguments of its own.
converter("higher_order.wrap_with_set_grad_enabled")(lambda b, enabled, body, *operands: body.build(b, operands))
converter("higher_order.wrap_with_autocast", unless=_casts)(lambda b, *given: given[4].build(b, given[5:]))


@converter("higher_order.cond")
def cond(b: FoldingBuilder, condition: Any, yes: Any, no: Any, operands: Sequence[Any]) -> Any:
    """Only the branch that is taken is imported."""
    holds = b.number(b.convert(condition, "bool"), "the condition") if isinstance(condition, Value) else condition
    return (yes if holds else no).build(b, operands)


@converter("higher_order.while_loop")
def while_loop(b: FoldingBuilder, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    if not all(isinstance(x, Value) for x in carried):
        raise UnsupportedError("a loop can carry only tensors")

    def holds(b: FoldingBuilder, operands: Sequence[Any]) -> Value:
        [result] = test.build(b, operands)
        return b.reshape(result, shape=()) if isinstance(result, Value) else b.constant(result)

    def step(b: FoldingBuilder, number: Value, going: Value, values: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        results = body.build(b, [*values, *_restored(others, outer)])
        return Iteration(results, condition=holds(b, [*results, *_restored(others, outer)]))

    return repeat(b, Loop(step, None, holds(b, [*carried, *others]), carried, _tensors(others)))


@converter("higher_order.map_impl")
def map_rows(b: FoldingBuilder, body: Any, mapped: Sequence[Value], others: Sequence[Any]) -> Any:
    def step(b: FoldingBuilder, number: Value, going: Value, values: Sequence[Any], outer: Sequence[Any]) -> Iteration:
        rows = [b.take(x, number) for x in outer[: len(mapped)]]
        return Iteration((), body.build(b, [*rows, *_restored(others, outer[len(mapped) :])]))

    if not (count := shape_of(mapped[0])[0]):
        raise UnsupportedError("it maps over an empty axis")
    # No result is ever empty, so only their number matters.
    empty = [((), "float32")] * len(body.outputs)
    return repeat(b, Loop(step, b.constant(count, "int64"), None, (), [*mapped, *_tensors(others)], empty))


def _tensors(operands: Sequence[Any]) -> list[Value]:
    return [x for x in operands if isinstance(x, Value)]


def _restored(operands: Sequence[Any], tensors: Sequence[Value]) -> list[Any]:
    """`operands`, with the tensors as a loop's body knows them. Numbers are the same everywhere."""
    rest = iter(tensors)
    return [next(rest) if isinstance(x, Value) else x for x in operands]
