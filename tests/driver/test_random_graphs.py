"""Random graphs, compiled at every level, against the NumPy evaluator run node by node."""

import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.random_graphs import assert_same_results, random_graph

SEEDS = [*range(40), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(40, 600))]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_level_agrees_with_the_reference(seed):
    graph, feeds = random_graph(seed)
    expected = run_graph(graph, feeds)
    for level in range(3):
        model = tw.compile(graph, opt_level=level, threads=1 + seed % 3, log=False)
        assert_same_results(model.run(feeds), expected)
