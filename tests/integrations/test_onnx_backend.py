"""The `onnx.backend` interface."""

import unittest
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, floats, node, one_node, parse
from tilewright.integrations import onnx_backend

X, Z = floats(2, 3), floats(3)
MODEL = parse("g (float[2, 3] x, float[3] z) => (float[2, 3] s, float[2, 3] d) { s = Add(x, z) \n d = Sub(x, z) }")


@pytest.mark.parametrize("inputs", [[X, Z], (X, Z), {"z": Z, "x": X}], ids=type)
def test_inputs_and_outputs_by_position_and_by_name(inputs):
    outputs = onnx_backend.prepare(MODEL, "CPU", threads=1, log=False).run(inputs)
    assert_close(outputs[0], X + Z)
    assert_close(outputs["d"], X - Z)


def test_one_array_by_itself():
    assert_close(*onnx_backend.run_model(one_node("Neg", X)[0], X), -X)


def test_a_node():
    zeros = np.zeros((2, 3, 4), "float32")
    for options, share in [({"opset_version": 11}, 1 / 12), ({}, 1 / 4)]:
        assert_close(*onnx_backend.run_node(node("Softmax", "x"), [zeros], **options), zeros + share)
    assert_close(*onnx_backend.run_node(node("Clip", "x - top"), [X, np.float32(0)]), np.minimum(X, 0))
    for inputs in ([X], [X, X]):
        assert_close(*onnx_backend.run_node(node("Mul", "x x"), inputs), X * X)


def test_what_is_supported():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    assert onnx_backend.is_compatible(MODEL) and not onnx_backend.is_compatible(MODEL, "CUDA")
    assert onnx_backend.is_compatible(one_node("RandomNormalLike", X)[0])
    assert not onnx_backend.is_compatible(one_node("ImageDecoder", X)[0])
    assert not onnx_backend.is_compatible(one_node("Dropout", X, np.float32(0.5), True)[0])


def test_mistakes():
    with pytest.raises(tw.TargetError, match="CUDA"):
        onnx_backend.prepare(MODEL, "CUDA")
    with pytest.raises(tw.InputError, match="takes 2 inputs"):
        onnx_backend.run_model(MODEL, [X])


@pytest.mark.full
def test_the_module_is_a_backend_for_onnxs_runner():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test import BackendTest

        runner = BackendTest(onnx_backend, __name__).include("^test_(add|if|clip|sequence_model[1-7])_cpu$")
    result = runner.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) >= 3
