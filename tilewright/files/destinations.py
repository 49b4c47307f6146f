"""What no output may replace: an input of its job, any tuning log, and an exported file that has been edited."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

from tilewright.errors import FileError, LogError
from tilewright.files import seals
from tilewright.files.jobs import PathLike, current_job, refuse_among

_LOG_PARTS = ("journal", "wal", "shm")  # SQLite keeps these beside a database, and trials may lie only there.


def claim_output(path: PathLike, what: str = "the output") -> None:
    """Refuse a bad destination before the work is done, so that minutes of it are not lost to a typing error."""
    outputs = current_job().outputs
    refuse_among(path, outputs)
    try:
        check_destination(path)
        if not is_stream(Path(path)):
            # Files are written beside their destination and then renamed, so it is the folder that must allow it.
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise cannot_write(path, error) from None
    outputs[os.fspath(path)] = what


def check_destination(path: PathLike) -> None:
    name, target = os.fspath(path), Path(os.path.realpath(path))
    refuse_among(path, current_job().inputs)
    if target.exists() and not (target.is_file() or is_stream(target)):
        raise FileError(f"cannot write {name}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    if _is_database(target):
        raise LogError(f"cannot write {name}: it is a tuning log or another SQLite database; choose another output")
    refuse_part_of_log(path)
    if seals.condition(target) is seals.Condition.EDITED:
        raise FileError(
            f"will not overwrite {name}, because it has been edited since it was exported; "
            "move it away, or choose another output"
        )


def refuse_part_of_log(path: PathLike) -> None:
    log, _, suffix = os.path.realpath(path).rpartition("-")
    if suffix in _LOG_PARTS and (log in current_job().inputs or _is_database(Path(log))):
        raise LogError(
            f"will not write {os.fspath(path)}, because it is part of the tuning log {log}; choose another output"
        )


def is_stream(path: Path) -> bool:
    """A rename would replace /dev/null or a pipe by an ordinary file."""
    return path.is_char_device() or path.is_fifo()


def cannot_write(path: PathLike, error: OSError) -> FileError:
    return FileError(f"cannot write {os.fspath(path)}: {error.strerror or error}")


def _is_database(path: Path) -> bool:
    """A damaged one counts too, since its rows can often be recovered.

    Python's own open() will not do: closing any descriptor of a file drops all of this process's locks on it.
    """
    if not path.is_file():
        return False
    try:
        import sqlite3
    except ImportError:  # A Python that only serves models may lack it, and then holds no such locks.
        with open(path, "rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as db:
            return bool(db.execute("PRAGMA page_count").fetchone()[0]) and path.stat().st_size > 1
    except sqlite3.Error as error:
        return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_CORRUPT
