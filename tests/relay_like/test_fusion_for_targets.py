"""What fusion does differently for a target with vectors, and for one that multiplies 16-bit floats."""

import numpy as np
import pytest

from tests.random_graphs import assert_equivalent
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.fuse_operators import fuse_operators


@pytest.mark.parametrize(
    ("filters", "size", "activation", "lanes", "kernels"),
    [
        (3, 128, "tanh", 8, 2),
        (1, 200, "sigmoid", 8, 2),
        (3, 128, "relu", 8, 1),
        (8, 128, "tanh", 8, 1),
        (3, 16, "tanh", 8, 1),
        (3, 128, "tanh", 0, 1),
    ],
)
def test_a_long_epilogue_leaves_a_convolution_that_fills_no_vector(filters, size, activation, lanes, kernels):
    b = GraphBuilder()
    image = b.conv(b.input("x", (1, 4, size, size)), np.ones((filters, 4, 1, 1), np.float32))
    assert len(fuse_operators(b.finish(b.call(activation, image)), lanes=lanes).nodes) == kernels


def test_only_narrow_values_are_stored_where_widening_is_free():
    b = GraphBuilder()
    x, y = (b.input(name, (8, 8), "float16") for name in "xy")
    wide = [b.cast(each, dtype="float32") for each in (b.matmul(x, y), y, x)]
    graph = b.finish(b.add(b.matmul(wide[0], wide[1]), wide[2]))
    fused = fuse_operators(graph, widens_freely=True)
    assert [node.output.dtype for node in fused.nodes] == ["float16", "float32"]
    assert_equivalent(graph, fused, tolerance=0)
