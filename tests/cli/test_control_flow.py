"""Each command takes a model whose course values decide. Only a rank that they decide is refused."""

import json

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import make_model, node
from tests.frontends.test_onnx_control_flow import X as START
from tests.frontends.test_onnx_control_flow import doubling
from tests.small_models import X

MODELS = ("found.onnx", "asked.onnx", "loop.onnx")


@pytest.fixture(autouse=True)
def models(folder):
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", name="find")]
    onnx.save(make_model(nodes, {"x": X}), "found.onnx")
    feeds = {"x": X[:1, :1], "shape": np.int64([2, 3])}
    onnx.save(make_model([node("Expand", "x shape", name="find")], feeds), "asked.onnx")
    onnx.save(doubling("n", "true", START | {"limit": np.float32(0)}, {"n": np.int64(9)}), "loop.onnx")
    nodes = [node("Compress", "sizes x", "shape"), node("ConstantOfShape", "shape", name="find")]
    onnx.save(make_model(nodes, {"x": np.array([True, False])}, {"sizes": np.int64([2, 3])}), "ranked.onnx")


@pytest.mark.parametrize("model", MODELS)
def test_every_command_takes_it(command, model):
    command(f"compile {model} -o out.twm")
    command(f"opt {model} -o out.twir")
    for file in (model, "out.twm", "out.twir"):
        assert "median" in command(f"bench {file} --runs 2 --seconds 0").out
    assert "all outputs match" in command(f"verify {model}").out
    assert json.loads(command(f"profile {model} --json").out)["kernels"]


def test_the_outputs_have_the_shapes_that_values_give_them(command):
    assert "y: int64[2, 5] = [0, 0, 0, 1, 1, 0, 1, 2, ...]" in command("run found.onnx -i x.npy").out
    assert "y: float32[2, 2]" in command("run asked.onnx -i 1x1xf32=1 -i 2xi64=2").out


@pytest.mark.parametrize("line", ["compile {} -o out.twm", "import {} -o out.twir", "opt {}", "profile {}"])
def test_a_rank_that_values_decide_is_named(command, folder, line):
    done = command(line.format("ranked.onnx"), 1)
    assert not done.out and "compiled for" in done.err and "depends on values" in done.err
    assert not list(folder.glob("out.*"))
    assert "all outputs match" in command("verify ranked.onnx").out


def test_tuning_it_for_a_file_is_refused_before_any_trial(command, folder):
    assert "cannot be saved" in command("tune ranked.onnx --trials 2 --log tuning.db -o out.twm", 1).err
    assert not (folder / "tuning.db").exists()
