"""A mask that is a band becomes the range of attention's sums, however it is written. No other mask does."""

import numpy as np
import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.random_graphs import assert_equivalent
from tilewright import te
from tilewright.relay_like import GraphBuilder, from_text, to_text
from tilewright.relay_like.passes.skip_masked_keys import skip_masked_keys

QUERIES, KEYS = 100, 107
DIAGONALS = np.arange(KEYS) - np.arange(QUERIES)[:, None]
LOWEST = np.finfo(np.float32).min


def attention(masked, queries=QUERIES, keys=KEYS):
    b = GraphBuilder()
    q, k, v = (b.input(name, (2, length, 5)) for name, length in zip("qkv", (queries, keys, keys)))
    return b.finish(b.matmul(b.softmax(masked(b, b.matmul(q, b.transpose(k, perm=(0, 2, 1))))), v))


def causal(b, scores):
    rows, columns = (b.arange(count=size) for size in scores.shape[1:])
    return b.where(b.less(b.reshape(rows, shape=(scores.shape[1], 1)), columns), -np.inf, scores)


def biased(shown, hidden=-np.inf):
    return lambda b, scores: b.add(np.where(shown, 0, hidden).astype(np.float32), scores)


@pytest.mark.parametrize(
    ("masked", "band"),
    [
        (causal, (None, 0)),
        (biased(DIAGONALS <= 7, LOWEST), (None, 7)),
        (biased(abs(DIAGONALS - 1) <= 20), (-19, 21)),
        (lambda b, scores: b.where(np.stack([DIAGONALS >= -3] * 2), scores, LOWEST), (-3, None)),
        (biased(DIAGONALS <= 0, -1e4), None),  # A score may outweigh it.
        (biased(DIAGONALS < 0), None),  # The first query sees nothing.
        (biased(DIAGONALS >= 8), None),  # Nor does the last.
        (biased(abs(DIAGONALS) > 2), None),
        (biased(np.stack([DIAGONALS <= 0, DIAGONALS <= 1])), None),
        (biased((DIAGONALS <= 0) ^ (np.arange(QUERIES * KEYS).reshape(QUERIES, KEYS) == 5000)), None),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bands_are_found(masked, band):
    graph = attention(masked)
    result = skip_masked_keys(graph)
    assert result.nodes[-1].attrs.get("band") == band
    assert_equivalent(graph, from_text(to_text(result)), tolerance=1e-5)


def test_causal_attention_of_any_length_is_right_and_hides_later_tokens():
    length = te.var("length").node.as_index()
    model = tw.compile(attention(causal, length, length), log=False, threads=2)
    for count in 1, 17, 150:
        feeds = dict(zip("qkv", np.random.default_rng(count).standard_normal((3, 2, count, 5), np.float32)))
        [expected] = run_graph(attention(causal, count, count), feeds)
        feeds["v"][0, -1] = expected[0, -1] = np.nan
        np.testing.assert_allclose(model.run(feeds)[0], expected, atol=1e-5)


def test_memory_is_linear_in_the_length():
    reports = [tw.compile(attention(causal, n, n), log=False, threads=2).report for n in (1024, 8192)]
    short, long = (report.arena_bytes + report.weight_bytes for report in reports)
    assert long <= 8.5 * short and long < 8192**2 / 4
