"""Opens a log's file without harming it, or any other file that is mistaken for a log.

Logs use SQLite's rollback journal, not its write-ahead log. That costs a few milliseconds a commit, which a trial
dwarfs. In return a log at rest is one file, and a reader needs no files of its own beside it.
"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection

from tilewright.errors import LogError
from tilewright.files.destinations import refuse_part_of_log
from tilewright.tuning_logs import schema
from tilewright.tuning_logs.readable import printable
from tilewright.tuning_logs.schema import Unusable

LOCK_WAIT_SECONDS = 60.0


def open_for_writing(path: Path) -> Connection:
    """Connect to the log, creating or migrating it as needed."""
    refuse_part_of_log(path)
    if path.exists():
        _refuse_other_files(path)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    # SQLite would fall back to reading, and fail only at the first trial.
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise Unusable("writing needs permission for both the file and its folder")
    with ExitStack() as on_failure:
        db = on_failure.enter_context(closing(_connect(path, "mode=rwc")))
        # The version is read under the write lock, because another process may be creating the same log.
        with transaction(db):
            schema.migrate(db, _version(db, path))
            _check_tables(db)
        on_failure.pop_all()
    return db


def open_for_reading(path: Path) -> Connection:
    """Connect to the log, or to a private copy if it cannot be read without first being changed."""
    if not path.exists():
        raise Unusable("there is no such file")
    _refuse_other_files(path)
    while True:
        try:
            return _open_in_place(path)
        except sqlite3.Error as error:
            if not needs_recovery(error):
                raise
        if (recovered := _recover_copy(path)) is not None:
            return recovered


def needs_recovery(error: sqlite3.Error) -> bool:
    """Whether a read-only connection has met the journal of a writer that died in the middle of a commit."""
    return _code(error) == sqlite3.SQLITE_READONLY_ROLLBACK


def private_copy(db: Connection) -> Connection:
    """A copy of the log in the current format, in a temporary file that SQLite deletes on closing."""
    with ExitStack() as on_failure:
        copy = on_failure.enter_context(closing(sqlite3.connect("", isolation_level=None)))
        with transaction(db, write=False):
            version = schema.stored_version(db) if schema.pragma(db, "page_count") else 0
            db.backup(copy)
        with transaction(copy):
            schema.migrate(copy, version)
        _check_tables(copy)
        on_failure.pop_all()
    return copy


@contextmanager
def transaction(db: Connection, *, write: bool = True) -> Iterator[None]:
    """Commit the block as a whole, or not at all. A block that is inside another becomes part of it."""
    if db.in_transaction:
        yield
        return
    try:
        # A writer locks at once: SQLite waits for a first lock, but fails rather than wait to upgrade one.
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield
        db.commit()
    except BaseException:
        db.rollback()
        raise


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a log into a LogError that names the file and the cause."""
    try:
        yield
    except (Unusable, sqlite3.Error, OSError, ValueError) as error:
        raise LogError(f"cannot use the tuning log {path}: {printable(_cause(error))}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    # The low byte of an extended result code is its family.
    match _code(error) & 0xFF:
        case sqlite3.SQLITE_NOTADB:
            return "it is not a Tilewright tuning log, or its header is damaged"
        case sqlite3.SQLITE_CORRUPT:
            return f"it is damaged ({error})"
        case sqlite3.SQLITE_BUSY:
            return f"another program has kept it locked for {LOCK_WAIT_SECONDS:g} seconds"
        case _:
            return str(error)


def _code(error: Exception) -> int:
    """SQLite's result code. Errors that the Python module raises by itself have none."""
    return int(getattr(error, "sqlite_errorcode", 0))


def _connect(path: Path, options: str) -> Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None)


def _refuse_other_files(path: Path) -> None:
    """Look at the header before connecting in earnest, which would replay another program's journal into its file.

    Python's own open() will not do: closing any descriptor of a file drops all of this process's locks on it.
    """
    if not path.is_file():
        raise Unusable("it is a folder" if path.is_dir() else "it is not a regular file")
    if path.stat().st_size == 0:
        return
    with closing(_connect(path, "mode=ro&immutable=1")) as db:
        try:
            schema.stored_version(db)
        except sqlite3.Error as error:
            # This connection takes no lock, so a commit in progress can look like damage. The next one decides.
            if _code(error) != sqlite3.SQLITE_CORRUPT:
                raise


def _version(db: Connection, path: Path) -> int:
    """The log's version, 0 for an empty file. The caller's transaction keeps the file's size from changing."""
    schema.pragma(db, "page_count")  # a reading transaction takes its lock only at the first read
    size = path.stat().st_size
    if size == 0:
        return 0
    version = schema.stored_version(db)
    # SQLite notices missing pages, but reads the missing end of a page as zeros.
    if size % schema.pragma(db, "page_size"):
        raise Unusable("it is damaged (the file is cut short)")
    return version


def _check_tables(db: Connection) -> None:
    try:
        for table, columns in schema.COLUMNS.items():
            db.execute(f"SELECT {', '.join(columns)} FROM {table} LIMIT 0")
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_ERROR:
            raise
        raise Unusable(f"it is damaged ({error})") from error


def _open_in_place(path: Path) -> Connection:
    with ExitStack() as cleanup:
        db = cleanup.enter_context(closing(_connect(path, "mode=ro")))
        with transaction(db, write=False):
            if _version(db, path) < schema.current_version():
                return private_copy(db)
            _check_tables(db)
        cleanup.pop_all()
    return db


def _recover_copy(path: Path) -> Connection | None:
    """Undo a dead writer's unfinished commit in a copy. None if a live writer has meanwhile repaired the original."""
    journal = path.with_name(f"{path.name}-journal")
    with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
        copy = Path(folder) / path.name
        before = journal.stat().st_mtime_ns
        shutil.copyfile(journal, copy.with_name(journal.name))
        shutil.copyfile(path, copy)
        if journal.stat().st_mtime_ns == before:
            with closing(_connect(copy, "mode=rw")) as db:
                return private_copy(db)
    return None
