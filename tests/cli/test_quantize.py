import json

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import floats, make_model, node, run_model
from tests.small_models import WEIGHTS, X


def test_quantize_writes_a_model_that_runs(command):
    np.savez_compressed("data.npz", X)
    done = command("quantize open.onnx --calibration data.npz")
    assert done.out.splitlines()[0].split() == ["layer", "operator", "dtype", "own", "error", "error"]
    assert "1 of 1 layers in integers" in done.out and "wrote open.int8.onnx" in done.out
    assert "calibrating" in done.err and "calibrating" not in done.out
    expected = np.maximum(X @ WEIGHTS, 0)
    np.testing.assert_allclose(run_model("open.int8.onnx", {"x": X})[0], expected, atol=0.03 * expected.max())


def test_the_flags_reach_the_model_and_the_json(command):
    flags = "--method percentile --percentile 99 --per-tensor --activations uint8 --error-budget 0.5 --json"
    result = json.loads(command(f"quantize m.onnx --calibration x.npy -o q.onnx {flags}").out)
    [layer] = result["layers"]
    assert (result["output"], result["batches"], layer["operator"], layer["dtype"]) == ("q.onnx", 1, "MatMul", "uint8")
    assert 0 < result["error"] == result["output_errors"]["y"] == layer["error"] < 0.5
    assert all(not each.dims for each in onnx.load("q.onnx").graph.initializer if "scale" in each.name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--calibration absent.npz -o q.onnx", "cannot read absent.npz"),
        ("--calibration x.npy -o m.onnx", "it is the model"),
        ("--calibration x.npy -o x.npy", "it is the calibration data"),
        ("--calibration x.npy -o q.onnx --keep-float dense", "no layer is called 'dense'"),
        ("--calibration x.npy -o q.onnx --error-budget 1e-9", "cannot be met"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(command, folder, flags, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in command(f"quantize m.onnx {flags}", status=1).err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_format_is_known_by_its_content(command, folder):
    (folder / "m.onnx").rename("m.tflite")
    (folder / "m.onnx").write_text("module {}")
    command("quantize m.tflite --calibration x.npy")
    assert "the module has no functions" in command("quantize m.onnx --weights int8", status=1).err


def test_another_format_becomes_text_ir(command, folder):
    command("import m.onnx -o g.twir")
    assert "wrote g.int8.twir" in command("quantize g.twir --calibration x.npy").out
    expected = np.maximum(X @ WEIGHTS, 0)
    np.testing.assert_allclose(run_model("g.int8.twir", {"x": X})[0], expected, atol=0.03 * expected.max())
    refusal = command("quantize g.twir --calibration x.npy -o q.onnx", status=1).err
    assert "only an ONNX model is quantised to ONNX" in refusal and "calibrating" not in refusal


def test_weights_alone_need_no_calibration(command):
    x, weights = floats(2, 64), floats(64, 32)
    onnx.save(make_model([node("MatMul", "x w")], {"x": x}, {"w": weights}), "wide.onnx")
    done = command("quantize wide.onnx --weights int4:16")
    assert "1 of 1 layers with integer weights" in done.out and "wrote wide.int4.onnx" in done.out
    error = np.linalg.norm(run_model("wide.int4.onnx", {"x": x})[0] - x @ weights) / np.linalg.norm(x @ weights)
    assert 0.03 < error < 0.1
    assert json.loads(command("quantize wide.onnx --weights int8 --json").out)["error"] is None
