"""Lesson 6: your own tunable template. Leave a schedule's numbers open, and let measurements choose them."""

import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright import te

M, K, N = 96, 128, 192
A = te.placeholder((M, K), name="A")
B = te.placeholder((K, N), name="B")
k = te.reduce_axis((0, K), name="k")
C = te.compute((M, N), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def template(s):
    """An ordinary schedule function, which asks `s` wherever it would otherwise guess."""
    i, j = C.op.axis
    _, rows = s.sample_tile(i, parts=2, max_innermost=8, default=(48, 2), name="rows")
    columns = s.sample_choice([8, 16, 24, 32], name="columns")
    io, jo, ii, ji = s[C].tile(i, j, rows, columns)
    s[C].reorder(jo, io, k, ii, ji)
    s[C].unroll(ii)
    s[C].vectorize(ji)

    # A decision can change the structure as well as a number.
    if s.sample_choice([False, True], name="copy"):
        panel = s.cache_read(B, "global", [C])
        s[panel].compute_at(s[C], jo)
        s[panel].vectorize(panel.op.axis[1])


# Outside the tuner each decision takes its default, so a template is debugged like any schedule.
s = tw.create_schedule(C.op)
template(s)
print(tw.lower(s, [A, B, C]))

# The trace lists the decisions and the primitives. It is what the log stores, and it replays without the template.
replayed = tw.create_schedule(C.op).replay(s.trace)
assert str(tw.lower(replayed, [A, B, C])) == str(tw.lower(s, [A, B, C]))

rng = np.random.default_rng(0)
a, b = rng.random(A.shape, np.float32), rng.random(B.shape, np.float32)

with tempfile.TemporaryDirectory() as folder:
    log = Path(folder) / "tuning.db"
    result = tw.tune([A, B, C], template=template, trials=12, threads=1, log=log, progress=False)
    np.testing.assert_allclose(result.model(a, b), a @ b, rtol=1e-4)
    print(f"\n{result.trials} trials in {result.seconds:.1f} s")
    if result.before and result.after:
        # `before` is what tw.compile gave without tuning. A template has to beat that to be used.
        print(f"before: {result.before * 1e6:.1f} us, after: {result.after * 1e6:.1f} us")
    print("the winner decided:", result.decisions)

    # Later compilations find the best record in the log. They need no template, and measure nothing.
    model = tw.compile([A, B, C], threads=1, log=log)
    np.testing.assert_allclose(model(a, b), a @ b, rtol=1e-4)
    print(model.report)
