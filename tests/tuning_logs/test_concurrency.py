import random
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tilewright.errors import LogError
from tilewright.tuning_logs import TuningLog, connection, store

# Once told to start, adds trials and prints the uid of each one that is committed.
WRITER = """
import sys
import sqlite_utils
from tilewright.tuning_logs import Trial, TuningLog

print("ready", flush=True)
input()
with TuningLog.open(sys.argv[1], write=True) as log:
    for number in range(int(sys.argv[2])):
        trial = Trial("task", "target", "rule@1", "[]", "ok", 1.0)
        log.add(trial)
        if number % 3 == 0:
            log.set_winner(trial)
        print(trial.uid, flush=True)
"""

# Overflows SQLite's page cache, so that uncommitted pages reach the file, and then waits to be killed.
HALF_WRITTEN = """
import sys
from tilewright.tuning_logs import Trial, TuningLog

def trials():
    for _ in range(1000):
        yield Trial("task", "target", "rule@1", "[]", "crash", None, error="x" * 9000)
    print("ready", flush=True)
    input()

TuningLog.open(sys.argv[1], write=True).add_all(trials())
"""


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(code, *arguments):
            command = [sys.executable, "-c", code, *map(str, arguments)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n"
            return process

        yield start


def test_several_processes_create_and_write_one_log(tmp_path, start):
    path = tmp_path / "new" / "tuning.db"
    writers = [start(WRITER, path, 20) for _ in range(4)]
    for writer in writers:
        writer.stdin.write("\n")
    committed = [uid for writer in writers for uid in writer.stdout.read().split()]
    assert [writer.wait() for writer in writers] == [0] * 4
    with TuningLog.open(path, write=False) as log:
        assert sorted(trial.uid for trial in log.trials()) == sorted(committed)
        assert (log.count(), len(log.winners("task", "target"))) == (80, 1)
    assert list(path.parent.iterdir()) == [path]


def test_killed_writers_lose_no_committed_trial(path, start):
    rng = random.Random(0)
    committed = set()
    for _ in range(5):
        writer = start(WRITER, path, 10**6)
        writer.stdin.write("\n")
        committed |= {writer.stdout.readline().strip() for _ in range(rng.randint(1, 12))}
        writer.kill()
        committed |= set(writer.stdout.read().split())
        writer.wait()
        with TuningLog.open(path, write=False) as log:
            assert committed <= {trial.uid for trial in log.trials()}
            assert len(log.winners("task", "target")) == 1


def test_a_half_written_commit_is_invisible_to_readers_and_undone_by_the_next_writer(log, path, trial, start, files):
    committed = trial()
    log.add(committed)
    intact = files()
    with TuningLog.open(path, write=False) as early_reader:
        writer = start(HALF_WRITTEN, path)
        writer.kill()
        writer.wait()
        wreck = files()
        assert len(wreck) == 2 and wreck[path] != intact[path]
        with TuningLog.open(path, write=False) as late_reader:
            assert list(early_reader.trials()) == list(late_reader.trials()) == [committed]
    assert files() == wreck
    TuningLog.open(path, write=True).close()
    assert files() == intact


def test_a_paused_reader_does_not_block_a_writer(path, trial, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_WAIT_SECONDS", 0)
    monkeypatch.setattr(store, "BATCH", 2)
    with TuningLog.open(path, write=True) as writer, TuningLog.open(path, write=False) as reader:
        writer.add_all(trial() for _ in range(5))
        for _ in reader.trials():
            writer.add(trial())
        assert reader.count() == 10


def test_a_lock_that_is_never_released_is_a_log_error(log, path, start, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_WAIT_SECONDS", 0)
    start(HALF_WRITTEN, path)
    with pytest.raises(LogError, match="locked"):
        TuningLog.open(path, write=True)
