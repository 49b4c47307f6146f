"""Lesson 16: mending one slow kernel of a model. Find it, take it out, schedule it, and put it back."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright import relay_like

# The feed-forward block of a MiniLM layer for 16 tokens, with made-up weights. The steps are the same for any model.
rng = np.random.default_rng(0)
up, down, bias = (rng.standard_normal(shape, np.float32) / 20 for shape in ((384, 1536), (1536, 384), (384,)))
b = relay_like.GraphBuilder()
hidden = b.gelu(b.matmul(b.input("x", (16, 384)), up), approximate="tanh")
graph = b.finish([b.add(b.matmul(hidden, down), bias)])

NAME = "matmul_add_16x384"


def schedule(s):
    """In place of the function in k.py. It starts as that does, and leaves its tile open for the tuner."""
    _, weights, _, result = (x for stage in s.stages for x in stage.op.outputs)
    (i, j), [k] = result.op.axis, result.op.reduce_axis
    rows, columns = s.sample_choice([(4, 24), (4, 16), (2, 32), (8, 8)], name="tile")
    io, jo, ii, ji = s[result].tile(i, j, rows, columns)
    s[result].reorder(jo, io, k, ii, ji)
    s.pack(weights, result)  # They are constant, so this happens at compile time.
    s[result].unroll(ii)
    s[result].vectorize(ji)
    s[result].sum_in_blocks(512)


with tempfile.TemporaryDirectory() as folder:
    model, program, log = (Path(folder) / name for name in ("block.twir", "k.py", "tuning.db"))
    relay_like.save_text(graph, model)

    def tilewright(*arguments):
        subprocess.run([sys.executable, "-m", "tilewright", *arguments, "--threads", "1", "--no-log"], check=True)

    # 1. The profile names each kernel, and says how far it is from what the machine can do.
    tilewright("profile", model, "--seconds", "0.1")

    # 2. One of them as a program: its tensor expression, and the schedule that it has now.
    tilewright("kernel", model, NAME, "-o", program)
    print(program.read_text())

    # 3. Running that file checks and times its schedule. This does the same for ours.
    print("by hand:", tw.try_schedule(model, schedule, kernel=NAME, threads=1))

    # 4. Search what the function samples, and leave the other kernels alone.
    options = {"schedules": {NAME: schedule}, "threads": 1, "log": log}
    result = tw.tune(model, kernels=[NAME], trials=4, progress=False, **options)
    print("the best of", result.trials, "trials:", result.decisions)

    # 5. Compiling calls the function again with those decisions. On the command line that is --schedules k.py.
    mended = tw.compile(model, **options)

x = rng.standard_normal((16, 384), np.float32)
h = x @ up
expected = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ down + bias
np.testing.assert_allclose(mended(x), expected, rtol=1e-3, atol=1e-4)
print(mended.report)
