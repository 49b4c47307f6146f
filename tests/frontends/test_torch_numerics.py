"""Operators that are made of several: they round once, and keep a NaN to the outputs that read it."""

import math

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tests.frontends.torch_models import Function, normal


def run(function, *inputs, **options):
    return torch.as_tensor(tw.compile(Function(function), example_inputs=inputs, log=False, **options)(*inputs))


@pytest.mark.parametrize("opt_level", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_of_16_bit_floats_are_rounded_once(dtype, opt_level):
    def sums(rows, at):
        bags = [
            functional.embedding_bag(at, rows, at[:1], mode="sum"),
            functional.embedding_bag(at, rows, at[:1], mode="mean"),
            functional.embedding_bag(at, rows, at[:1], mode="sum", per_sample_weights=rows[:, 1]),
        ]
        return torch.cat([rows.new_zeros(1, 2).index_add(0, at, rows), *bags])

    rows, at = torch.tensor([1, 0.7], dtype=dtype).repeat(3000, 1), torch.zeros(3000, dtype=torch.long)
    expected = sums(rows.double(), at).to(dtype)
    torch.testing.assert_close(run(sums, rows, at, opt_level=opt_level), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (7, 9)), ("bicubic", (7, 9)), ("bilinear", (17, 19))])
def test_a_nan_stays_in_the_windows_of_an_antialiased_resize(mode, size):
    def resize(x):
        return functional.interpolate(x, size=size, mode=mode, antialias=True)

    x = normal(1, 2, 20, 24)
    x[0, 0, 7, 9], x[0, 1, 19, 23] = math.nan, math.inf
    torch.testing.assert_close(run(resize, x), resize(x), equal_nan=True)
