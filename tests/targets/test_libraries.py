"""Products that call BLAS or cuBLAS, against NumPy and PyTorch. On the emulator, NumPy stands in for cuBLAS."""

import sqlite3
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from benchmarks.gpu_cases import Applied
from tests.targets.cuda.test_dynamic import check, compiled
from tilewright import te
from tilewright.export import export
from tilewright.relay_like import GraphBuilder
from tilewright.runtime import libraries
from tilewright.runtime.model import first_program
from tilewright.schedule import Schedule

BLAS, CUBLAS = "cpu:libs=blas", "cuda:sm_80,emulate=true,libs=cublas"
LAYERS = {
    "plain": (lambda: Applied(torch.matmul), lambda b, n: [(n, 70), (70, 90)]),
    "linear": (lambda: nn.Sequential(nn.Linear(200, 210), nn.ReLU()), lambda b, n: [(b, n, 200)]),
    "transposed": (lambda: Applied(lambda x, y: x.mT @ y.mT), lambda b, n: [(b, n, 40), (b, 50, n)]),
    "heads": (lambda: Applied(partial(torch.einsum, "ihk,jhk->hij")), lambda b, n: [(n, 3, 40), (33, 3, 40)]),
    "sliced": (lambda: Applied(lambda x, y: x[:, 3:73] @ y[1:, 2::2]), lambda b, n: [(n, 80), (71, 90)]),
    "conv": (lambda: nn.Conv2d(8, 24, 3, padding=1), lambda b, n: [(b, 8, n, 9)]),
}


@pytest.fixture
def calling(monkeypatch):
    choose = Schedule.sample_choice
    monkeypatch.setattr(
        Schedule,
        "sample_choice",
        lambda s, options, default, name: choose(s, options, name.endswith("library") or default, name),
    )


@pytest.mark.full
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("target", "dtype"), [(BLAS, torch.float32), (CUBLAS, torch.float32), (CUBLAS, torch.float16)])
def test_a_layer(name, target, dtype, calling, tmp_path):
    torch.manual_seed(0)
    module, make = (
        LAYERS[name][0]().to(dtype),
        lambda *sizes: tuple(torch.randn(x).to(dtype) for x in LAYERS[name][1](*sizes)),
    )
    fixed, dynamic = tw.compile(module, target, example_inputs=make(2, 33)), compiled(module, make, target, tmp_path)
    assert first_program(fixed).libraries == first_program(dynamic).libraries == [target.rpartition("=")[2]]
    check(fixed, module, make, [(2, 33)] * 2)
    check(dynamic, module, make, [(1, 1), (3, 8), (2, 130), (3, 8)])


def product():
    a = te.placeholder((te.var("m"), te.var("k")), name="a")
    b, k = te.placeholder((a.shape[1], 5), name="b"), te.reduce_axis((0, a.shape[1]))
    c = te.compute((a.shape[0], 5), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")
    (s := tw.create_schedule(c.op)).library_gemm(c)
    return s, [a, b, c]


@pytest.mark.parametrize("target", [BLAS, CUBLAS])
def test_by_hand_also_with_no_rows_and_no_steps(target):
    kernel, chance = tw.build(*product(), target), np.random.default_rng(0)
    for rows, steps in ((4, 7), (0, 3), (2, 0)):
        a, b = (chance.integers(-9, 9, shape).astype("float32") for shape in ((rows, steps), (steps, 5)))
        kernel(a, b, found := np.full((rows, 5), np.nan, "float32"))
        np.testing.assert_array_equal(found, a @ b)
    with pytest.raises(tw.ScheduleError, match=r"is computed by a library, and the target must be such as .*libs="):
        tw.build(*product(), target.rpartition("libs")[0])


def dense():
    b, weights = GraphBuilder(), np.random.default_rng(0).standard_normal((96, 80), np.float32)
    return b.finish({"y": b.relu(b.matmul(b.input("x", (64, 96)), weights))}), weights


def test_it_is_off_by_default_and_a_file_says_what_it_needs(request, tmp_path, monkeypatch):
    assert first_program(tw.compile(dense()[0], BLAS)).libraries == []
    request.getfixturevalue("calling")
    assert first_program(tw.compile(dense()[0])).libraries == []
    tw.compile(dense()[0], BLAS).save(path := tmp_path / "m.twm")
    with pytest.raises(tw.UnsupportedError, match="calls blas"):
        export(path, tmp_path)
    with pytest.raises(tw.TargetError, match="is blas, not 'cublas'"):
        tw.compile(dense()[0], "cpu:libs=cublas")
    libraries.blas_sgemm.cache_clear()
    monkeypatch.setitem(sys.modules, "scipy_openblas32", None)
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    with pytest.raises(tw.TargetError, match=r"needs OpenBLAS.*pip install"):
        tw.load(path)(np.zeros((64, 96), "float32"))


@pytest.mark.full
def test_tuning_measures_both_kinds(tmp_path):
    (graph, weights), x = dense(), np.random.default_rng(1).standard_normal((64, 96), np.float32)
    tw.tune(graph, BLAS, trials=40, log=tmp_path / "log.db", progress=False).model.save(tmp_path / "m.twm")
    np.testing.assert_allclose(tw.load(tmp_path / "m.twm")(x), np.maximum(x @ weights, 0), atol=1e-4)
    traces = sqlite3.connect(tmp_path / "log.db").execute("select trace from trials where seconds is not null")
    assert {"library_gemm" in trace for [trace] in traces} == {False, True}
