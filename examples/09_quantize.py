"""Lesson 9: quantising a model to int8, and finding the layer that had better stay in float."""

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

import tilewright as tw

rng = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    perceptron (float[batch, 16] x) => (float[batch, 4] y) {
        [first] a = MatMul (x, w1)
        b = Tanh (a)
        [second] y = MatMul (b, w2)
    }
""")
w1, w2 = rng.standard_normal((16, 16), np.float32) / 4, rng.standard_normal((16, 4), np.float32)
# The features share a large term, which the first layer cancels. A scale that spans it leaves the rest few steps.
w1 -= w1.mean(0)
model.graph.initializer.extend([from_array(w1, "w1"), from_array(w2, "w2")])
samples, unseen = rng.standard_normal((2, 200, 16), np.float32) + 5 * rng.standard_normal((2, 200, 1), np.float32)

for budget in (None, 0.02):
    result = tw.quantize(model, samples, error_budget=budget, progress=False)
    print(f"With a budget of {budget}, the error is {result.error:.3f}")
    for layer in result.layers:
        print(f"  {layer.name:<7} {layer.dtype:<8} in integers, its own error is {layer.own_error:.3f}")

expected = np.tanh(unseen @ w1) @ w2
actual = tw.compile(result.model, log=False)(unseen)
assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
