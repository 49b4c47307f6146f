"""Small models whose results are plain to see, and a way to run Python in a new process."""

import subprocess
import sys
import textwrap

import numpy as np

from tilewright.relay_like import GraphBuilder

WEIGHTS = np.arange(12, dtype="float32").reshape(3, 4) - 5
X = np.float32([[1, 2, 3], [-4, 5, 6]])
Y = np.maximum(X @ WEIGHTS, 0)
COMPILER = ("te", "schedule", "relay_like", "targets", "frontends", "autotune")


def dense(rows=2):
    """y = relu(x @ WEIGHTS). `rows` may be a symbol."""
    b = GraphBuilder()
    return b.finish({"y": b.relu(b.matmul(b.input("x", (rows, 3)), WEIGHTS))})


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
