"""Plugins, from a file and from an installed package, and schedules from a file."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import parse
from tests.small_models import WEIGHTS, X

PACKAGE = Path(__file__).parents[2] / "examples/plugin_package"
PLUGIN = PACKAGE / "tilewright_acme.py"
CAPPED = "g (float[n, 3] x) => (y) { c = com.acme.SoftCap <limit = 5.0> (x)\ny = Gelu(c) }"


def python(*arguments, path=()):
    """In a process of its own, since a plugin cannot be unloaded."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, PACKAGE.parents[1]]))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=120)


def install(folder, entry_points):
    """What pip would leave, but for the module itself."""
    (info := folder / "tilewright_acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tilewright-acme\nVersion: 1.0\n")
    lines = [f"[{group}]\n" + "".join(f"{k} = {x}\n" for k, x in each.items()) for group, each in entry_points.items()]
    (info / "entry_points.txt").write_text("".join(lines))


def check_capped():
    capped = 5 * np.tanh(X / 5)
    expected = 0.5 * capped * (1 + np.tanh(np.sqrt(2 / np.pi) * (capped + 0.044715 * capped**3)))
    np.testing.assert_allclose(tw.load("capped.twm")(X), expected, 1e-5, 1e-6)


@pytest.fixture
def capped(folder):
    onnx.save(parse(CAPPED, '"": 20, "com.acme": 1'), "capped.onnx")


def test_the_example_package_adds_a_target_and_a_converter(folder, capped):
    install(folder, tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]["entry-points"])
    done = python("-m", "tilewright", "compile", "capped.onnx", "--target", "acme", path=[folder, PACKAGE])
    assert done.returncode == 0, done.stderr
    check_capped()
    script = "import sys, tilewright as tw; tw.load('capped.twm'); print([*sys.modules])"
    imported = ast.literal_eval(python("-c", script, path=[folder, PACKAGE]).stdout)
    assert not {"tilewright_acme", "tilewright.plugins", "tilewright.te"} & set(imported)


def test_the_example_uses_only_public_names():
    code = PLUGIN.read_text()
    assert re.findall(r"^(?:from|import) tilewright.*", code, re.M) == ["import tilewright as tw"]
    assert set(re.findall(r"\btw\.(\w+)", code)) <= set(tw.__all__) and "._" not in code


@pytest.mark.full
def test_the_tuners_workers_get_a_target_from_a_file(capped):
    line = "tune capped.onnx --target acme --trials 3 --threads 1 --no-log -o capped.twm --json --plugin"
    done = python("-m", "tilewright", *line.split(), PLUGIN)
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["trials"], json.loads(done.stdout)["failures"]) == (3, {})
    check_capped()


def test_a_broken_package_is_named(folder):
    install(folder, {"tilewright.plugins": {"acme": "no_such_module"}})
    done = python("-m", "tilewright", "compile", "m.onnx", path=[folder])
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "the plugin 'acme' (no_such_module) of the package tilewright-acme cannot be loaded" in done.stderr


@pytest.mark.parametrize("name", ["compile", "tune", "run", "profile", "verify", "import", "opt", "quantize"])
def test_a_broken_file_is_named(command, name):
    Path("p.py").write_text("\n1 / 0\n")
    error = command(f"{name} m.onnx --plugin p.py", 1).err
    assert re.match(r"error: the plugin p.py cannot be loaded: ZeroDivisionError \(.*p.py, line 2\)", error)


@pytest.mark.parametrize(("kind", "base"), [("cpu", tw.CpuTarget), ("A:b", tw.CpuTarget), ("x", tw.Target), ("x", int)])
def test_a_wrong_target(kind, base):
    with pytest.raises(tw.TargetError):
        tw.register_target(kind)(type("Mine", (base,), {}))


def test_a_kernel_goes_out_and_comes_back(command):
    assert "matmul_relu_2x4" in command("kernel m.onnx MatMul_0 -o k.py").out
    command("compile m.onnx --schedules k.py --require-tuned")
    np.testing.assert_array_equal(tw.load("m.twm")(X), np.maximum(X @ WEIGHTS, 0))
    assert "will not write" in command("kernel m.onnx MatMul_0 --schedules k.py -o k.py", 1).err
    assert "may hold your edits" in command("kernel m.onnx MatMul_0 -O0 -o k.py", 1).err
    assert "name one of matmul_relu_Nx4@one, " in command("kernel open.onnx MatMul_0", 1).err
