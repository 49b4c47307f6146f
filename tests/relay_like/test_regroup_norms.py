"""Group norm, as importers write it and as one operator, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.random_graphs import assert_equivalent
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.regroup_norms import regroup_norms


def through_rows(shape, grouped, scale_shape, axis=2):
    b, rng = GraphBuilder(), np.random.default_rng(0)
    scale, bias = (b.constant(rng.standard_normal(scale_shape, np.float32)) for _ in range(2))
    rows = b.layer_norm(b.reshape(b.input("x", shape), shape=grouped), scale, bias, axis=axis)
    return b.finish(b.reshape(rows, shape=shape))


@pytest.mark.parametrize(
    ("grouped", "scale_shape", "axis", "is_regrouped"),
    [
        ((2, 4, 60), (4, 1), 2, True),
        ((2, 4, 3, 20), (4, 3, 1), 2, True),
        ((2, 4, 60), (60,), 2, False),  # Scales for each pixel.
        ((2, 4, 6, 10), (4, 6, 1), 2, False),  # For each half of a channel.
        ((2, 5, 48), (1,), 2, False),  # Groups that end inside a channel.
        ((2, 4, 3, 20), (1,), 3, False),
        ((4, 2, 60), (1,), 2, False),
    ],
)
def test_only_whole_channels_are_regrouped(grouped, scale_shape, axis, is_regrouped):
    graph = through_rows((2, 12, 4, 5), grouped, scale_shape, axis)
    result = regroup_norms(graph)
    assert any(node.op == "group_norm" for node in result.nodes) == is_regrouped
    assert_equivalent(graph, result, tolerance=1e-5)


def test_a_large_mean_does_not_cancel():
    b, x = GraphBuilder(), np.random.default_rng(0).integers(80_000, 80_004, (2, 6, 2, 4)).astype(np.float32)
    [found] = tw.compile(b.finish(b.group_norm(b.input("x", x.shape), groups=3)), log=False).run({"x": x})
    rows = x.reshape(2, 3, -1).astype(float)
    expected = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(found, expected.reshape(x.shape), atol=1e-5)


def test_groups_must_divide_the_channels():
    b = GraphBuilder()
    with pytest.raises(tw.ModelError, match="channels in 4 equal groups"):
        b.group_norm(b.input("x", (1, 6, 5)), groups=4)
