import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tilewright.errors import LogError
from tilewright.tuning_logs import TuningLog, schema

both_modes = pytest.mark.parametrize("write", [False, True])


@pytest.fixture
def saved(path, task, trial):
    """The trials of a closed log at `path`."""
    trials = [trial() for _ in range(100)]
    with TuningLog.open(path, write=True) as log:
        log.add_all([task, *trials])
    return trials


@pytest.fixture
def assert_refused(path, files):
    def check(write, cause):
        before = files()
        with pytest.raises(LogError, match=rf"tuning\.db: .*{cause}"):
            TuningLog.open(path, write=write)
        assert files() == before

    return check


@both_modes
@pytest.mark.parametrize("content", [b"\n", b"some notes\n" * 500, bytes(4096)], ids=["one byte", "text", "zeros"])
def test_other_files_are_refused(path, assert_refused, write, content):
    path.write_bytes(content)
    assert_refused(write, "not a Tilewright tuning log")


@both_modes
def test_another_programs_database_is_refused_with_its_pending_changes(path, tmp_path, assert_refused, write):
    with closing(sqlite3.connect(tmp_path / "theirs")) as theirs:
        theirs.executescript("PRAGMA journal_mode = wal; CREATE TABLE trials (x); PRAGMA user_version = 1")
        shutil.copy(tmp_path / "theirs", path)
        shutil.copy(tmp_path / "theirs-wal", f"{path}-wal")
    assert_refused(write, "not a Tilewright tuning log")


@both_modes
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 1000", "newer release"),
        ("PRAGMA user_version = 0", "damaged"),
        ("DROP TABLE tasks", "damaged"),
        ("ALTER TABLE trials RENAME COLUMN job TO work", "damaged"),
    ],
)
def test_newer_and_altered_logs_are_refused(saved, path, edit, assert_refused, write, script, cause):
    edit(path, script)
    assert_refused(write, cause)


@both_modes
@pytest.mark.parametrize("end", [100, 8192, -4096, -1])
def test_a_truncated_log_is_refused(saved, path, assert_refused, write, end):
    path.write_bytes(path.read_bytes()[:end])
    assert_refused(write, "damaged")


def test_damage_deep_in_the_file_is_reported_when_met(saved, path, trial, files):
    content = path.read_bytes()
    path.write_bytes(content[:4096].ljust(len(content), b"\xff"))
    before = files()
    with TuningLog.open(path, write=True) as log:
        for call in (log.count, log.tasks, lambda: log.add(trial())):
            with pytest.raises(LogError, match="damaged"):
                call()
    assert files() == before


@both_modes
def test_paths_that_cannot_be_logs(saved, path, tmp_path, write):
    for impossible in (tmp_path, path / "below a file", "null\0byte"):
        with pytest.raises(LogError):
            TuningLog.open(impossible, write=write)


def test_only_writing_creates_a_log(tmp_path):
    path = tmp_path / "new folder" / "100% a?mode=ro#é.db"
    with pytest.raises(LogError, match="no such file"):
        TuningLog.open(path, write=False)
    assert not path.parent.exists()
    TuningLog.open(path, write=True).close()
    assert list(path.parent.iterdir()) == [path]


@both_modes
def test_an_empty_file_is_a_new_log(path, write):
    path.touch()
    with TuningLog.open(path, write=write) as log:
        assert (log.count(), log.winners("task", "target")) == (0, [])
    assert (path.stat().st_size > 0) == write


def test_reading_writes_nothing_to_the_folder(saved, path, tmp_path, files):
    # Permissions do not bind root, but even a short-lived file would change the folder's time.
    before = files(), tmp_path.stat().st_mtime_ns
    tmp_path.chmod(0o555)
    try:
        with TuningLog.open(path, write=False) as log:
            assert list(log.trials()) == saved
    finally:
        tmp_path.chmod(0o755)
    assert (files(), tmp_path.stat().st_mtime_ns) == before


def test_an_old_log_is_migrated_in_a_copy_to_read_and_in_place_to_write(saved, path, files, monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("UPDATE trials SET seconds = seconds * 2",)])
    before = files()
    for write in (False, True, True):
        with TuningLog.open(path, write=write) as log:
            assert {each.seconds for each in log.trials()} == {2.0}
        assert (files() != before) == write


@both_modes
def test_a_failed_migration_changes_nothing(saved, assert_refused, monkeypatch, write):
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("DELETE FROM trials",), ("DROP TABLE absent",)])
    assert_refused(write, "absent")


def test_a_writer_stops_once_a_newer_release_has_migrated_the_log(log, path, trial, edit):
    edit(path, "PRAGMA user_version = 1000")
    with pytest.raises(LogError, match="newer release"):
        log.add(trial())


def test_reading_loads_nothing_heavy(saved, path):
    code = """
import sys
from tilewright.tuning_logs import TuningLog

with TuningLog.open(sys.argv[1], write=False) as log:
    log.winners("task", "target"), log.targets("task")
assert not {"sqlite_utils", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
