"""Operations on whole logs, given by their paths: merge, export, import and prune."""

import json
import os
import reprlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import LogError
from tilewright.files import PathLike, write_atomically
from tilewright.files.text import text_stream
from tilewright.tuning_logs.records import Record, from_row, parse_json, to_row
from tilewright.tuning_logs.schema import COLUMNS
from tilewright.tuning_logs.store import Changes, TuningLog

JSONL_VERSION = 2

_KINDS = {table: table.removesuffix("s") for table in COLUMNS}
_FIRST_KINDS = ("tasks", "trials", "winners")  # They are as in version 1, and say so, so that every release reads them.

# More than the largest record takes, with every character escaped, so whatever is exported can be imported.
MAX_LINE_BYTES = 16 << 20


def merge(sources: Iterable[PathLike], into: PathLike) -> Changes:
    """Add the records of every source to the log `into`, which is created if need be. All of them, or none."""
    return _add_checked(chain.from_iterable(map(_read_log, sources)), into)


def import_jsonl(source: PathLike, into: PathLike) -> Changes:
    """Add the records of a JSON Lines file to the log `into`, which is created if need be. All of them, or none."""
    return _add_checked(_read_jsonl(source), into)


def export_jsonl(log: PathLike, destination: PathLike) -> int:
    """Write a log as a JSON Lines file. Returns the number of lines."""
    with write_atomically(destination) as file:
        return write_jsonl(log, file)


def write_jsonl(log: PathLike, file: BinaryIO) -> int:
    """Write a log's records, table by table. Returns the number of lines."""
    lines = 0
    for table, row in map(to_row, _read_log(log)):
        # Each line carries the version, so that files can be filtered and concatenated. Escaping all but ASCII keeps
        # control characters from a terminal, and Unicode's line separators from tools that would split at them.
        version = 1 if table in _FIRST_KINDS else JSONL_VERSION
        file.write(json.dumps({"kind": _KINDS[table], "version": version} | row).encode() + b"\n")
        lines += 1
    return lines


def prune(log: PathLike, *, keep: int) -> int:
    """Keep the `keep` best trials of each task and target, and every winner. Returns the number of trials deleted."""
    # Opening for writing would turn a mistyped path into a new log.
    TuningLog.open(log, write=False).close()
    with TuningLog.open(log, write=True) as opened:
        return opened.prune(keep)


def _add_checked(records: Iterable[Record], into: PathLike) -> Changes:
    """Gather the records in a scratch log first: bad input then never touches `into`, and its lock is held briefly."""
    with tempfile.TemporaryDirectory() as folder, TuningLog.open(Path(folder) / "scratch.db", write=True) as scratch:
        scratch.add_all(records)
        with TuningLog.open(into, write=True) as log:
            return log.absorb(scratch)


def _read_log(path: PathLike) -> Iterator[Record]:
    # A snapshot cannot show a winner's retirement without its successor.
    with TuningLog.open(path, write=False) as log, log.snapshot() as snapshot:
        yield from snapshot.tasks()
        yield from snapshot.trials()
        for table in list(COLUMNS)[2:]:
            yield from snapshot.select(table, "true ORDER BY id")


def _read_jsonl(path: PathLike) -> Iterator[Record]:
    try:
        # Bad bytes are let through as surrogates, so that their line can be named.
        with open(path, "rb") as raw, text_stream(raw, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), start=1):
                try:
                    record = _parse_line(line)
                except LogError as error:
                    raise LogError(f"cannot import {os.fspath(path)}, line {number}: {error}") from None
                if record is not None:
                    yield record
    except OSError as error:
        raise LogError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise LogError(f"cannot read {os.fspath(path)}: it is not {error.encoding.upper()} text") from None


def _parse_line(line: str) -> Record | None:
    """The record on a line, or None if the line is blank."""
    try:
        if len(line.encode()) > MAX_LINE_BYTES:
            raise LogError(f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
    except UnicodeEncodeError:
        raise LogError("the line is not UTF-8 text") from None
    text = line.removeprefix("\ufeff")  # Files that were concatenated each bring their byte order mark.
    if not text.strip():
        return None
    fields = parse_json("the line", text)
    if not isinstance(fields, dict):
        raise LogError("the line is not a JSON object")
    version = fields.pop("version", None)
    if isinstance(version, int) and version > JSONL_VERSION:
        raise LogError(f"the record comes from a newer release (version {version}). Upgrade Tilewright")
    if version not in (1, JSONL_VERSION):
        raise LogError(f"version must be 1 or {JSONL_VERSION}, not {reprlib.repr(version)}")
    kind = fields.pop("kind", None)
    for table, name in _KINDS.items():
        if kind == name:
            record: Record = from_row(table, fields)
            return record
    raise LogError(f"kind must be one of {', '.join(_KINDS.values())}, not {reprlib.repr(kind)}")
