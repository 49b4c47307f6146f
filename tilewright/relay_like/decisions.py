"""Which products are *decided on*: compared, rounded, or taken the sign of.

There the last bit counts. A count of neighbours that comes to 2.9999998 is not equal to 3, so such a convolution keeps
to the direct method, which is exact on whole numbers.
"""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import dtypes
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.patterns import Pattern, classify

_STEPS = ("sign", "round", "floor", "ceil")  # The decisions whose results are floats.


def decided_products(graph: Graph) -> set[Node]:
    """The nodes with a product whose result reaches a decision by way of no other product."""
    return _follow_back(graph, ())[0]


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
    if node.op in _STEPS:
        return True
    if all(dtypes.is_float(x.dtype) for x in node.outputs) or not any(dtypes.is_float(x.dtype) for x in node.inputs):
        return False
    # An activation such as `where(x < 0, slope * x, x)` comes to nearly the same on either side of its test.
    users, tested = graph.users.get(node.outputs[0]), {x for x in node.inputs if x.data is None}
    return not (users and all(user.op == "where" and not tested.isdisjoint(user.inputs[1:]) for user in users))
