"""Small models whose results are plain to see, and a way to run Python in a new process."""

import subprocess
import sys
import textwrap

import numpy as np
from onnx import TensorProto, helper, numpy_helper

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
