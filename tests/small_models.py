"""Small models whose results are plain to see, and a way to run Python in a new process."""

import copy
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.relay_like import GraphBuilder

WEIGHTS = np.arange(12, dtype="float32").reshape(3, 4) - 5
X = np.float32([[1, 2, 3], [-4, 5, 6]])
Y = np.maximum(X @ WEIGHTS, 0)
COMPILER = ("te", "schedule", "relay_like", "targets", "frontends", "autotune")


def dense(rows=2):
    """y = relu(x @ WEIGHTS). `rows` may be a symbol."""
    b = GraphBuilder()
    return b.finish({"y": b.relu(b.matmul(b.input("x", (rows, 3)), WEIGHTS))})


def unranked():
    """`dense` for an input whose very number of dimensions is open, so that it is compiled for each shape."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    return helper.make_model(helper.make_graph(nodes, "m", [x], [y], [numpy_helper.from_array(WEIGHTS, "w")]))


def square(size):
    """y = x @ x, which is enough work for several threads."""
    b = GraphBuilder()
    x = b.input("x", (size, size))
    return b.finish({"y": b.matmul(x, x)})


def run_python(code, *arguments):
    """What the code prints. It must end well."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compiler_modules(printed):
    """The parts of the compiler in a printed list of module names."""
    prefixes = (*(f"tilewright.{folder}." for folder in COMPILER), "onnx.", "xgboost.", "sklearn.")
    return [name for name in printed.split() if f"{name}.".startswith(prefixes)]


def check_state_on_a_device(target, tmp_path):
    """A running sum of rows that are looked up. A call that fails must leave it as it was."""
    b = GraphBuilder()
    total, at = b.input("total", (2, 3)), b.input("at", (2,), "int64")
    after = b.add(total, b.gather(b.constant(X), at, axis=0))
    model = tw.compile(b.finish({"y": b.relu(after), "next": after}), target, state={"total": "next"}, log=False)
    model.save(tmp_path / "m.twm")
    for each in (model, tw.load(tmp_path / "m.twm")):
        for calls in (1, 2, 3):
            np.testing.assert_array_equal(each(np.int64([0, 1])), np.maximum(calls * X, 0), strict=True)
        with pytest.raises(tw.ExecutionError, match="out of range"):
            each(np.int64([0, 2]))
        twin = copy.deepcopy(each)
        twin(np.int64([1, 0]))
        np.testing.assert_array_equal(each.state["total"], 3 * X, strict=True)
        np.testing.assert_array_equal(twin.state["total"], 3 * X + X[::-1], strict=True)
        each.reset()
        np.testing.assert_array_equal(each(np.int64([0, 1])), np.maximum(X, 0), strict=True)
