"""Where Tilewright keeps its files, and how it writes them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tilewright.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]


def default_log() -> Path:
    if home := os.environ.get("TILEWRIGHT_HOME"):
        return Path(home) / "tuning.db"
    import platformdirs

    return platformdirs.user_data_path("tilewright") / "tuning.db"


def cache_folder() -> Path:
    if home := os.environ.get("TILEWRIGHT_HOME"):
        return Path(home) / "cache"
    import platformdirs

    return platformdirs.user_cache_path("tilewright")


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once the block has ended without an error.

    `durable` also waits for the disk, so that a power cut leaves the old file or the new one.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.is_char_device() or target.is_fifo():
            # A rename would replace /dev/null or a pipe by an ordinary file.
            with open(target, "wb") as file:
                yield file
            return
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
