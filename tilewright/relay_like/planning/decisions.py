"""Which products are *decided on*: compared, rounded, or taken the sign of.

There the last bit counts. A count of neighbours that comes to 2.9999998 is not equal to 3, so such a convolution keeps
to the direct method, which is exact on whole numbers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.patterns import Pattern, classify
from tilewright.relay_like.registry import Trait, find_operator, has_trait
from tilewright.relay_like.types import TensorType
from tilewright.te.evaluate import evaluate

_MAX_DEPTH = 8  # Of an activation's formula.


def decided_products(graph: Graph) -> set[Node]:
    """The nodes with a product whose result reaches a decision by way of no other product."""
    products, decided = _follow_back(graph, ())
    # What a loop writes at the end of a trip, it reads at the start of the next.
    return _follow_back(graph, decided)[0] if any(node.is_control for node in graph.nodes) else products


def _follow_back(graph: Graph, ends: Iterable[Value]) -> tuple[set[Node], set[Value]]:
    """Also the values on the way, given those outputs that are decided on later."""
    products, decided = set(), set(ends)
    for node in reversed(graph.nodes):
        if (body := node.body) is not None:
            inner, values = _follow_back(body, [x for x, outer in zip(body.outputs, node.outputs) if outer in decided])
            products |= {node} if inner else set()
            decided.update(outer for x, outer in zip(body.inputs, node.inputs) if x in values)
        elif _decides(node, graph) or not decided.isdisjoint(node.outputs):
            if len(node.inputs) > 1 and classify(node) is Pattern.CONTRACTION:
                products.add(node)
            else:
                decided.update(x for x in node.inputs if dtypes.is_float(x.dtype))
    return products, decided


def _decides(node: Node, graph: Graph) -> bool:
    if has_trait(node, Trait.DISCONTINUOUS):
        return True
    if all(dtypes.is_float(x.dtype) for x in node.outputs) or not any(dtypes.is_float(x.dtype) for x in node.inputs):
        return False
    users = graph.users.get(node.outputs[0], ())
    if has_trait(node, Trait.COMPARISON) and users and all(_is_continuous(node, user, graph) for user in users):
        return False  # It is a part of an activation function.
    return not has_trait(node, Trait.IGNORES_ROUNDING)


def _is_continuous(test: Node, user: Node, graph: Graph) -> bool:
    """Whether it picks between sides that are equal where the test tips, as `where(x < 0, slope * x, x)` does."""
    if user.op != "where":
        return False
    arbitrary = (0.618 + 0.173 * n for n in itertools.count())
    known: dict[Value, Array] = {}

    def number(value: Value, depth: int) -> Array:
        if value not in known:
            node = graph.producers.get(value)
            if value.data is not None and value.data.size == 1:
                known[value] = value.data.reshape(())
            elif depth and node and _works_on_numbers(node):
                inputs, results = find_operator(node.op).sample([TensorType((), x.dtype) for x in node.inputs], {})
                [known[value]] = evaluate(results, dict(zip(inputs, [number(x, depth - 1) for x in node.inputs])))
            else:
                known[value] = np.array(next(arbitrary), dtypes.to_numpy(value.dtype))
        return known[value]

    tested, threshold = sorted(test.inputs, key=lambda x: x.data is not None)
    known[tested] = number(threshold, 0)
    return math.isclose(*[float(number(side, _MAX_DEPTH)) for side in user.inputs[1:]], rel_tol=1e-6, abs_tol=1e-9)


def _works_on_numbers(node: Node) -> bool:
    in_floats = all(dtypes.is_float(x.dtype) for x in node.inputs)
    return in_floats and not node.attrs and classify(node) is Pattern.ELEMENTWISE
