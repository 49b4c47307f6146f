"""The benchmark's drawn operators, whose sizes no vector divides, against ONNX Runtime."""

import pytest

import tilewright as tw
from benchmarks.operator_cases import FAMILIES
from benchmarks.operators import drawn
from benchmarks.reference import relative_error
from tests.frontends.onnx_models import run_reference
from tests.kernels import RUNNABLE_TARGETS
from tests.slices import seeds


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_drawn_case(family, seed, decide_at_random):
    if seed % 3 == 2:
        decide_at_random(seed)
    name, source, feeds = drawn(family, 100, seed * 2 + (seed % 4 == 3))
    model = tw.compile(source, RUNNABLE_TARGETS[seed // 2 % len(RUNNABLE_TARGETS)], threads=2, log=False)
    assert relative_error(model.run(feeds), run_reference(source, feeds)) < 2e-5, name
