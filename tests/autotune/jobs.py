"""Small things to tune, devices that make their times up, and ways to look at what a job did."""

import math
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.autotune.devices import Devices, Outcome
from tilewright.relay_like import GraphBuilder, save_text
from tilewright.schedule.trace import decisions

SIZES = (1, 2, 4, 8, 16, 32, 64)
BEST = {"i": 4, "j": 32, "k": 2}


def matmul(m=64, n=64, depth=64):
    A, B = te.placeholder((m, depth), name="A"), te.placeholder((depth, n), name="B")
    k = te.reduce_axis((0, depth), name="k")
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")]


def tiling(C, sizes=SIZES):
    """A template with `len(sizes) ** 3` schedules."""

    def template(s):
        axes = zip("ijk", (*C.op.axis, *C.op.reduce_axis))
        (io, ii), (jo, ji), (ko, ki) = (s[C].split(x, s.sample_choice(sizes, name=name)) for name, x in axes)
        s[C].reorder(io, jo, ko, ki, ii, ji)

    return template


def bowl(request):
    """A time that falls towards `BEST`. The rules' own schedule, which makes none of those decisions, is slow."""
    made = decisions(request.trace)
    if made.keys() != BEST.keys():
        return 0.1
    return 1e-3 * (1 + sum(abs(math.log2(made[name] / size)) for name, size in BEST.items()))


def layers(*widths):
    b = GraphBuilder()
    x = b.input("x", (8, widths[0]))
    for shape in zip(widths, widths[1:]):  # noqa: RUF007
        x = b.matmul(x, b.constant(np.random.default_rng(0).integers(-2, 3, shape), "float32"))
    return b.finish({"y": x})


class FakeDevices(Devices):
    """`cost(request)` is a time or an outcome. `in_model(n)` is the time of each step of the n-th raced build."""

    batch_size = 8

    def __init__(self, cost=bowl, in_model=None):
        self.cost, self.in_model, self.requests = cost, in_model, []

    def measure(self, requests, deadline):
        for request in requests:
            self.requests.append(request)
            cost = self.cost(request)
            yield request, cost if isinstance(cost, Outcome) else Outcome("ok", cost)

    def time_models(self, programs, threads, seconds, calls=()):
        return self.in_model and [np.full((3, len(p.steps)), self.in_model(n)) for n, p in enumerate(programs)]

    def close(self):
        pass


def tune(source, log, **options):
    return tw.tune(source, log=log, **{"threads": 1, "progress": False, "transfer": False, **options})


def rows(log, columns="trace", table="trials"):
    with closing(sqlite3.connect(log)) as db:
        found = db.execute(f"SELECT {columns} FROM {table} ORDER BY id").fetchall()
    return [row[0] if len(row) == 1 else row for row in found]


def winners(log):
    return rows(log, table="winners WHERE retired = 0")


def count(log):
    """The number of trials in a log that a running job may not have created yet."""
    try:
        return len(rows(log)) if log.exists() else 0
    except sqlite3.OperationalError:
        return 0


def assert_multiplies(model, tensors):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, tensor.shape).astype(np.float32) for tensor in tensors[:2])
    np.testing.assert_array_equal(model(a, b), a @ b, strict=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def start_job(folder, *options, **popen):
    """`tilewright tune` on a small model, with its log in `folder`."""
    save_text(layers(96, 128, 80), folder / "model.twir")
    command = [sys.executable, "-m", "tilewright", "tune", "model.twir", "--log", "tuning.db", "--threads", "1"]
    return subprocess.Popen(
        [*command, *options], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen
    )
