"""How compile time grows with a model's size: ONNX graphs of 1,000 and 10,000 nodes, each with a cold code cache."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.operator_cases import Draw

WIDTHS = (16, 32, 48)
TIMED = "import sys, time, tilewright as tw; t = time.perf_counter(); tw.compile(sys.argv[1], log=False); "
TIMED += "print(time.perf_counter() - t)"


def chain(count, rng, add):
    """Elementwise operators in any order, so that hardly two kernels are alike."""
    x, recent = "x", ["x"]
    for _ in range(count):
        op = rng.choice(("Relu", "Tanh", "Neg", "Sigmoid", "Add", "Mul", "Sub"))
        other = rng.choice([*recent[-3:], np.float32(rng.uniform(0.5, 1.5))])
        x = add(op, x, other) if op in ("Add", "Mul", "Sub") else add(op, x)
        recent.append(x)
    return x


def layers(count, rng, add):
    """Residual blocks of five nodes, each with weights of its own."""
    x, numbers = "x", np.random.default_rng(0)
    for _ in range(count // 5):
        width = rng.choice(WIDTHS)
        up, down = (
            numbers.standard_normal(shape, np.float32) / 8 for shape in ((WIDTHS[0], width), (width, WIDTHS[0]))
        )
        hidden = add(rng.choice(("Relu", "Tanh")), add("Add", add("MatMul", x, up), up[0]))
        x = add("Add", x, add("MatMul", hidden, down))
    return x


def make_model(kind, count):
    nodes, weights = [], []

    def add(op, *inputs):
        names = [x if isinstance(x, str) else f"w{len(nodes)}" for x in inputs]
        weights.extend(
            numpy_helper.from_array(np.asarray(x), n) for x, n in zip(inputs, names) if not isinstance(x, str)
        )
        nodes.append(helper.make_node(op, names, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    result = kind(count, random.Random(0), add)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (8, WIDTHS[0])) for name in ("x", result))
    graph = helper.make_graph(nodes, kind.__name__, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def lstm(steps, size=128):
    """One layer, as ONNX's own operator."""
    draw = Draw(np.random.default_rng(0), large=False)
    weights = [draw.weight(1, 4 * size, size, fan_in=size) for _ in range(2)]
    draw.LSTM(draw.input(steps, 1, size), *weights, draw.weight(1, 8 * size), hidden_size=size)
    return draw.model()


def seconds(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        environment = os.environ | {"TILEWRIGHT_HOME": folder}
        return float(subprocess.check_output([sys.executable, "-c", TIMED, path], env=environment))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    for kind in (chain, layers):
        small, large = (seconds(make_model(kind, count)) for count in (1_000, 10_000))
        print(f"{kind.__name__:8} {small:5.1f} s, {large:5.1f} s, {large / small:4.1f} times as long", flush=True)
    print(f"an LSTM of 100 steps {seconds(lstm(100)):.1f} s, and of 1,000 {seconds(lstm(1000)):.1f} s")


if __name__ == "__main__":
    main()
