"""Branches, loops and composites. An option that names a subgraph holds that subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.errors import ModelError
from tilewright.frontends.branches import branch
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.loops import Iteration, Loop, repeat
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.subgraphs import Subgraph
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value


@converter("IF", quantized="stored")
def if_(
    b: FoldingBuilder,
    condition: Value,
    *xs: Value,
    then_subgraph_index: Subgraph,
    else_subgraph_index: Subgraph,
    resources: Resources,
) -> Any:
    if condition.dtype != "bool":
        raise ModelError(f"the condition is {condition.dtype}, not bool")
    sides = [partial(side.call, b, xs, resources) for side in (then_subgraph_index, else_subgraph_index)]
    return branch(b, condition, *sides)


@converter("WHILE", quantized="stored")
def while_(
    b: FoldingBuilder, *xs: Value, cond_subgraph_index: Subgraph, body_subgraph_index: Subgraph, resources: Resources
) -> Any:
    """What the body returns unchanged is not carried, so that weights stay constants."""
    test, body = cond_subgraph_index, body_subgraph_index
    if len(test.outputs) != 1 or not len(xs) == len(body.inputs) == len(body.outputs):
        raise ModelError(f"its condition must return one value, and its body take and return {len(xs)}")
    changing = [n for n, (old, new) in enumerate(zip(body.inputs, body.outputs)) if old[1] != new[1]]

    def with_others(carried: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, carried))
        return [current.get(n, x) for n, x in enumerate(xs)]

    def tested(values: Sequence[Value], variables: Resources) -> Iteration:
        going, *assigned = test.call(b, values, variables)
        return Iteration([*[values[n] for n in changing], *assigned], condition=going)

    def step(_: Value, carried: Sequence[Value]) -> Iteration:
        values, variables = resources.split(carried)
        return tested(*resources.split(body.call(b, with_others(values), variables)))

    first = tested(xs, resources)
    values, variables = resources.split(repeat(b, Loop(step, None, first.condition, first.carried)))
    return with_others(values) + variables.values


@converter("STABLEHLO_COMPOSITE", quantized="stored")
def composite(
    b: FoldingBuilder,
    *xs: Value,
    decomposition_subgraph_index: Subgraph,
    name: bytes,
    version: int,
    resources: Resources,
) -> Any:
    """Whatever its name and version, the decomposition says what it means."""
    return decomposition_subgraph_index.call(b, xs, resources)
