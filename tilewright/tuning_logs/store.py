"""Reading and writing the records of one log."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import LogError, OptionError
from tilewright.files import PathLike, note_input
from tilewright.tuning_logs import connection, schema
from tilewright.tuning_logs.records import (
    GraphDecision,
    Mixture,
    Record,
    TaskInfo,
    Trial,
    from_row,
    new_uid,
    parse_json,
    to_row,
)
from tilewright.tuning_logs.schema import COLUMNS, JSON_COLUMNS, Unusable

if TYPE_CHECKING:
    from sqlite_utils import Database

# Trials are read in batches, with no lock held in between, so that a slow reader does not hold up the writers.
BATCH = 500

_NAMES = {table: ", ".join(columns) for table, columns in COLUMNS.items()}

# Retirement is the only change that a row can undergo, and it is never undone, so merges agree in any order.
_RETIRE = "ON CONFLICT (uid) DO UPDATE SET retired = 1 WHERE excluded.retired AND NOT retired"
_IF_KNOWN = {table: _RETIRE if "retired" in columns else "ON CONFLICT DO NOTHING" for table, columns in COLUMNS.items()}


@dataclass(frozen=True)
class Changes:
    """What a log gained from another."""

    tasks: int
    trials: int
    winners: int  # standing or retired
    retired: int  # its own winners that the other log knew to be beaten
    decisions: int = 0  # about graphs: new ones, and its own that were retired
    mixtures: int = 0


class TuningLog:
    """A connection to one log, for one thread. Any number of threads and processes may each have their own."""

    def __init__(self, path: Path, db: sqlite3.Connection, *, write: bool) -> None:
        self.path = path
        self._db = db
        self._write = write

    @classmethod
    def open(cls, path: PathLike, *, write: bool) -> Self:
        """Open a log. Writing creates it and its folders; reading creates and changes nothing."""
        with connection.reporting(Path(path)):
            note_input(path, "the tuning log")
            # SQLite keeps the journal beside the file that a link points to.
            real = Path(os.path.realpath(path))
            db = connection.open_for_writing(real) if write else connection.open_for_reading(real)
        return cls(real, db, write=write)

    def close(self) -> None:
        with connection.reporting(self.path):
            self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add_task(self, info: TaskInfo) -> None:
        """Store a task, unless its key is already known."""
        self.add_all([info])

    def add(self, trial: Trial) -> None:
        """Store a trial. It is on the disk when this returns."""
        with self._writing():
            # dataclasses.replace() keeps the uid, and the insertion would drop such a trial without a word.
            table, row = to_row(trial)
            if any(to_row(known) != (table, row) for known in self.select(table, "uid = ?", trial.uid)):
                raise Unusable(f"it already holds a different trial with the uid {trial.uid}")
            self._insert(trial)

    def set_winner(self, trial: Trial) -> Trial:
        """Retire the winners of the trial's task and target, and store its schedule as their one successor.

        This adds no trial. Returns the winner as stored, which has a uid of its own.
        """
        winner = replace(trial, winner=True, retired=False, uid=new_uid(), predicted=None, error="", features=())
        with self._writing():
            self._writer.execute(
                "UPDATE winners SET retired = 1 WHERE task = ? AND target = ? AND retired = 0",
                [trial.task, trial.target],
            )
            self._insert(winner)
        return winner

    def set_decisions(self, decisions: Iterable[GraphDecision], withdrawn: Iterable[GraphDecision] = ()) -> None:
        """Store them all or none. Those that stand, and those that are `withdrawn`, retire the others of their name."""
        decisions = list(decisions)
        with self._writing():
            for each in (*withdrawn, *(each for each in decisions if not each.retired)):
                self._writer.execute(
                    "UPDATE decisions SET retired = 1 WHERE subgraph = ? AND topic = ? AND target = ? AND retired = 0",
                    [each.subgraph, each.topic, each.target],
                )
            for each in decisions:
                self._insert(each)

    def add_all(self, records: Iterable[Record]) -> None:
        """Store all the records or none. Of a record that is known, only a winner's retirement is taken."""
        with self._writing():
            for record in records:
                self._insert(record)

    def absorb(self, other: TuningLog) -> Changes:
        """Like `add_all` for the whole of a log that is open for writing, but quick, since SQLite does the copying."""
        with connection.reporting(self.path):
            self._writer.execute("ATTACH ? AS other", [os.fsencode(other.path)])
        try:
            with self._writing():
                before = self._writer.table("winners").count
                # "WHERE true" tells SQLite's parser that ON CONFLICT is not the condition of a join.
                changed = {
                    table: self._writer.execute(
                        f"INSERT INTO {table} ({names}) SELECT {names} FROM other.{table}"
                        f" WHERE true ORDER BY rowid {_IF_KNOWN[table]}"
                    ).rowcount
                    for table, names in _NAMES.items()
                }
                winners = self._writer.table("winners").count - before
        finally:
            with connection.reporting(self.path):
                self._writer.execute("DETACH other")
        retired = changed["winners"] - winners
        return Changes(changed["tasks"], changed["trials"], winners, retired, changed["decisions"], changed["mixtures"])

    def prune(self, keep: int) -> int:
        """Delete all but the `keep` best trials of each task and target. Returns how many went.

        Winners stay. So do retired ones, or a merge with an old copy of the log would make them stand again.
        """
        _check_count("keep", keep)
        with self._writing():
            deleted = self._writer.execute(
                """DELETE FROM trials WHERE id IN (
                    SELECT id FROM (
                        SELECT id, row_number() OVER (
                            PARTITION BY task, target
                            ORDER BY status != 'ok', seconds IS NULL, seconds, created DESC, uid
                        ) AS place
                        FROM trials
                    ) WHERE place > ?
                )""",
                [keep],
            ).rowcount
        if deleted:
            with connection.reporting(self.path):
                self._writer.vacuum()
        return deleted

    def winners(self, task: str, target: str) -> list[Trial]:
        """The schedules that `compile` may use, fastest first. Merging logs can leave more than one."""
        return self.select("winners", "task = ? AND target = ? AND retired = 0 ORDER BY seconds, uid", task, target)

    def standing_winners(self, target: str | None = None) -> list[Trial]:
        """The winners that are not retired, on `target` or on any: by task and target, and then fastest first."""
        condition = "retired = 0 AND target = coalesce(?, target) ORDER BY task, target, seconds, uid"
        return self.select("winners", condition, target)

    def decisions(self, target: str, *, standing: bool) -> list[GraphDecision]:
        """All, or those that are not retired. Merging logs can leave several of a name, and the newest comes last."""
        return self.select("decisions", "target = ? AND retired <= ? ORDER BY created, uid", target, not standing)

    def mixtures(self, model: str, target: str) -> list[Mixture]:
        """The fastest first."""
        return self.select("mixtures", "model = ? AND target = ? ORDER BY ratio, created DESC, uid", model, target)

    def trials(self, task: str | None = None, target: str | None = None, limit: int | None = None) -> Iterator[Trial]:
        """The trials that match at the time of the call, oldest first. With `limit`, only that many of the newest."""
        if limit is not None:
            _check_count("limit", limit)
        filters = {column: value for column, value in (("task", task), ("target", target)) if value is not None}
        where = " AND ".join(f"{column} = ?" for column in filters) or "true"
        rows = self.query(
            f"SELECT id FROM trials WHERE {where} ORDER BY created DESC, id DESC LIMIT ?",
            *filters.values(),
            -1 if limit is None else limit,
        )
        ids = [row_id for (row_id,) in reversed(rows)]
        batches = (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
        conditions = (f"id IN ({', '.join(map(str, batch))}) ORDER BY created, id" for batch in batches)
        return (trial for condition in conditions for trial in self.select("trials", condition))

    def tasks(self, target: str | None = None) -> list[TaskInfo]:
        """The tasks in the order of their keys: all, or those that have a trial or a winner on `target`."""
        condition = """? IS NULL
            OR EXISTS (SELECT 1 FROM trials WHERE task = key AND target = ?)
            OR EXISTS (SELECT 1 FROM winners WHERE task = key AND target = ?)
            ORDER BY key"""
        return self.select("tasks", condition, target, target, target)

    def targets(self, task: str) -> list[str]:
        """The targets on which a task has trials or winners, sorted."""
        return sorted({*self._targets_in("trials", task), *self._targets_in("winners", task)})

    def count(self) -> int:
        """The number of trials."""
        return int(self.query("SELECT count(*) FROM trials")[0][0])

    def select(self, table: str, condition: str, *parameters: object) -> list[Any]:
        """The records that meet a condition in SQL, which may end with ORDER BY and LIMIT."""
        rows = self.query(f"SELECT rowid, {_NAMES[table]} FROM {table} WHERE {condition}", *parameters)
        with connection.reporting(self.path):
            return [_record(table, *row) for row in rows]

    def query(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        """The rows that a SELECT gives. Unlike records, they are not checked."""
        with connection.reporting(self.path):
            while True:
                try:
                    return self._db.execute(sql, parameters).fetchall()
                except sqlite3.Error as error:
                    if self._write or not connection.needs_recovery(error):
                        raise
                # A writer has died in the middle of a commit since the log was opened.
                self._db.close()
                self._db = connection.open_for_reading(self.path)

    def snapshot(self) -> TuningLog:
        """A private, read-only copy of the log as it is now, for reading it all while others go on writing."""
        with connection.reporting(self.path):
            return TuningLog(self.path, connection.private_copy(self._db), write=False)

    @cached_property
    def _writer(self) -> Database:
        # sqlite-utils imports NumPy, and pandas where it is installed, which a reader such as `compile` can do without.
        from sqlite_utils import Database

        return Database(self._db, recursive_triggers=False, execute_plugins=False)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with connection.reporting(self.path):
            if not self._write:
                raise Unusable("it was opened for reading only")
            # Naming the writer first keeps its slow import out of the time for which the log is locked.
            with connection.transaction(self._writer.conn):
                # A newer release may have migrated the log since it was opened.
                schema.stored_version(self._db)
                yield

    def _insert(self, record: Record) -> None:
        table, row = to_row(record)
        row |= {column: json.dumps(row[column], separators=(",", ":")) for column in JSON_COLUMNS & row.keys()}
        marks = ", ".join("?" * len(row))
        self._writer.execute(
            f"INSERT INTO {table} ({_NAMES[table]}) VALUES ({marks}) {_IF_KNOWN[table]}", [*row.values()]
        )

    def _targets_in(self, table: str, task: str) -> Iterator[str]:
        # SELECT DISTINCT would visit every row of the task; this jumps through the index from target to target.
        following = f"SELECT id, target FROM {table} WHERE task = ? AND target > ? ORDER BY target LIMIT 1"
        target = ""
        while rows := self.query(following, task, target):
            [(row_id, target)] = rows
            if not isinstance(target, str):
                with connection.reporting(self.path):
                    raise Unusable(f"row {row_id} of {table} is damaged: target must be text")
            yield target


def _record(table: str, row_id: int, *values: object) -> Any:
    row = dict(zip(COLUMNS[table], values))
    try:
        row |= {column: parse_json(column, str(row[column])) for column in JSON_COLUMNS & row.keys()}
        return from_row(table, row)
    except LogError as error:
        raise Unusable(f"row {row_id} of {table} is damaged: {error}") from None


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**63:
        raise OptionError(f"{name} must be a whole number from 0 to 2**63 - 1, not {value!r}")
