import hashlib
import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tilewright as tw
from tests.small_models import X, Y, dense
from tilewright.files.disk_store import BLOCK_BYTES, DiskStore
from tilewright.targets.programs.code_cache import kernel_store

LIMIT = 100 * BLOCK_BYTES


@pytest.fixture
def store(tmp_path):
    return DiskStore(tmp_path / "kernels", LIMIT)


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def held(store):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in store.folder.iterdir())


def age(store):
    """Make everything a second older, since a file system's clock is too coarse to order quick uses."""
    for path in store.folder.iterdir():
        os.utime(path, (earlier := path.stat().st_mtime - 1, earlier))


def start(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def release_together(processes):
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(processes)
    for process in processes:
        process.stdin.close()


def test_it_keeps_to_its_limit_and_drops_what_was_used_longest_ago(store):
    rng, by_last_use = random.Random(0), []
    for number in range(120):
        store.put(key(number), bytes(rng.randrange(5 * BLOCK_BYTES)))
        by_last_use.append(number)
        age(store)
        kept = [each for each in by_last_use if (store.folder / key(each).hex()).exists()]
        assert kept == by_last_use[-len(kept) :]
        assert (LIMIT * 0.8 if number > 50 else 0) < held(store) <= LIMIT
        used = rng.choice(kept)
        assert store.get(key(used)) is not None
        by_last_use.append(by_last_use.pop(by_last_use.index(used)))
        age(store)


def test_the_folder_is_listed_once_for_each_tenth_of_the_limit(store, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for number in range(100):
        store.put(key(number), b"code")
        assert store.get(key(number)) == b"code"
    assert len(listings) == 10


def test_a_lower_limit_holds_from_the_next_write(store):
    for number in range(50):
        DiskStore(store.folder, 100 * LIMIT).put(key(number), bytes(5 * BLOCK_BYTES))
    store.put(key(50), b"code")
    assert held(store) <= LIMIT


def test_an_entry_that_is_too_large_evicts_nothing(store):
    store.put(key(0), b"code")
    store.put(key(1), bytes(LIMIT))
    assert (store.get(key(0)), store.get(key(1))) == (b"code", None)


def test_eviction_takes_a_killed_writers_leavings_but_not_other_files(store):
    store.folder.mkdir()
    for name in (".0123456789abcdef.partial", "notes.txt"):
        (store.folder / name).write_bytes(bytes(LIMIT))
    age(store)
    store.put(key(0), b"code")
    assert {path.name for path in store.folder.iterdir()} == {"notes.txt", key(0).hex()}


@pytest.mark.parametrize(
    "replace", [os.mkdir, os.mkfifo, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"\xff" * 99)]
)
def test_a_damaged_entry_is_missing_and_a_damaged_tally_loses_no_limit(store, replace):
    store.put(key(0), b"code")
    for path in (store.folder / key(0).hex(), store.folder.with_suffix(".tally")):
        path.unlink()
        replace(path)
    assert store.get(key(0)) is None
    store.put(key(0), b"code")
    assert store.get(key(0)) in (b"code", None)
    for number in range(1, 60):
        store.put(key(number), bytes(2 * BLOCK_BYTES))
    assert held(store) <= LIMIT + BLOCK_BYTES


def test_an_entry_under_another_name_is_missing(store):
    store.put(key(0), b"code")
    (store.folder / key(0).hex()).rename(store.folder / key(1).hex())
    assert store.get(key(1)) is None


def test_processes_that_write_read_and_evict_at_once_while_one_is_killed(store):
    code = """
        import hashlib, pathlib, random, sys
        from tilewright.files.disk_store import DiskStore
        store, rng, hits = DiskStore(pathlib.Path(sys.argv[1]), int(sys.argv[2])), random.Random(sys.argv[3]), 0
        print("ready", flush=True)
        sys.stdin.read()
        for _ in range(int(sys.argv[3])):
            key = hashlib.sha256(b"%d" % rng.randrange(80)).digest()
            contents, found = key * (2 * key[0]), store.get(key)
            assert found in (None, contents)
            hits += found is not None
            store.put(key, contents)
        assert hits > 0
    """
    *writers, endless = processes = [start(code, store.folder, LIMIT, rounds) for rounds in (400, 401, 10**9)]
    try:
        release_together(processes)
        assert writers[0].wait(60) == 0
        assert endless.poll() is None
    finally:
        endless.kill()
        endless.wait()
    assert writers[1].wait(60) == 0
    assert 0 < held(store) <= LIMIT * 1.2  # Each writer can be one entry past the limit.


def test_processes_that_compile_the_same_kernels_at_once():
    code = """
        import sys, tilewright
        from tests.small_models import X, Y, dense
        compile = tilewright.compile
        print("ready", flush=True)
        sys.stdin.read()
        assert (compile(dense(), log=False)(X) == Y).all()
    """
    release_together(processes := [start(code) for _ in range(2)])
    assert [process.wait(60) for process in processes] == [0, 0]
    store = kernel_store()
    assert store.entries()
    assert all(store.get(bytes.fromhex(path.name)) for path in store.folder.iterdir())


def test_the_limit_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    assert kernel_store().limit == 500_000_000
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "3")
    assert kernel_store().limit == 3_000_000
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    np.testing.assert_array_equal(tw.compile(dense())(X), Y)
    assert not kernel_store().folder.exists()


@pytest.mark.parametrize("value", ["-1", "2G", "1.5", "9" * 5000], ids=lambda value: value[:4])
def test_a_limit_that_is_no_number(monkeypatch, value):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", value)
    with pytest.raises(tw.OptionError, match="TILEWRIGHT_CACHE_MB is a whole number"):
        tw.compile(dense())
