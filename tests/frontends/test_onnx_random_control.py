"""Random models with control flow compile once, and their files agree with NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.random_control import Block, random_control
from tilewright.driver.importing import general_import
from tilewright.driver.opening import open_source
from tilewright.relay_like import from_text, to_text

QUICK, ALL = 16, 2000


def assert_agrees(model, calls):
    for feeds, expected in calls:
        for found, wanted in zip(model.run(feeds), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= QUICK)) for n in range(ALL)])
def test_a_saved_model_agrees_with_numpy(seed, tmp_path):
    source, calls = random_control(seed)
    tw.compile(source, log=False, threads=1 + seed % 2, opt_level=(2, 2, 1, 0, 2)[seed % 5]).save(tmp_path / "m.twm")
    assert_agrees(tw.load(tmp_path / "m.twm"), calls)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 4)) for n in range(150)])
def test_the_text_form_keeps_the_meaning(seed):
    source, calls = random_control(ALL + seed)
    opened = open_source(source)
    graph = from_text(text := to_text(general_import(opened, opened.inputs).whole_graph()))
    assert to_text(graph) == text
    assert_agrees(tw.compile(graph, log=False), calls)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cuda:emulate=true", "npu"])
@pytest.mark.parametrize("seed", range(30))
def test_a_device_agrees_too(target, seed):
    """Its kernels take no sizes, so most of these are compiled for their values. The NPU takes no float products."""
    source, calls = random_control(seed, without=[Block.product])
    assert_agrees(tw.compile(source, target, log=False), calls[:2])
