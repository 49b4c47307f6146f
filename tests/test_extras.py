import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from tilewright.extras import REQUIREMENTS, install_command


def test_each_command_installs_what_the_extra_does_into_this_environment():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for extra in REQUIREMENTS:
        wanted = [sys.executable, "-m", "pip", "install", *project["optional-dependencies"][extra]]
        assert shlex.split(install_command(extra)) == wanted


def test_another_system_is_the_first_thing_that_is_said():
    done = subprocess.run(
        [sys.executable, "-c", "import sys; sys.platform = 'win32'; import tilewright.cli"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert "needs Linux, and this is win32" in done.stderr.splitlines()[-1]
