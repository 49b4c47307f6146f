"""With TensorFlow in a child process, as users have it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.docs.reader import follow
from tests.saved_models.saving import normal, save, traced

X = normal(2, 3)


@pytest.fixture
def two_signatures(tmp_path):
    return save(
        tmp_path / "m", {"add": traced(lambda x: {"y": x + 1}, x=X), "negate": traced(lambda a: {"b": -a}, a=X)}
    )


def test_verify_prints_nothing_of_tensorflows(two_signatures):
    line = [Path(sys.executable).with_name("tilewright"), "verify", two_signatures, "--signature", "negate", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    verdict = json.loads(done.stdout)
    assert verdict["matches"] and verdict["reference"].startswith("TensorFlow 2.")
    assert [output["name"] for output in verdict["outputs"]] == ["b"]


def test_a_crash_of_tensorflow_is_an_error(two_signatures, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("import os; os.write(2, b'Check failed'); os._exit(134)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tw.ModelError, match="TensorFlow ended with status 134: Check failed"):
        tw.compile(two_signatures)


@pytest.mark.usefixtures("in_process")
def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("docs/reference/tensorflow.md")
    np.testing.assert_allclose(names["scores"], names["network"](names["images"]), atol=1e-5)
