"""Converters that users register."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, parse
from tilewright import te
from tilewright.frontends.onnx.table import CONVERTERS
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.registry import OPERATORS, operator

X = floats(2, 3)


@pytest.fixture(autouse=True)
def forget_converters():
    before = dict(CONVERTERS)
    yield
    CONVERTERS.clear()
    CONVERTERS.update(before)


def register(function, **options):
    tw.onnx_converter("Scale", domain="acme", **options)(function)


def scaling(call="<by = 3.0> (x)", rows="2", version=1, rest=""):
    return parse(f"g (float[{rows}, 3] x) => (y) {{ y = acme.Scale {call} }} {rest}", f'"": 20, "acme": {version}')


@pytest.mark.parametrize(("rows", "dtype"), [("2", "float64"), ("n", "float64")])
def test_the_type_of_the_result_may_be_undeclared(rows, dtype):
    register(lambda b, x, *, by: b.mul(b.cast(x, dtype="float64"), by))
    model = tw.compile(scaling(rows=rows), log=False)
    assert model.outputs[0].dtype == dtype
    assert_close(model(X), X.astype("float64") * 3)


def test_each_opset_takes_the_latest_converter_before_it():
    register(lambda b, x, *, by: b.mul(x, by))
    register(lambda b, x, *, by: b.div(x, by), since=3)
    for version, expected in [(2, X * 3), (4, X / 3)]:
        assert_close(tw.compile(scaling(version=version), log=False)(X), expected)


def test_a_converter_takes_precedence_over_a_function():
    register(lambda b, x: b.neg(x))
    function = '<domain: "acme", opset_import: ["": 20]> Scale (x) => (y) { y = ImageDecoder(x) }'
    assert_close(tw.compile(scaling("(x)", rest=function), log=False)(X), -X)


def test_an_operator_that_another_runtime_put_in_the_default_domain():
    tw.onnx_converter("Twice")(lambda b, x, *, names: b.mul(x, len(names)))
    model = parse('g (float[2, 3] x) => (y) { y = Twice <names = ["a", "b"]> (x) }')
    assert_close(tw.compile(model, log=False)(X), 2 * X)


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda b, x: x, tw.UnsupportedError, 'the attribute "by" is not supported'),
        (lambda b, x, by: x, tw.UnsupportedError, r"must follow a \*"),
        (lambda x, *, by: x, tw.UnsupportedError, "takes 0 after the builder"),
        (lambda b, x, z, *, by: x, tw.ModelError, 'none for its converter\'s "z"'),
        (lambda b, x, *, by, bias: x, tw.ModelError, 'the attribute "bias" is missing'),
        (lambda b, x, *, by: None, tw.ModelError, "returned None"),
        (lambda b, x, *, by: np.ones(3), tw.ModelError, "returned a ndarray"),
        (lambda b, x, *, by: [x, "y"], tw.ModelError, "returned a str"),
        (lambda b, x, *, by: [], tw.UnsupportedError, "output number 1 is used"),
        (lambda b, x, *, by: GraphBuilder().input("x", (2, 3)), tw.ModelError, "another graph"),
    ],
)
def test_a_wrong_converter(function, error, cause):
    register(function)
    with pytest.raises(error, match=f"Scale_0.*{cause}"):
        tw.compile(scaling())


def test_a_wrong_registration():
    with pytest.raises(tw.OptionError, match="registered by name"):
        tw.onnx_converter(lambda b, x: x)
    for nonsense in (lambda: None, 3):
        with pytest.raises(tw.OptionError, match="takes the builder first"):
            register(nonsense)


def test_the_entry_points_are_imported_on_first_use():
    script = """
import sys, tilewright as tw
assert "onnx" not in sys.modules
tw.onnx_converter, tw.torch_converter, tw.integrations.onnx_backend.prepare
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def running_pairs(x):
    return te.compute(x.shape, lambda i, j: x[i, j] + x[te.max(i - 1, 0), j])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x, *, by: b.mul(x, by), lambda x: x * 3),
        (lambda b, x, *, by: b.reshape(b.neg(x), shape=(x.shape[0] * x.shape[1],)), lambda x: -x.ravel()),
        (lambda b, x, *, by: b.running_pairs(x), lambda x: x + np.concatenate([x[:1], x[:-1]])),
    ],
)
def test_dynamic_shapes_are_kept(function, expected, tmp_path):
    register(function)
    with mock.patch.dict(OPERATORS):
        operator(running_pairs)
        tw.compile(scaling(rows="n"), log=False).save(tmp_path / "m.twm")
    for x in (X[:1], X):
        assert_close(tw.load(tmp_path / "m.twm")(x), expected(x))


def rows_or_none(x):
    try:
        return int(x.shape[0])
    except Exception:
        return None


@pytest.mark.parametrize(
    "is_one_row",
    [
        lambda b, x: b.neg(x).shape == (1, 3),
        lambda b, x: x.shape[0] in {1},
        lambda b, x: x.type.shape[0] == 1,
        lambda b, x: len(np.zeros(x.shape)) == 1,
        lambda b, x: rows_or_none(x) == 1,
    ],
)
def test_a_converter_that_needs_a_number_gets_one(is_one_row):
    register(lambda b, x, *, by: b.neg(x) if is_one_row(b, x) else x)
    model = tw.compile(scaling(rows="n"), log=False)
    assert_close(model(X[:1]), -X[:1])
    assert_close(model(X), X)
