"""Reading bytecode in another process first. On damaged bytecode, MLIR often aborts instead of reporting it."""

from __future__ import annotations

import os
import subprocess
import sys

from tilewright.errors import ModelError
from tilewright.frontends.stablehlo.reading import read_entry


def rehearse(content: bytes, entry: str | None, name: str) -> None:
    """Only a crash counts. Any error that Python raises there will be raised again here."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    wanted = entry if isinstance(entry, str) else ""
    command = [sys.executable, "-P", "-m", __name__, wanted.replace("\0", "")]
    if (status := subprocess.run(command, input=content, env=environment, capture_output=True).returncode) < 0:
        raise ModelError(f"{name}: the bytecode is damaged: MLIR's reader ends with the signal {-status}")


if __name__ == "__main__":
    read_entry(sys.stdin.buffer.read(), sys.argv[1] or None, "")
