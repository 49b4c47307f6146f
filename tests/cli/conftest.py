import math
import shlex
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.frontends.onnx_models import make_model, node
from tests.small_models import WEIGHTS, X
from tilewright.autotune.roofline import Level, Roofline
from tilewright.cli import main
from tilewright.tools.profile import kernels as profile


@pytest.fixture(autouse=True)
def known_roofs(monkeypatch):
    """Measuring the real ones takes a second."""

    class Meter:
        def __init__(self, threads):
            self.measure = lambda: Roofline(100, (Level("L2", 1e6, 50), Level("memory", math.inf, 10)))

    monkeypatch.setattr(profile, "RooflineMeter", Meter)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with m.onnx, the same with a dynamic batch as open.onnx, and their input x.npy."""
    monkeypatch.chdir(tmp_path)
    model = make_model([node("MatMul", "x w", "p"), node("Relu", "p")], {"x": X}, {"w": WEIGHTS})
    onnx.save(model, "m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "open.onnx")
    np.save("x.npy", X)
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    """Runs a command line in this process. An exception that would print a traceback fails the test."""

    def run(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line))
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    return run
