"""Jobs that build and run their candidates in real worker processes."""

import importlib

import numpy as np
import pytest

import tilewright as tw
from tests.autotune.jobs import assert_multiplies, matmul, rows, tiling, tune, winners
from tilewright import relay_like, te
from tilewright.autotune import local
from tilewright.relay_like.registry import OPERATORS
from tilewright.schedule.trace import decisions

DOUBLINGS = {
    "right": "%x = load <8 x float>, ptr %in, align 4\n %y = fadd <8 x float> %x, %x\n"
    " store <8 x float> %y, ptr %out, align 4\n ret void",
    "wrong": "store <8 x float> zeroinitializer, ptr %out, align 4\n ret void",
    "trap": "call void @llvm.trap()\n unreachable",
    "hang": "br label %again\nagain:\n store volatile float 0.0, ptr %out\n br label %again",
}


@pytest.fixture(scope="module")
def workers():
    devices = local.LocalDevices()
    yield devices
    devices.close()


@pytest.fixture(autouse=True)
def shared_workers(workers, monkeypatch):
    """Starting workers takes longer than most of these jobs."""
    monkeypatch.setattr(workers, "close", lambda: None)
    monkeypatch.setattr(importlib.import_module("tilewright.driver.tune"), "LocalDevices", lambda: workers)


def doubling(kind):
    source = f"declare void @llvm.trap()\ndefine void @twice(ptr %out, ptr %in) {{\n {DOUBLINGS[kind]}\n}}"
    x = te.placeholder((8,), name="x")
    return te.decl_tensor_intrin(
        te.compute((8,), lambda i: x[i] * 2),
        lambda builder, ins, outs: builder.call_llvm(source, "twice", outs[0], ins[0]),
        name=f"twice_{kind}",
    )


def tune_doubling(log, kinds, **options):
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: A[i] * 2, name="B")

    def template(s):
        s[B].tensorize(s[B].split(B.op.axis[0], 8)[1], doubling(s.sample_choice(kinds, name="kind")))

    result = tune([A, B], log, template=template, trials=10, **options)
    a = np.arange(64, dtype=np.float32)
    for model in (result.model, tw.compile([A, B], log=log, threads=1)):
        np.testing.assert_array_equal(model(a), a * 2, strict=True)
    return result


def test_crashes_and_hangs_are_logged_and_the_job_goes_on(log, monkeypatch):
    monkeypatch.setattr(local, "RUN_SECONDS", 1)
    result = tune_doubling(log, ["trap", "hang", "right"])
    found = {decisions(trace).get("kind"): rest for trace, *rest in rows(log, "trace, status, error")}
    assert found["trap"][0] == "crash" and "stopped by SIG" in found["trap"][1]
    assert found["hang"][0] == "timeout" and "no answer" in found["hang"][1]
    assert found["right"][0] in ("ok", "cut")
    assert result.failures == {"crash": 1, "timeout": 1}


def test_a_wrong_intrinsic_is_caught(log):
    assert tune_doubling(log, ["wrong"], defaults=False).failures["wrong"] == 1
    assert any("where the default schedule gives" in error for error in rows(log, "error"))
    assert "twice_wrong" not in "".join(winners(log))


def test_compile_uses_a_winner_with_the_users_intrinsic(log, workers, monkeypatch):
    monkeypatch.setattr(workers, "time_models", lambda *arguments: None)
    tune_doubling(log, ["right"], defaults=False, strategy="random")
    assert any("twice_right" in trace for trace in rows(log, table="winners"))


def test_a_huge_buffer_is_a_logged_failure(log):
    A = te.placeholder((1 << 20,), name="A")
    outer = te.compute(A.shape * 2, lambda i, j: A[i] * A[j], name="outer")
    B = te.compute(A.shape, lambda i: outer[i, i], name="B")

    def template(s):
        if s.sample_choice(["stored", "inlined"]) == "inlined":
            s[outer].compute_inline()

    assert tune([A, B], log, template=template, trials=5).failures == {"memory": 1}
    assert rows(log, "status")[-1] in ("ok", "cut")


def test_a_template_of_several_stages(log):
    A, B, C = matmul(16, 24, 8)
    D = te.compute(C.shape, lambda i, j: C[i, j] + 1, name="D")
    E = te.compute(C.shape, lambda i, j: D[i, j] - 1, name="E")

    def template(s):
        s[D].compute_inline()
        tiling(C)(s)

    result = tune([A, B, E], log, template=template, trials=4)
    assert (result.trials, result.failures, set(rows(log, "rule"))) == (4, {}, {"template:template@1"})
    assert_multiplies(tw.compile([A, B, E], log=log, threads=1, require_tuned=True), [A, B])


def test_a_users_operator_is_fused_and_tuned(log, monkeypatch):
    monkeypatch.setitem(OPERATORS, "cube", None)  # So that the entry is removed afterwards.

    @relay_like.operator
    def cube(x):
        return te.compute(x.shape, lambda i, j: x[i, j] * x[i, j] * x[i, j])

    b = relay_like.GraphBuilder()
    graph = b.finish({"y": b.cube(b.matmul(b.input("a", (8, 8)), b.input("b", (8, 8))))})
    result = tune(graph, log, trials=3)
    assert (result.model.report.kernels, result.model.report.tuned, result.failures) == (1, 1, {})
    a = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    np.testing.assert_array_equal(result.model(a, a), (a @ a) ** 3, strict=True)


def scan(x):
    def emit(builder, ins, outs):
        outs[0][0] = ins[0][0, 0]
        with builder.for_range(1, 6) as i:
            outs[0][i] = outs[0][i - 1] + ins[0][i, 0]

    return te.extern((6,), [x], emit)


def gather(x):
    return te.compute((6,), lambda i: x[i, x[i, 0]])


def argmax(x):
    def combine(a, b):
        first = te.any(a[1] > b[1], te.all(a[1] == b[1], a[0] < b[0]))
        return te.select(first, a[0], b[0]), te.select(first, a[1], b[1])

    reducer = te.comm_reducer(combine, lambda index, value: (te.max_value(index), te.min_value(value)))
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: reducer((te.cast(k, "int64"), x[i, k]), axis=k))[0]


def row_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k))


@pytest.mark.parametrize(
    ("define", "shape", "dtype", "reference"),
    [
        (scan, (6, 20), "float32", lambda x: np.cumsum(x[:, 0])),
        (argmax, (6, 70), "float32", lambda x: x.argmax(axis=1)),
        (gather, (6, 20), "int32", lambda x: x[np.arange(6), x[:, 0]]),
        *[
            (row_sums, shape, dtype, lambda x: x.sum(axis=1, dtype=x.dtype))
            for shape, dtype in [((6, 20), "int8"), ((6, 20), "float16"), ((6, 0), "float32"), ((0, 20), "float32")]
        ],
    ],
)
def test_unusual_tasks_reach_the_workers_whole(log, define, shape, dtype, reference):
    X, x = te.placeholder(shape, dtype, name="X"), np.random.default_rng(0).integers(0, 5, shape).astype(dtype)
    result = tune([X, define(X)], log, trials=3)
    assert not result.failures, rows(log, "error")
    assert result.model.report.tuned == result.model.report.kernels
    np.testing.assert_array_equal(result.model(x), reference(x), strict=True)
