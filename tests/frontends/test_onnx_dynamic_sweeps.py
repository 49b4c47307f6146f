"""The standard's node tests and random graphs, with names for some sizes: compiled once, and run at several."""

import random

import numpy as np
import pytest

from tests.frontends.dynamic_models import agrees, one_build, opened, resized
from tests.frontends.onnx_models import assert_close
from tests.frontends.test_onnx_conformance import EXACT, REFUSED, as_array, cases, every_case  # noqa: F401
from tests.random_onnx.models import random_sample

SAMPLED = 10
OTHER_SIZES = (2, 3, 5, 7, 8, 13, 18, 33)


def open_sizes(shape, rng):
    """Batches, lengths, heights and widths. A size that is also that of the channels or the features stays."""
    fixed = {1, 0, *shape[1:2] * (len(shape) > 3), *shape[-1:] * (1 < len(shape) < 4)}
    return {size for size in shape if size not in fixed and rng.random() < 0.8}


def other_feeds(feeds, sizes, rng):
    yield resized(feeds, dict.fromkeys(sizes, 1))
    for _ in range(3):
        yield resized(feeds, {size: rng.choice((1, size, size + 1, *OTHER_SIZES)) for size in sizes})


def check_node_test(case, folder):
    """Whether it has one build."""
    (inputs, expected), rng = case.data_sets[0], random.Random(case.name)
    feeds = {port.name: as_array(x) for port, x in zip(case.model.graph.input, inputs)}
    sizes = open_sizes(next(iter(feeds.values())).shape, rng) if feeds else ()
    model, feeds = opened(case.model, feeds, sizes)
    if not sizes or (compiled := one_build(model, folder)) is None:
        return False
    for result, wanted in zip(compiled.run(feeds), map(as_array, expected), strict=True):
        assert_close(result, wanted, max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol, case.atol)
    return True


def plain(all_cases):
    return [case for case in all_cases if case.name not in REFUSED and case.name not in EXACT]


def test_some_node_tests(cases, tmp_path):  # noqa: F811
    chosen = random.Random(1).sample([case for case in plain(cases) if "attention" not in case.name], SAMPLED)
    assert sum(check_node_test(case, tmp_path) for case in chosen) >= SAMPLED // 2


@pytest.mark.full
def test_every_node_test(cases, tmp_path):  # noqa: F811
    built, errors = 0, []
    for case in plain(cases):
        try:
            built += check_node_test(case, tmp_path)
        except Exception as error:
            errors.append(f"{case.name}: {error}")
    assert not errors, "\n".join(errors)
    assert built > len(cases) / 2


def check_random_graph(seed, folder):
    """How many sets of sizes were compared."""
    sample, rng = random_sample(seed), random.Random(seed)
    sizes = open_sizes(sample.inputs[0].shape, rng)
    model, feeds = opened(sample.model, sample.feeds, sizes)
    if not sizes or (compiled := one_build(model, folder, opt_level=2 * bool(seed % 5))) is None:
        return 0
    assert agrees(compiled, model, feeds)
    # With other elements in a sum, rounding may take a value over the edge of a comparison.
    steady = not any(not x.exact for x in sample.computed) or all(x.dtype.kind == "f" for x in sample.computed)
    with np.errstate(all="ignore"):
        return 1 + sum(agrees(compiled, model, other) for other in other_feeds(feeds, sizes, rng) if steady)


def test_some_random_graphs(tmp_path):
    assert sum(check_random_graph(seed, tmp_path) for seed in range(9)) >= 10


@pytest.mark.full
@pytest.mark.parametrize("first", range(0, 400, 50))
def test_many_random_graphs(first, tmp_path):
    assert sum(check_random_graph(seed, tmp_path) for seed in range(first, first + 50)) >= 50
