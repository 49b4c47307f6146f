"""Each command either takes a model that is partitioned, or says why it cannot."""

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import make_model, node
from tests.small_models import X


@pytest.fixture(autouse=True)
def staged(folder):
    """The first model computes before its question, and the second asks about an input."""
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", name="find")]
    onnx.save(make_model(nodes, {"x": X}), "found.onnx")
    feeds = {"x": X[:1, :1], "shape": np.int64([2, 3])}
    onnx.save(make_model([node("Expand", "x shape", name="find")], feeds), "asked.onnx")


@pytest.mark.parametrize("model", ["found.onnx", "asked.onnx"])
@pytest.mark.parametrize("line", ["compile {} -o out.twm", "import {} -o out.twir", "opt {}", "profile {}"])
def test_what_needs_one_graph_names_the_node(command, folder, model, line):
    done = command(line.format(model), 1)
    assert not done.out and "is partitioned" in done.err and 'node "find"' in done.err
    assert not list(folder.glob("out.*"))


def test_tuning_for_a_file_is_refused_before_any_trial(command, folder):
    done = command("tune found.onnx --trials 2 --log tuning.db -o out.twm", 1)
    assert "cannot be saved" in done.err and 'node "find"' in done.err
    assert not (folder / "tuning.db").exists()


def test_running_timing_and_verifying(command):
    assert "y: int64[2, 5] = [0, 0, 0, 1, 1, 0, 1, 2, ...]" in command("run found.onnx -i x.npy").out
    assert "y: float32[2, 2]" in command("run asked.onnx -i 1x1xf32=1 -i 2xi64=2").out
    for model in ("found.onnx", "asked.onnx"):
        assert "median" in command(f"bench {model} --runs 2 --seconds 0").out
        assert "all outputs match" in command(f"verify {model}").out
