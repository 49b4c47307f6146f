"""The demo works from a plain installation, outside the checkout and with no C compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
