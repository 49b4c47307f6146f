"""Checking where a result will go before the work is done, so that minutes of it are not lost to a typing error."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tilewright.errors import FileError


def check_destination(path: Path, precious: Mapping[str, Path]) -> None:
    """Refuse a path that cannot be written, or is one of the `precious` files, which are keyed by what they are."""
    for what, other in precious.items():
        if _same_file(path, other):
            raise FileError(f"will not write {path}, because it is {what}; choose another output")
    try:
        if path.is_dir():
            raise FileError(f"cannot write {path}: it is a folder")
        if not (path.is_char_device() or path.is_fifo()):
            # Files are written beside their destination and then renamed, so it is the folder that must allow it.
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
