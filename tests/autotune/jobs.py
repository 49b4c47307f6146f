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


def network(seed=0, rows=None):
    """A small model with something to decide for every graph pass, and inputs for it."""
    rng, b = np.random.default_rng(seed), GraphBuilder()
    channels, size, width = (int(rng.choice(each)) for each in ((16, 24, 32), (10, 12, 17), (24, 32, 64)))

    def weights(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(
            np.sqrt(shape[0] if len(shape) < 4 else np.prod(shape[1:]))
        )

    def conv(x, filters, window=1, groups=1):
        kernel, pads = weights(filters, x.shape[1] // groups, window, window), ((window // 2,) * 2,) * 2
        return b.relu(b.add(b.conv(x, kernel, pads=pads, groups=groups), weights(filters, 1, 1)))

    x = conv(b.input("image", (rows or 1, 3, size, size)), channels, 3)
    x = b.add(x, conv(conv(conv(x, 2 * channels), 2 * channels, 3, 2 * channels), channels))
    x = conv(conv(b.max_pool(x, kernel=(3, 3), pads=((1, 1),) * 2), channels), width)
    count, batch = size * size, x.shape[0]
    x = b.transpose(b.reshape(x, shape=(batch, width, count)), perm=(0, 2, 1))
    normed = b.layer_norm(x, weights(width), weights(width))
    q, k, v = (b.matmul(normed, weights(width, width)) for _ in range(3))
    scores = b.add(
        b.matmul(q, b.transpose(k, perm=(0, 2, 1))), np.triu(np.full((count, count), -np.inf, np.float32), 1)
    )
    x = b.add(x, b.matmul(b.softmax(scores), v))
    gated = b.mul(b.sigmoid(b.matmul(x, weights(width, 96))), b.matmul(x, weights(width, 96)))
    x = b.matmul(b.layer_norm(b.matmul(gated, weights(96, width)), weights(width), weights(width)), weights(width, 40))
    return b.finish({"y": x}), {"image": rng.standard_normal((2 if rows else 1, 3, size, size), np.float32)}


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


def start_job(folder, *options, graph=None, **popen):
    """`tilewright tune` on a small model, with its log in `folder`."""
    save_text(graph or layers(96, 128, 80), folder / "model.twir")
    command = [sys.executable, "-m", "tilewright", "tune", "model.twir", "--log", "tuning.db", "--threads", "1"]
    return subprocess.Popen(
        [*command, *options], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen
    )
