"""Operations on whole logs, given by their paths: merge, export, import and prune."""

import json
import os
import reprlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from tilewright.errors import LogError
from tilewright.files import PathLike, write_atomically
from tilewright.tuning_logs.records import TaskInfo, Trial, from_fields, parse_json
from tilewright.tuning_logs.store import Changes, TuningLog

JSONL_VERSION = 1

# More than the largest record takes, with every character escaped, so whatever is exported can be imported.
MAX_LINE_BYTES = 8 << 20


def merge(sources: Iterable[PathLike], into: PathLike) -> Changes:
    """Add the records of every source to the log `into`, which is created if need be. All of them, or none."""
    return _add_checked(chain.from_iterable(map(_read_log, sources)), into)


def import_jsonl(source: PathLike, into: PathLike) -> Changes:
    """Add the records of a JSON Lines file to the log `into`, which is created if need be. All of them, or none."""
    return _add_checked(_read_jsonl(source), into)


def export_jsonl(log: PathLike, destination: PathLike) -> int:
    """Write a log's tasks and then its trials as JSON Lines. Returns the number of lines."""
    if os.path.exists(log) and os.path.exists(destination) and os.path.samefile(log, destination):
        raise LogError(f"cannot export {os.fspath(log)} onto itself")
    lines = 0
    with write_atomically(destination) as file:
        for record in _read_log(log):
            # Each line carries the version, so that files can be filtered and concatenated.
            fields = {"kind": "task" if isinstance(record, TaskInfo) else "trial", "version": JSONL_VERSION}
            file.write(json.dumps(fields | vars(record), ensure_ascii=False).encode() + b"\n")
            lines += 1
    return lines


def prune(log: PathLike, *, keep: int) -> int:
    """Keep the winners, past and present, and the `keep` best other trials of each task and target.

    Returns the number of trials deleted.
    """
    # Opening for writing would turn a mistyped path into a new log.
    TuningLog.open(log, write=False).close()
    with TuningLog.open(log, write=True) as opened:
        return opened.prune(keep)


def _add_checked(records: Iterable[TaskInfo | Trial], into: PathLike) -> Changes:
    """Gather the records in a scratch log first: bad input then never touches `into`, and its lock is held briefly."""
    with tempfile.TemporaryDirectory() as folder, TuningLog.open(Path(folder) / "scratch.db", write=True) as scratch:
        scratch.add_all(records)
        with TuningLog.open(into, write=True) as log:
            return log.absorb(scratch)


def _read_log(path: PathLike) -> Iterator[TaskInfo | Trial]:
    # A snapshot cannot show a winner's retirement without its successor.
    with TuningLog.open(path, write=False) as log, log.snapshot() as snapshot:
        yield from snapshot.tasks()
        yield from snapshot.trials()


def _read_jsonl(path: PathLike) -> Iterator[TaskInfo | Trial]:
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
                try:
                    record = _parse_line(line)
                except LogError as error:
                    raise LogError(f"cannot import {os.fspath(path)}, line {number}: {error}") from None
                if record is not None:
                    yield record
    except OSError as error:
        raise LogError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error


def _parse_line(line: bytes) -> TaskInfo | Trial | None:
    """The record on a line, or None if the line is blank."""
    if len(line) > MAX_LINE_BYTES:
        raise LogError(f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
    try:
        text = line.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise LogError("the line is not UTF-8 text") from None
    if not text.strip():
        return None
    fields = parse_json("the line", text)
    if not isinstance(fields, dict):
        raise LogError("the line is not a JSON object")
    version = fields.pop("version", None)
    if isinstance(version, int) and version > JSONL_VERSION:
        raise LogError(f"the record comes from a newer release (version {version}). Upgrade Tilewright")
    if version != JSONL_VERSION:
        raise LogError(f"version must be {JSONL_VERSION}, not {reprlib.repr(version)}")
    match fields.pop("kind", None):
        case "task":
            return from_fields(TaskInfo, fields)
        case "trial":
            return from_fields(Trial, fields)
        case kind:
            raise LogError(f"kind must be task or trial, not {reprlib.repr(kind)}")
