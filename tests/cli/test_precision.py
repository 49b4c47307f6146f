"""`--precision`."""

import json

import numpy as np
import onnx

from tests.targets.test_precision import layer, needs_int16


@needs_int16
def test_a_profile_names_the_arithmetic(command):
    onnx.save(layer()[0], "wide.onnx")
    command("compile wide.onnx --precision int16 -o wide.twm")
    found = json.loads(command("profile wide.twm --runs 3 --json").out)
    assert [kernel["arithmetic"] for kernel in found["kernels"]] == ["int16"]
    assert ", in int16" in command("profile wide.twm --runs 3").out


@needs_int16
def test_verify_needs_a_tolerance_for_it(command):
    source, feeds = layer()
    onnx.save(source, "wide.onnx")
    np.save("x0.npy", feeds["x0"])
    command("verify wide.onnx --precision int16 --input x0=@x0.npy --tolerance 1e-3")
    assert "precision is one of" in command("verify wide.onnx --precision half", status=1).err
