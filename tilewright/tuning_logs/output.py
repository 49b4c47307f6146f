"""Writes a file that is made from a log, without ever writing over a log."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import LogError
from tilewright.files import PathLike, write_atomically
from tilewright.tuning_logs.connection import is_log


def write_beside(log: PathLike, destination: PathLike) -> AbstractContextManager[BinaryIO]:
    """Like `write_atomically`, but a mistyped or swapped argument cannot cost hours of measurements."""
    if os.path.exists(log) and os.path.exists(destination) and os.path.samefile(log, destination):
        raise LogError(f"cannot write the tuning log {os.fspath(log)} onto itself. Choose another output")
    if is_log(Path(destination)):
        raise LogError(f"cannot write {os.fspath(destination)}: it is a tuning log. Choose another output")
    return write_atomically(destination)
