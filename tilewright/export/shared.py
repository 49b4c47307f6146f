"""Making a shared library of an export's object file, with the system's linker."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tilewright.errors import TargetError

LINK_SECONDS = 300


def link_shared(code: bytes, file_name: str, architecture: str) -> bytes:
    linker = _linker(architecture)
    # The library holds a signal handler, so `dlclose` must leave it in place.
    flags = ["-soname", file_name, "-z", "nodelete"]
    flags = flags if linker[0].endswith("ld") else [",".join(["-Wl", *flags])]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "model.o"), Path(folder, file_name)
        source.write_bytes(code)
        command = [*linker, "-shared", *flags, "-o", str(library), str(source), "-lm", "-lpthread", "-ldl", "-lc"]
        try:
            done = subprocess.run(command, capture_output=True, errors="replace", timeout=LINK_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TargetError(f"cannot run the linker {shlex.join(linker)}: {error}") from None
        if done.returncode or not library.exists():
            raise TargetError(f"{shlex.join(linker)} cannot link code for {architecture}:\n{done.stderr.strip()}")
        return library.read_bytes()


def _linker(architecture: str) -> list[str]:
    """A compiler comes first, since it knows where its C library lies."""
    try:
        if chosen := shlex.split(os.environ.get("CC", "")):
            return chosen
    except ValueError as error:
        raise TargetError(f"CC is not a command: {error}") from None
    names = ["cc", "gcc", "clang", "ld"] if platform.machine() == architecture else []
    names += [f"{architecture}-linux-gnu-{tool}" for tool in ("gcc", "ld")]
    if found := next(filter(shutil.which, names), None):
        return [found]
    raise TargetError(
        f"a shared library needs a linker for {architecture}, and none of {', '.join(names)} is installed.\n"
        "  Install one, name another in CC, or export with --format c, which needs none."
    )
