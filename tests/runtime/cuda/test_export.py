"""The example of an export for a GPU, against the stand-in driver, and against NVIDIA's if there is a GPU."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.export.programs import STRICT, WEIGHTS, call, compiled_and_exported, dense, history, needs, onnx_model
from tests.runtime.cuda.programs import two_layers

pytestmark = needs("gcc")


@pytest.fixture(params=["stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def example(request, tmp_path, monkeypatch):
    """Exports a model, and returns a function that runs it once: on sizes and inputs, for so many outputs."""
    request.getfixturevalue(request.param)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    monkeypatch.chdir(tmp_path)
    is_real = request.param == "gpu"

    def run(sizes, inputs, dtypes=("float32",), status=0):
        for number, x in enumerate(inputs):
            x.tofile(f"in{number}")
        files = [*(f"in{n}" for n in range(len(inputs))), *(f"out{n}" for n in range(len(dtypes)))]
        start = [] if is_real else [sys.executable, "-m", "tests.runtime.cuda.c_driver"]
        said = call(*start, "./program", "m/tw_m.weights", *sizes, *files, status=status)
        return said if status else [np.fromfile(f"out{n}", dtype) for n, dtype in enumerate(dtypes)]

    def build(source, **options):
        compiled_and_exported(source, "m", "cuda", **options)
        call(
            "gcc",
            *STRICT,
            *["-shared", "-fPIC"] * (not is_real),
            "m/example.c",
            "m/tw_m.o",
            "-lm",
            "-ldl",
            "-o",
            "program",
        )
        return run

    return build


def test_fixed_shapes(example):
    graph, x, expected = two_layers()
    np.testing.assert_array_equal(example(graph, opt_level=0)([], [x])[0], expected.ravel())


@pytest.mark.full
def test_dynamic_shapes(example):
    (source, options), chance = dense(), np.random.default_rng(0)
    run = example(source, **options)
    for shape in ((1, 1), (3, 0), (2, 150)):
        x, scale = (chance.standard_normal((*shape, n), np.float32) for n in (24, 1))
        np.testing.assert_allclose(run(shape, [x, scale])[0], (x @ WEIGHTS * scale).ravel(), atol=1e-4)


@pytest.mark.full
def test_state_and_a_check_that_fails(example):
    (source, options), new = history(), np.arange(12, dtype="float32").reshape(2, 3, 2)
    run = example(source, **options)
    twice, square = run([2, 3], [new, np.int64([7])], ["float32"] * 2)
    assert (twice.tolist(), square.tolist()) == ((2 * new).ravel().tolist(), [49])
    assert "out of range" in run([2, 3], [new, np.int64([10])], status=1)


@pytest.mark.full
def test_an_output_whose_shape_values_decide(example):
    run, x = example(onnx_model("(float[9] x) => (int64[1, n] y) { y = NonZero(x) }")), np.float32([0, 1, 0] * 3)
    assert run([], [x], ["int64"])[0].tolist() == [1, 4, 7]


@pytest.mark.full
def test_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tw.UnsupportedError, match="emulator"):
        compiled_and_exported(two_layers()[0], "m", "cuda:emulate=true")
    compiled_and_exported(two_layers()[0], "m", "cuda:sm_80", "shared")
    call("gcc", *STRICT, "m/example.c", "m/libtw_m.so", "-Wl,-rpath,m", "-o", "program")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "there is no driver or no device" in call("./program", "m/tw_m.weights", status=1)
