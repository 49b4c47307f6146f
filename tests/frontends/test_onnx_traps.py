"""Faults that other compilers have shipped, at every optimisation level. `driver/test_compile.py` has more."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, make_model, node, one_node, run_reference


@pytest.fixture(params=[0, 1, 2])
def run(request):
    return lambda model, feeds: tw.compile(model, opt_level=request.param, threads=2, log=False).run(feeds)


def test_output_padding_is_read(run):
    attributes = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    case = one_node("ConvTranspose", floats(1, 2, 28, 28), floats(2, 3, 3, 3), **attributes)
    [result] = run(*case)
    assert result.shape == (1, 3, 56, 56)
    assert_close(result, *run_reference(*case), atol=1e-5)


def test_batch_norm_after_a_grouped_transposed_convolution(run):
    nodes = [node("ConvTranspose", "x w", "c", group=2), node("BatchNormalization", "c scale bias mean variance")]
    weights = {"w": floats(4, 3, 3, 3), **dict(zip(("scale", "bias", "mean", "variance"), abs(floats(4, 6)) + 0.5))}
    feeds = {"x": floats(1, 4, 5, 6)}
    model = make_model(nodes, feeds, weights)
    assert_close(*run(model, feeds), *run_reference(model, feeds), atol=1e-4)


def test_outputs_do_not_alias_inputs(run):
    x = np.float32([1, 2])
    model = make_model([node("Add", "x one")], {"x": x}, {"one": np.float32(1)}, outputs="x y")
    same, more = run(model, {"x": x})
    assert (same.tolist(), more.tolist()) == ([1, 2], [2, 3])
    assert not np.shares_memory(same, x) and not np.shares_memory(same, more)


@pytest.mark.parametrize("constant", ["", "b", "ab"])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_an_integer_quotient_that_overflows_wraps_around(dtype, constant):
    lowest = np.iinfo(dtype).min
    operands = {"a": np.array([lowest, 7], dtype), "b": np.array([-1 if lowest else 1, 2], dtype)}
    feeds = {name: x for name, x in operands.items() if name not in constant}
    nodes = [node("Div", "a b"), node("Mod", "a b", "r"), node("Mod", "a b", "s", fmod=1)]
    model = make_model(nodes, feeds, {name: operands[name] for name in constant}, outputs="y r s")
    results = tw.compile(model, log=False).run(feeds)
    for found, wanted in zip(results, [[lowest, 3], [0, 1], [0, 1]], strict=True):
        assert_close(found, np.array(wanted, dtype))
