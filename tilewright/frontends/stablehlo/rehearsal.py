"""Reading bytecode in another process first. On damaged bytecode, MLIR may abort, or take all time and memory."""

from __future__ import annotations

import os
import resource
import subprocess
import sys
from contextlib import suppress

from tilewright import children
from tilewright.errors import ModelError
from tilewright.frontends.stablehlo.reading import read_entry

# A sound file takes a small part of these.
SECONDS, SECONDS_PER_MEGABYTE = 10, 10  # Of the processor's time.
MEMORY, MEMORY_PER_BYTE = 2 << 30, 256


def rehearse(content: bytes, entry: str | None, name: str) -> None:
    """Only a crash counts. Any error that Python raises there will be raised again here."""
    # Each thread that NumPy's BLAS starts would count against the limit on memory.
    environment = children.environment(OPENBLAS_NUM_THREADS="1")
    wanted = entry if isinstance(entry, str) else ""
    command = children.command(__name__, wanted.replace("\0", ""))
    if subprocess.run(command, input=content, env=environment, capture_output=True).returncode < 0:
        raise ModelError(f"{name}: the bytecode is damaged: MLIR's reader crashes on it, or does not finish")


def _read_within_limits(content: bytes, entry: str | None) -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: SECONDS + SECONDS_PER_MEGABYTE * len(content) // 10**6,
        resource.RLIMIT_DATA: MEMORY + MEMORY_PER_BYTE * len(content),
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # A lower limit holds already.
            resource.setrlimit(kind, (limit, limit))
    try:
        read_entry(content, entry, "")
    except MemoryError:
        os.abort()


if __name__ == "__main__":
    _read_within_limits(sys.stdin.buffer.read(), sys.argv[1] or None)
