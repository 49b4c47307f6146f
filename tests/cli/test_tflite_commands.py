"""The command line on TFLite files."""

import json

import numpy as np
import pytest

from tests.frontends.test_tflite_bad_input import classifier
from tests.frontends.test_tflite_files import two_signatures
from tests.frontends.test_tflite_variables import recurrent
from tests.frontends.tflite_models import MLPERF, interpreter, invoke, needs_mlperf
from tilewright.frontends.tflite.converters import activations


@pytest.mark.full
@needs_mlperf
def test_compile_and_run(command):
    path = MLPERF / "vww_96_int8.tflite"
    command(f"compile {path} -o m.twm")
    [expected] = invoke(interpreter(path), [np.zeros((1, 96, 96, 3), np.int8)])
    assert f"int8[1, 2] = {expected[0].tolist()}" in command("run m.twm --input 1x96x96x3xi8=0").out


SLOW = [pytest.param(line, marks=pytest.mark.full) for line in ("tune --trials 1 -o t.twm", "profile --runs 1")]


@pytest.mark.parametrize("line", ["compile", "import", "opt", "verify", "run -i x=3xf32=2", "bench --runs 1", *SLOW])
def test_every_command_takes_a_signature(command, folder, line):
    two_signatures().save(folder)
    assert "'mix', 'negate'" in command(f"{line} m.tflite", 1).err
    assert command(f"{line} m.tflite --signature negate").out


def test_verify_carries_the_variables_along(command, folder):
    recurrent().save(folder)
    assert "all outputs match" in command("verify m.tflite").out


@pytest.mark.full
@needs_mlperf
def test_verify_carries_resource_variables_along(command):
    assert "all outputs match" in command(f"verify {MLPERF.parent}/field/micro-wake-word-models/vad.tflite").out


def test_verify_names_the_node_that_diverges(command, folder, monkeypatch):
    net = classifier()
    net.save(folder, "signed.tflite")
    net.model.signatureDefs = None
    net.save(folder, "plain.tflite")
    assert "LiteRT" in command("verify signed.tflite").out
    assert "all outputs match" in command("verify plain.tflite").out
    monkeypatch.setattr(activations, "exponentials", lambda step: np.full(256, 2**30, np.int32))
    for name in ("signed", "plain"):
        assert json.loads(command(f"verify {name}.tflite --json", 3).out)["divergence"]["operator"] == "SOFTMAX"
