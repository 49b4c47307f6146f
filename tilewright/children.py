"""Starting one of our own modules in a new Python process."""

from __future__ import annotations

import os
import sys
from typing import Any


def command(module: str, *arguments: Any) -> list[Any]:
    """Without `-P`, a file in the current folder could stand in for a package."""
    return [sys.executable, "-P", "-m", module, *arguments]


def environment(**variables: str) -> dict[str, str]:
    """In which the child finds the same packages as this process does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **variables}
