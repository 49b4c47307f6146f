"""The demo works from a plain installation, outside the checkout and with no C compiler; the runtime from less."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tilewright as tw
from tests.small_models import X, Y, dense

pytestmark = pytest.mark.full

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
    done = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder / "dist", CHECKOUT, folder=folder)
    [wheel] = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    """This installs what is committed."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, git_url])
def test_the_demo_after_installing(requirement, tmp_path):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, folder=tmp_path)
    run(programs / "pip", "install", requirement(tmp_path), folder=tmp_path)
    location = run(programs / "python", "-c", "import tilewright; print(tilewright.__file__)", folder=tmp_path)
    assert Path(location.strip()).resolve().is_relative_to(tmp_path.resolve())
    printed = run(programs / "tilewright", "demo", "--seconds", "3", folder=tmp_path, PATH=str(programs))
    assert "matches NumPy" in printed


def test_just_the_runtime_as_the_manual_installs_it(tmp_path):
    programs, manual = tmp_path / "venv" / "bin", (CHECKOUT / "docs/guide/serve.md").read_text(encoding="utf-8")
    libraries, package = (shlex.split(line, comments=True) for line in re.findall("^pip (.*)", manual, re.M))
    assert set(libraries[1:]) < set(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"])
    run(sys.executable, "-m", "venv", programs.parent, folder=tmp_path)
    for arguments in (libraries, package):
        run(programs / "pip", *arguments, folder=CHECKOUT)
    installed = run(programs / "pip", "freeze", folder=tmp_path)
    assert re.findall(r"^\w+", installed, re.M) == ["llvmlite", "numpy", "tilewright"]
    tw.compile(dense()).save(tmp_path / "m.twm")
    code = f"import numpy, tilewright; print(tilewright.load('m.twm')(numpy.float32({X.tolist()})).tolist())"
    home = tmp_path / "home"
    assert run(programs / "python", "-c", code, folder=tmp_path, TILEWRIGHT_HOME=str(home)) == f"{Y.tolist()}\n"
    assert not home.exists()
