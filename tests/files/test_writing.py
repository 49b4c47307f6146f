"""What replaces a file keeps its permissions, and a process that is ended leaves nothing half written."""

import os
import signal
import struct
import subprocess
import sys

import pytest

from tilewright.files import write_atomically


@pytest.fixture(params=["nameless", "named"])
def kind(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return request.param


def write(path):
    with write_atomically(path) as file:
        file.write(b"new")
        return os.fstat(file.fileno()).st_mode & 0o777


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664, 0o755])
def test_the_mode_is_kept(tmp_path, kind, mode):
    (path := tmp_path / "file").touch()
    usual = path.stat().st_mode
    path.chmod(mode)
    (tmp_path / "link").symlink_to(path)
    assert write(tmp_path / "link") == 0o600
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)
    write(tmp_path / "fresh")
    assert (tmp_path / "fresh").stat().st_mode == usual


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept_and_another_group_gains_nothing(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "fchown", lambda *arguments: None)
    write(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_access_control_list_is_kept(tmp_path):
    (path := tmp_path / "file").touch()
    # The owner and user 1234 may read, and the group may not, although the mode says that it may.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("needs a file system with access control lists")
    write(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


ENDED = """
import os, sys
from tilewright.files import write_together
kind, moment, number, *paths = sys.argv[1:]
end, replace = lambda: os.kill(os.getpid(), int(number)), os.replace
if kind == "named":
    del os.O_TMPFILE
if moment == "renaming":
    os.replace = lambda *names: end() or replace(*names)
with write_together(paths) as files:
    for file in files:
        file.write(b"new" * 10000)
    if moment == "writing":
        end()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize(
    ("moment", "number", "names", "left"),
    [
        ("writing", signal.SIGTERM, "ab", b"old"),
        ("writing", signal.SIGKILL, "ab", b"old"),
        ("renaming", signal.SIGTERM, "a", b"old"),
        ("renaming", signal.SIGTERM, "ab", b"new"),
    ],
)
def test_a_signal_leaves_the_old_files_or_the_new_ones(tmp_path, kind, moment, number, names, left):
    if (kind, number) == ("named", signal.SIGKILL):
        return
    paths = [tmp_path / name for name in names]
    for path in paths:
        path.write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", ENDED, kind, moment, str(int(number)), *paths], timeout=60)
    assert done.returncode == -number
    assert {path: path.read_bytes()[:3] for path in tmp_path.iterdir()} == dict.fromkeys(paths, left)


def test_a_programs_own_handler_stays_in_charge(tmp_path):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with write_atomically(tmp_path / "file"):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM] and (tmp_path / "file").exists()
