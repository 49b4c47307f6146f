"""Comparing a model with a reference at several optimisation levels, on a few seeds in CI and many in full runs."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, make_model, node, run_reference


def seeds(quick, many):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, many))]


def combinations(*choices, quick):
    """Every combination, of which those with the numbers `quick` run in CI."""
    cases = enumerate(itertools.product(*choices))
    return [pytest.param(*case, marks=() if n in quick else pytest.mark.full) for n, case in cases]


def check(model, feeds, expected=None, levels=(0, 2)):
    for level in levels:
        results = tw.compile(model, threads=2, opt_level=level, log=False).run(feeds)
        for result, wanted in zip(results, expected or run_reference(model, feeds), strict=True):
            assert_close(result, np.asarray(wanted), atol=2e-5)


def applied(op, *inputs, opset=22, **attributes):
    feeds = {f"x{n}": array for n, array in enumerate(inputs)}
    return make_model([node(op, " ".join(feeds), **attributes)], feeds, opset=opset), feeds
