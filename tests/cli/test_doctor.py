import json
import os
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from tilewright.errors import TargetError
from tilewright.files import cache_folder, default_log
from tilewright.runtime.cuda import bindings
from tilewright.tools.doctor import findings as doctor


@pytest.fixture
def no_self_test(monkeypatch):
    monkeypatch.setattr(doctor, "_self_test", lambda: doctor.SelfTest(passed=True, seconds=0))


def test_a_sound_installation(command):
    command("compile m.onnx")
    cached = sorted((cache_folder() / "kernels").iterdir())
    found = json.loads(command("doctor --json").out)
    assert found["self_test"]["passed"]
    assert 1 <= found["hardware"]["threads"] <= found["hardware"]["allowed_cores"] <= os.cpu_count()
    targets = {each["name"]: (each["usable"], each["simulated"]) for each in found["targets"]}
    assert (targets["cpu"], targets["npu"], "cuda" in targets) == ((True, False), (True, True), True)
    assert found["log"] == {"path": str(default_log()), "exists": False, "tasks": 0, "trials": 0, "problem": None}
    assert (found["cache"]["entries"], found["cache"]["problem"]) == (len(cached), None)
    assert sorted((cache_folder() / "kernels").iterdir()) == cached
    assert not default_log().exists()


def test_it_counts_what_the_log_holds(command, no_self_test):
    command(f"logs import {Path(__file__).parents[1] / 'tuning_logs' / 'version_1.jsonl'}")
    tasks = json.loads(command("logs list --json").out)["tasks"]
    trials, distinct = sum(each["trials"] for each in tasks), len({each["task"] for each in tasks})
    assert f"{default_log()}: {trials} trials of {distinct} task" in command("doctor").out


def test_what_is_missing_or_broken_is_explained(command, no_self_test, monkeypatch):
    def no_package(name):
        raise metadata.PackageNotFoundError(name)

    def no_gpu():
        raise TargetError("there is no CUDA device")

    monkeypatch.setattr(metadata, "version", no_package)
    monkeypatch.setattr(bindings, "load_driver", no_gpu)
    default_log().write_text("not a database")
    cache_folder().write_text("not a folder")
    printed = " ".join(command("doctor").out.split())
    assert "-m pip install 'torch>=" in printed
    assert "cuda not usable there is no CUDA device" in printed
    assert "tuning log not usable:" in printed
    assert f"not usable: {cache_folder()} is no folder" in printed
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "lots")
    assert "not usable: TILEWRIGHT_CACHE_MB is a whole number" in command("doctor").out


@pytest.mark.parametrize(
    ("fault", "step", "cause"),
    [
        ("import numpy; numpy.maximum = lambda a, b, f=numpy.maximum: f(a, b) + 1", "run", "differs from NumPy"),
        ("import os; print('save', flush=True); os.kill(os.getpid(), 9)", "save", "killed"),
        ("import sys; sys.modules['numpy'] = None", "start", "ModuleNotFoundError: import of numpy"),
    ],
)
def test_a_self_test_that_fails(command, folder, monkeypatch, fault, step, cause):
    (folder / "sitecustomize.py").write_text(fault)
    monkeypatch.syspath_prepend(folder)
    result = command("doctor --json", status=1)
    assert json.loads(result.out)["self_test"]["failed_step"] == step
    assert f"the self-test failed at the step {step}" in result.err
    assert cause in result.err


def test_a_self_test_that_hangs(command, monkeypatch):
    monkeypatch.setattr(doctor, "SELF_TEST_SECONDS", 0.001)
    result = command("doctor", status=1)
    assert "FAILED" in result.out
    assert "did not finish" in result.err


def test_it_knows_every_extra_that_is_for_users():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ours = ("test", "test-tensorflow", "bench")
    extras = {name: each for name, each in project["optional-dependencies"].items() if name not in ours}
    assert doctor.EXTRAS.keys() == extras.keys()
    assert all(extras[name][0].startswith(package) for name, (package, _) in doctor.EXTRAS.items())
