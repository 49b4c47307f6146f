import itertools
import sqlite3
from contextlib import closing

import pytest

from tilewright.tuning_logs import TaskInfo, Trial, TuningLog


@pytest.fixture
def task():
    return TaskInfo("a" * 64, "matmul", "C[i, j] = sum(A[i, k] * B[k, j])", 2 * 333 * 444 * 555, (1.0, 0.1))


@pytest.fixture
def trial(task):
    """Makes trials of `task`, each one newer than the last."""
    clock = itertools.count()

    def make(**fields):
        now = next(clock)
        usual = {"task": task.key, "target": "zen3", "rule": "contraction@1", "trace": f'[["split", {now}]]'}
        return Trial(**usual | {"status": "ok", "seconds": 1.0, "created": now, "uid": f"uid{now}"} | fields)

    return make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture
def log(path):
    with TuningLog.open(path, write=True) as log:
        yield log


@pytest.fixture
def edit():
    """Runs SQL on a file, as a user would in the sqlite3 shell."""

    def run(path, script):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)

    return run


@pytest.fixture
def files(tmp_path):
    """Returns the contents of every file in the test's folder."""
    return lambda: {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
