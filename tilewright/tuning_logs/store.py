"""Reading and writing the records of one log."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import LogError, OptionError
from tilewright.files import PathLike
from tilewright.tuning_logs import connection, schema
from tilewright.tuning_logs.records import TaskInfo, Trial, field_names, from_fields, new_uid, parse_json
from tilewright.tuning_logs.schema import Unusable

if TYPE_CHECKING:
    from sqlite_utils import Database

# Trials are read in batches, with no lock held in between, so that a slow reader does not hold up the writers.
BATCH = 500

_TASK_COLUMNS = ", ".join(field_names(TaskInfo))
_TRIAL_COLUMNS = ", ".join(field_names(Trial))
_TASK_VALUES = ", ".join(f":{name}" for name in field_names(TaskInfo))
_TRIAL_VALUES = ", ".join(f":{name}" for name in field_names(Trial))

# Retirement is the only change that a row can undergo, and it is never undone, so merges agree in any order.
_KEEP_RETIREMENT = "ON CONFLICT (uid) DO UPDATE SET winner = 0, retired = 1 WHERE excluded.retired AND winner"

_INSERT_TASK = f"INSERT INTO tasks ({_TASK_COLUMNS}) VALUES ({_TASK_VALUES}) ON CONFLICT DO NOTHING"
_INSERT_TRIAL = f"INSERT INTO trials ({_TRIAL_COLUMNS}) VALUES ({_TRIAL_VALUES}) {_KEEP_RETIREMENT}"


@dataclass(frozen=True)
class Changes:
    """What a log gained from another."""

    tasks: int
    trials: int
    retired: int  # its own winners that the other log knew to be beaten


class TuningLog:
    """A connection to one log, for one thread. Any number of threads and processes may each have their own."""

    def __init__(self, path: Path, db: Database, *, write: bool) -> None:
        self.path = path
        self._db = db
        self._write = write

    @classmethod
    def open(cls, path: PathLike, *, write: bool) -> Self:
        """Open a log. Writing creates it and its folders; reading creates and changes nothing."""
        with connection.reporting(Path(path)):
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
        with self._writing():
            self._insert(info)

    def add(self, trial: Trial) -> None:
        """Store a trial. It is on the disk when this returns."""
        with self._writing():
            # dataclasses.replace() keeps the uid, and the insertion would drop such a trial without a word.
            if self._find(trial.uid) not in (None, trial):
                raise Unusable(f"it already holds a different trial with the uid {trial.uid}")
            self._insert(trial)

    def crown(self, trial: Trial) -> Trial:
        """Retire the winners of the trial's task and target, and store the trial as their one successor.

        The winner is always a new row, with a uid of its own if the trial's is taken. Returns it as stored.
        """
        with self._writing():
            uid = new_uid() if self._find(trial.uid) else trial.uid
            winner = replace(trial, winner=True, retired=False, uid=uid)
            self._db.execute(
                "UPDATE trials SET winner = 0, retired = 1 WHERE task = ? AND target = ? AND winner = 1",
                [trial.task, trial.target],
            )
            self._insert(winner)
        return winner

    def add_all(self, records: Iterable[TaskInfo | Trial]) -> None:
        """Store all the records or none. Of a trial whose uid is known, only its retirement is taken."""
        with self._writing():
            for record in records:
                self._insert(record)

    def absorb(self, other: TuningLog) -> Changes:
        """Like `add_all` for the whole of a log that is open for writing, but quick, since SQLite does the copying."""
        with connection.reporting(self.path):
            self._db.execute("ATTACH ? AS other", [os.fsencode(other.path)])
        try:
            with self._writing():
                before = self._db.table("trials").count
                # "WHERE true" tells SQLite's parser that ON CONFLICT is not the condition of a join.
                tasks = self._db.execute(
                    f"INSERT INTO tasks ({_TASK_COLUMNS}) SELECT {_TASK_COLUMNS} FROM other.tasks"
                    " WHERE true ON CONFLICT DO NOTHING"
                ).rowcount
                changed = self._db.execute(
                    f"INSERT INTO trials ({_TRIAL_COLUMNS}) SELECT {_TRIAL_COLUMNS} FROM other.trials"
                    f" WHERE true ORDER BY id {_KEEP_RETIREMENT}"
                ).rowcount
                added = self._db.table("trials").count - before
        finally:
            with connection.reporting(self.path):
                self._db.execute("DETACH other")
        return Changes(tasks=tasks, trials=added, retired=changed - added)

    def prune(self, keep: int) -> int:
        """Delete all but the `keep` best ordinary trials of each task and target. Returns how many went.

        Winners stay. So do retired winners, or a merge with an old copy of the log would bring them back as winners.
        """
        _check_count("keep", keep)
        with self._writing():
            deleted = self._db.execute(
                """DELETE FROM trials WHERE id IN (
                    SELECT id FROM (
                        SELECT id, row_number() OVER (
                            PARTITION BY task, target
                            ORDER BY status != 'ok', seconds IS NULL, seconds, created DESC, uid
                        ) AS place
                        FROM trials WHERE NOT winner AND NOT retired
                    ) WHERE place > ?
                )""",
                [keep],
            ).rowcount
        if deleted:
            with connection.reporting(self.path):
                self._db.vacuum()
        return deleted

    def winners(self, task: str, target: str) -> list[Trial]:
        """The trials that `compile` may use, fastest first. Merging logs can leave more than one."""
        with connection.reporting(self.path):
            return self._trials_where("task = ? AND target = ? AND winner = 1 ORDER BY seconds, uid", task, target)

    def trials(self, task: str | None = None, target: str | None = None, limit: int | None = None) -> Iterator[Trial]:
        """The trials that match at the time of the call, oldest first. With `limit`, only that many of the newest."""
        if limit is not None:
            _check_count("limit", limit)
        filters = {column: value for column, value in (("task", task), ("target", target)) if value is not None}
        where = " AND ".join(f"{column} = ?" for column in filters) or "true"
        with connection.reporting(self.path):
            rows = self._query(
                f"SELECT id FROM trials WHERE {where} ORDER BY created DESC, id DESC LIMIT ?",
                *filters.values(),
                -1 if limit is None else limit,
            )
        return self._trials_with_ids([row["id"] for row in reversed(rows)])

    def tasks(self, target: str | None = None) -> list[TaskInfo]:
        """The tasks in the order of their keys: all, or those that have a trial on `target`."""
        with connection.reporting(self.path):
            rows = self._query(
                f"SELECT {_TASK_COLUMNS} FROM tasks"
                " WHERE ? IS NULL OR EXISTS (SELECT 1 FROM trials WHERE task = key AND target = ?) ORDER BY key",
                target,
                target,
            )
            return [_task_from_row(row) for row in rows]

    def targets(self, task: str) -> list[str]:
        """The targets on which a task has trials, sorted."""
        # SELECT DISTINCT would visit every trial of the task; this jumps through the index from target to target.
        targets = [""]
        with connection.reporting(self.path):
            while rows := self._query(
                "SELECT id, target FROM trials WHERE task = ? AND target > ? ORDER BY target LIMIT 1", task, targets[-1]
            ):
                if not isinstance(rows[0]["target"], str):
                    raise Unusable(f"trial {rows[0]['id']} is damaged: target must be text")
                targets.append(rows[0]["target"])
        return targets[1:]

    def count(self) -> int:
        """The number of trials."""
        with connection.reporting(self.path):
            return int(self._query("SELECT count(*) AS count FROM trials")[0]["count"])

    def snapshot(self) -> TuningLog:
        """A private, read-only copy of the log as it is now, for reading it all while others go on writing."""
        with connection.reporting(self.path):
            return TuningLog(self.path, connection.private_copy(self._db), write=False)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with connection.reporting(self.path):
            if not self._write:
                raise Unusable("it was opened for reading only")
            with connection.transaction(self._db):
                # A newer release may have migrated the log since it was opened.
                schema.stored_version(self._db)
                yield

    def _insert(self, record: TaskInfo | Trial) -> None:
        match record:
            case TaskInfo():
                self._db.execute(_INSERT_TASK, vars(record) | {"descriptor": json.dumps(record.descriptor)})
            case Trial():
                self._db.execute(_INSERT_TRIAL, vars(record))

    def _query(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        try:
            return list(self._db.query(sql, parameters))
        except sqlite3.Error as error:
            if self._write or not connection.needs_recovery(error):
                raise
        # A writer has died in the middle of a commit since the log was opened.
        self._db.close()
        self._db = connection.open_for_reading(self.path)
        return self._query(sql, *parameters)

    def _trials_where(self, condition: str, *parameters: object) -> list[Trial]:
        rows = self._query(f"SELECT id, {_TRIAL_COLUMNS} FROM trials WHERE {condition}", *parameters)
        return [_trial_from_row(row) for row in rows]

    def _find(self, uid: str) -> Trial | None:
        return next(iter(self._trials_where("uid = ?", uid)), None)

    def _trials_with_ids(self, ids: list[int]) -> Iterator[Trial]:
        for start in range(0, len(ids), BATCH):
            batch = ids[start : start + BATCH]
            with connection.reporting(self.path):
                trials = self._trials_where(f"id IN ({', '.join('?' * len(batch))}) ORDER BY created, id", *batch)
            yield from trials


def _trial_from_row(row: dict[str, Any]) -> Trial:
    row_id = row.pop("id")
    try:
        return from_fields(Trial, row)
    except LogError as error:
        raise Unusable(f"trial {row_id} is damaged: {error}") from None


def _task_from_row(row: dict[str, Any]) -> TaskInfo:
    try:
        return from_fields(TaskInfo, row | {"descriptor": parse_json("descriptor", str(row["descriptor"]))})
    except LogError as error:
        raise Unusable(f"task {row['key']!r} is damaged: {error}") from None


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**63:
        raise OptionError(f"{name} must be a whole number from 0 to 2**63 - 1, not {value!r}")
