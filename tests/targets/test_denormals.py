"""Denormal floats are numbers like any others, as IEEE 754 has it."""

import math

import numpy as np
import pytest

from tests.kernels import assert_equal
from tests.targets.cuda.assembled import EMULATOR
from tests.targets.test_long_sums import LEVELS, compiled


@pytest.mark.parametrize("opt_level", LEVELS)
@pytest.mark.parametrize("target", ["cpu", EMULATOR, "npu"])
def test_an_entropy_with_a_denormal_guard(target, opt_level):
    def entropy(b, p):
        return b.neg(b.reduce_sum(b.mul(p, b.log(b.add(p, np.float32(1e-40))))))

    result = compiled(entropy, np.float32([0.5, 0.5, 0]), target=target, opt_level=opt_level)
    np.testing.assert_allclose(result, np.float32(math.log(2)), rtol=1e-6, strict=True)


def test_every_thread_keeps_denormals():
    x = np.full(400_000, 2e-38, "float32")
    assert_equal(compiled(lambda b, x: b.mul(x, np.float32(0.25)), x, threads=3), x * 0.25)


def test_the_exponential_underflows_gradually():
    x = np.float32([*np.linspace(-200, -80, 1201), -1e4, -3e38, -math.inf])
    np.testing.assert_allclose(compiled(lambda b, x: b.exp(x), x), np.exp(x.astype(float)), rtol=3e-7, atol=2.0**-149)
