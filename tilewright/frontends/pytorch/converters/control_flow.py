"""Operators that hold graphs. Each graph has `build(b, inputs)`, which returns its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.pytorch.table import converter
from tilewright.frontends.symbolic.integers import indicator
from tilewright.relay_like import Value


def _casts(given: Mapping[str, Any]) -> str | None:
    return "autocast must be decomposed first" if given["2"] else None


# These switch a mode around their body. Autocast has four arguments of its own.
converter("higher_order.wrap_with_set_grad_enabled")(lambda b, enabled, body, *operands: body.build(b, operands))
converter("higher_order.wrap_with_autocast", unless=_casts)(lambda b, *given: given[4].build(b, given[5:]))


@converter("higher_order.cond")
def cond(b: FoldingBuilder, condition: Any, yes: Any, no: Any, operands: Sequence[Any]) -> Any:
    return branch(b, condition, partial(yes.build, b, operands), partial(no.build, b, operands))


@converter("higher_order.while_loop")
def while_loop(b: FoldingBuilder, test: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    """A Python integer is carried as a tensor."""

    def as_tensors(operands: Sequence[Any]) -> list[Value]:
        return [x if isinstance(x, Value) else b.constant(x, "int64") for x in operands]

    def as_given(tensors: Sequence[Value]) -> list[Any]:
        return [x if isinstance(first, Value) else b.number(x, "a counter") for x, first in zip(tensors, carried)]

    def holds(operands: Sequence[Any]) -> Value:
        [result] = test.build(b, [*operands, *others])
        return (
            b.reshape(result, shape=())
            if isinstance(result, Value)
            else b.convert(b.constant(indicator(result)), "bool")
        )

    def step(number: Value, values: Sequence[Any]) -> Iteration:
        results = body.build(b, [*as_given(values), *others])
        return Iteration(as_tensors(results), condition=holds(results))

    return as_given(repeat(b, Loop(step, None, holds(carried), as_tensors(carried))))


@converter("higher_order.map_impl")
def map_rows(b: FoldingBuilder, body: Any, mapped: Sequence[Value], others: Sequence[Any]) -> Any:
    def step(number: Value, values: Sequence[Any]) -> Iteration:
        return Iteration((), body.build(b, [*[b.take(x, number) for x in mapped], *others]))

    if mapped[0].shape[0] == 0:
        raise UnsupportedError("it maps over an empty axis")
    # No unrolled result is ever empty, so only their number matters.
    empty = [((), "float32")] * len(body.outputs)
    return repeat(b, Loop(step, b.constant(shape_of(mapped[0])[0], "int64"), None, (), empty))
