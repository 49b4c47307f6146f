"""Branches and loops. An option that names a subgraph holds that subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.tflite.subgraphs import Subgraph
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value


@converter("IF", quantized="stored")
def if_(
    b: FoldingBuilder, condition: Value, *xs: Value, then_subgraph_index: Subgraph, else_subgraph_index: Subgraph
) -> Any:
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    return branch(b, condition, partial(then_subgraph_index.call, b, xs), partial(else_subgraph_index.call, b, xs))


@converter("WHILE", quantized="stored")
def while_(b: FoldingBuilder, *xs: Value, cond_subgraph_index: Subgraph, body_subgraph_index: Subgraph) -> Any:
    """What the body returns unchanged is not carried, so that weights stay constants."""
    test, body = cond_subgraph_index, body_subgraph_index
    if len(test.outputs) != 1 or not len(xs) == len(body.inputs) == len(body.outputs):
        raise ModelError(f"its condition must return one value, and its body take and return {len(xs)}")
    changing = [n for n, (old, new) in enumerate(zip(body.inputs, body.outputs)) if old[1] != new[1]]

    def with_others(carried: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, carried))
        return [current.get(n, x) for n, x in enumerate(xs)]

    def step(_: Value, carried: Sequence[Value]) -> Iteration:
        results = body.call(b, with_others(carried))
        return Iteration([results[n] for n in changing], condition=test.call(b, results)[0])

    return with_others(repeat(b, Loop(step, None, test.call(b, xs)[0], [xs[n] for n in changing])))
