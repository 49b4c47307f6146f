"""The node tests of the `onnx` package on the emulator. Whatever passes on the CPU passes here."""

import random

import pytest

from tests.frontends import test_onnx_conformance as on_cpu
from tests.targets.cuda.assembled import compiling_for_the_emulator

SAMPLED = 25
PARTS = 8

every_case, cases = on_cpu.every_case, on_cpu.cases


def check(chosen):
    with compiling_for_the_emulator():
        on_cpu.check({case.name: on_cpu.outcome(case) for case in chosen})


def test_a_sample(cases):
    check(random.Random(1).sample(cases, SAMPLED))


def test_a_result_that_only_takes_another_shape(cases):
    check([case for case in cases if case.name == "test_reshape_reordered_last_dims"])


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case(cases, part):
    check(cases[part::PARTS])
