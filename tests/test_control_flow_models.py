"""Whole models whose course values decide: one build is tuned, saved, loaded, exported and profiled."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.control_flow import CASES, FIELD
from tests.export.programs import LIBRARIES, STRICT, call, needs
from tests.export.test_sizes import Client
from tests.frontends.onnx_models import run_reference
from tests.frontends.tflite_models import interpreter, invoke
from tests.small_models import compiler_modules, run_python
from tilewright.export import export
from tilewright.tools.profile.kernels import profile

pytestmark = needs("gcc", "g++")
in_the_field = pytest.mark.skipif(not FIELD.is_dir(), reason="the models from the field are not in ../shared")

RUN_THE_FILE = """
    import sys, numpy, tilewright
    numpy.savez("outputs.npz", *tilewright.load("m.twm").run(dict(numpy.load("inputs.npz"))))
    print(*sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_near(outputs, expected, tolerance):
    for found, wanted in zip(outputs, expected, strict=True):
        limit = tolerance * np.abs(wanted).max(initial=0) * (wanted.dtype.kind == "f")
        np.testing.assert_allclose(found, wanted, 0, limit, strict=True)


def deploy(source, calls, results, tolerance=1e-4):
    tuned = tw.tune(source, trials=3, threads=2, log="log.db", progress=False).model
    assert tuned.report.tuned
    tuned.save("m.twm")
    export(Path("m.twm"), Path("m"), "shared")
    model, client = tw.load("m.twm"), Client()
    for feeds, expected in zip(calls, results):
        assert_near(model.run(feeds), expected, tolerance)
        assert_near(client(*[feeds[port.name] for port in model.inputs]), expected, tolerance)
    np.savez("inputs.npz", **calls[0])
    assert not compiler_modules(run_python(RUN_THE_FILE))
    assert_near(np.load("outputs.npz").values(), results[0], tolerance)
    assert profile(model, calls[0], 0, runs=2).kernel_seconds > 0


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("silero", marks=[in_the_field, pytest.mark.full]),
        pytest.param("two_way_lstm", marks=[in_the_field, pytest.mark.full]),
        pytest.param("piper", marks=pytest.mark.full),
        pytest.param("detector", marks=pytest.mark.full),
        "decoding_loop",
    ],
)
def test_an_onnx_model(name):
    source, calls = CASES[name](np.random.default_rng(0))
    deploy(source, calls, [run_reference(source, feeds) for feeds in calls], 1e-3 if name == "piper" else 1e-4)


@in_the_field
def test_the_while_model_of_litert():
    path, numbers = FIELD / "LiteRT" / "multi_subgraphs_while.tflite", [np.array(x, np.float32) for x in (1, 3.5, 5)]
    deploy(path, [{"inp": x} for x in numbers], [invoke(interpreter(path), [x]) for x in numbers])


@pytest.mark.full
def test_kokoro():
    """It takes the phases of a spectrum whose bins are mostly rounding noise, so no two engines make the same sound:
    ONNX Runtime differs from itself by a quarter when its optimiser is on. So the spectrum is compared too, and the
    rest of the model goes on from the reference's."""
    source, calls = CASES["kokoro"](np.random.default_rng(0))
    [spectrum] = [node.output[0] for node in source.graph.node if node.op_type == "STFT"]
    source.graph.output.append(onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, None))
    results = [run_reference(source, feeds) for feeds in calls]
    for node in source.graph.node:
        node.input[:] = ["given" if name == spectrum else name for name in node.input]
    source.graph.input.append(onnx.helper.make_tensor_value_info("given", onnx.TensorProto.FLOAT, (1, "frames", 11, 2)))
    deploy(source, [feeds | {"given": result[1]} for feeds, result in zip(calls, results)], results, 1e-2)


def test_the_exported_examples_write_an_output_whose_shape_the_run_decides():
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> m (float[n] x) => (float[?] y) { y = Unique(x) }'
    )
    tw.compile(source, log=False).save("m.twm")
    export(Path("m.twm"), Path())
    for compiler, example in (("gcc", "example.c"), ("g++", "example.cpp")):
        call(compiler, *STRICT, example, "tw_m.o", *LIBRARIES, "-o", "example")
        np.float32([3, 1, 3, 2]).tofile("x.bin")
        call("./example", "tw_m.weights", 4, "x.bin", f"{compiler}.bin")
        assert np.fromfile(f"{compiler}.bin", np.float32).tolist() == [1, 2, 3]
