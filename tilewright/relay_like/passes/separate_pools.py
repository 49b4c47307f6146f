"""Pooling over large windows that overlap, one axis at a time: 13 by 13 elements then take 26 steps, and not 169."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright.dtypes import HALVES
from tilewright.relay_like.graph import Graph, Node
from tilewright.relay_like.passes.rewrite import Pattern, Replacement, Rewriter, rewrite
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler

PASS_STEPS = 8  # Storing an element and reading it again costs as much.
_IDLE = {"kernel": 1, "strides": 1, "dilations": 1, "pads": (0, 0)}


def separate_pools(graph: Graph, sampler: GraphSampler = DEFAULTS) -> Graph:
    return rewrite(graph, [(Pattern(frozenset({"max_pool", "average_pool", "sum_pool"})), partial(_separate, sampler))])


def _separate(sampler: GraphSampler, b: Rewriter, pool: Node) -> Replacement:
    """The first axis goes first. Its windows are whole lines apart, so it runs in vectors in any layout."""
    [x], kernel = pool.inputs, pool.attrs["kernel"]
    if x.dtype in HALVES or not all(isinstance(size, int) for size in kernel):
        return None
    strides = pool.attrs["strides"] or (1,) * len(kernel)
    axis = next((axis for axis, size in enumerate(kernel) if size > 1), 0)
    rest = math.prod(kernel[axis + 1 :])
    pays = kernel[axis] * math.prod(strides[axis + 1 :]) + rest + PASS_STEPS < math.prod(kernel)
    if not sampler.choose("separable", [pool], (False, rest > 1), pays):
        return None

    def along(is_first: bool) -> dict[str, Any]:
        given = {name: values for name in _IDLE if (values := pool.attrs[name])}
        return {
            name: tuple(value if (n == axis) == is_first else _IDLE[name] for n, value in enumerate(values))
            for name, values in given.items()
        }

    return b.redo(pool, b.redo(pool, x, **along(True)), **along(False))
