"""The stored format, as the list of steps that build it.

Logs of every earlier version exist on users' disks, so a released step never changes. To change the format, append a
step. A new log runs the same steps as an old one, which keeps the two alike.
"""

from sqlite3 import Connection

from tilewright.errors import LogError

APPLICATION_ID = int.from_bytes(b"TWlg", "big")

# MIGRATIONS[n] holds the statements that turn version n into version n + 1. Version 0 is an empty file.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE tasks (
            key TEXT PRIMARY KEY NOT NULL,
            name TEXT NOT NULL,
            expression TEXT NOT NULL,
            flops INTEGER NOT NULL,
            descriptor TEXT NOT NULL
        )""",
        # AUTOINCREMENT, because a reader may still hold the id of a pruned row.
        """CREATE TABLE trials (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            uid TEXT NOT NULL UNIQUE,
            task TEXT NOT NULL,
            target TEXT NOT NULL,
            rule TEXT NOT NULL,
            status TEXT NOT NULL,
            seconds REAL,
            predicted REAL,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL,
            error TEXT NOT NULL DEFAULT '',
            trace TEXT NOT NULL,
            features TEXT NOT NULL DEFAULT '[]'
        )""",
        """CREATE TABLE winners (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            task TEXT NOT NULL,
            target TEXT NOT NULL,
            rule TEXT NOT NULL,
            seconds REAL NOT NULL,
            retired INTEGER NOT NULL DEFAULT 0,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL,
            trace TEXT NOT NULL
        )""",
        # With the outcome in the index, a summary never has to read the rows, whose traces are most of the file.
        "CREATE INDEX trials_by_task ON trials (task, target, created, id, status, seconds, predicted)",
        "CREATE INDEX trials_by_age ON trials (created)",
        "CREATE INDEX winners_by_task ON winners (task, target, retired, seconds)",
    ),
    (
        """CREATE TABLE decisions (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            subgraph TEXT NOT NULL,
            topic TEXT NOT NULL,
            target TEXT NOT NULL,
            value TEXT NOT NULL,
            ratio REAL,
            retired INTEGER NOT NULL DEFAULT 0,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL
        )""",
        """CREATE TABLE mixtures (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            model TEXT NOT NULL,
            name TEXT NOT NULL,
            target TEXT NOT NULL,
            rule TEXT NOT NULL,
            seconds REAL NOT NULL,
            ratio REAL NOT NULL,
            error REAL NOT NULL,
            confirmed INTEGER NOT NULL,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL,
            plan TEXT NOT NULL
        )""",
        """CREATE TABLE uses (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            task TEXT NOT NULL,
            target TEXT NOT NULL,
            name TEXT NOT NULL,
            share REAL NOT NULL,
            peak REAL,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL
        )""",
        "CREATE INDEX decisions_by_target ON decisions (target, retired)",
        "CREATE INDEX mixtures_by_model ON mixtures (model, target)",
    ),
]

# The columns of the current version that hold a record's fields. JSON Lines carries the same ones.
COLUMNS = {
    "tasks": ("key", "name", "expression", "flops", "descriptor"),
    "trials": (
        "uid",
        "task",
        "target",
        "rule",
        "status",
        "seconds",
        "predicted",
        "job",
        "created",
        "error",
        "trace",
        "features",
    ),
    "winners": ("uid", "task", "target", "rule", "seconds", "retired", "job", "created", "trace"),
    "decisions": ("uid", "subgraph", "topic", "target", "value", "ratio", "retired", "job", "created"),
    "mixtures": (
        "uid",
        "model",
        "name",
        "target",
        "rule",
        "seconds",
        "ratio",
        "error",
        "confirmed",
        "job",
        "created",
        "plan",
    ),
    "uses": ("uid", "task", "target", "name", "share", "peak", "job", "created"),
}
JSON_COLUMNS = frozenset({"descriptor", "features"})


class Unusable(LogError):
    """Why a log cannot be used. `connection.reporting` adds which log it is."""


def current_version() -> int:
    return len(MIGRATIONS)


def pragma(db: Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def stored_version(db: Connection) -> int:
    """The version of a database that is not empty. Only a log that this release can read has one."""
    if pragma(db, "application_id") != APPLICATION_ID:
        raise Unusable("it is not a Tilewright tuning log")
    version = pragma(db, "user_version")
    if version < 1:
        raise Unusable(f"it is damaged (its format version is {version})")
    if version > current_version():
        raise Unusable(
            f"it comes from a newer release: its format is version {version}, and this release reads up to "
            f"version {current_version()}. Upgrade Tilewright, or use another log"
        )
    return version


def migrate(db: Connection, version: int) -> None:
    """Bring a log from `version` up to date, within the caller's transaction."""
    for reached, statements in enumerate(MIGRATIONS[version:], start=version + 1):
        for statement in statements:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {reached}")
