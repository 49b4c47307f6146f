"""Large windows are pooled one axis at a time, with the same result."""

import pytest

from tests.random_graphs import assert_equivalent
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.separate_pools import separate_pools


@pytest.mark.parametrize(
    ("op", "attributes", "count"),
    [
        ("max_pool", {"kernel": (5, 7), "pads": ((2, 1), (0, 3)), "dilations": (2, 1)}, 2),
        ("average_pool", {"kernel": (7, 6), "pads": ((3, 1), (2, 2)), "strides": (3, 2), "ceil_mode": True}, 2),
        ("average_pool", {"kernel": (7, 6), "pads": ((3, 1), (2, 2)), "count_include_pad": True}, 2),
        ("sum_pool", {"kernel": (5, 5, 5)}, 3),
        ("max_pool", {"kernel": (3, 3)}, 1),
        ("max_pool", {"kernel": (1, 12)}, 1),
        ("average_pool", {"kernel": (6, 6), "strides": (6, 6)}, 1),
    ],
)
def test_pools(op, attributes, count):
    b = GraphBuilder()
    graph = b.finish(b.call(op, b.input("x", (1, 2, *[13] * len(attributes["kernel"]))), **attributes))
    result = separate_pools(graph)
    assert len(result.nodes) == count
    assert_equivalent(graph, result, tolerance=1e-6)
