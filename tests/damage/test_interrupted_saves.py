"""A save that cannot finish leaves the old file whole."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import tilewright as tw
from tests.small_models import dense, square
from tilewright.relay_like import save_text

# The system takes only the first bytes of any file, as a disk does that fills up. At that byte it also sends a signal,
# which Python ignores, and which otherwise kills the process on the spot.
SAVE = """
import resource, signal, sys
import tilewright as tw
model = tw.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[4]))
try:
    model.save(sys.argv[2])
except tw.FileError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "models" / "m.twm").parent.mkdir()
    tw.compile(square(2)).save(path)
    return path


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_in_the_middle_of_a_save(tmp_path, old, killed):
    tw.compile(dense()).save(new := tmp_path / "new.twm")
    before = old.read_bytes()
    for limit in (5000, new.stat().st_size - 1):
        command = [sys.executable, "-B", "-c", SAVE, new, old, str(limit), "SIG_DFL" if killed else "SIG_IGN"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert old.read_bytes() == before
        if killed:
            assert done.returncode == -signal.SIGXFSZ
        else:
            assert done.stderr.startswith(f"cannot write {old}: ")
        assert os.listdir(old.parent) == [old.name]
    tw.load(new).save(old)
    assert old.read_bytes() == new.read_bytes()


@pytest.mark.parametrize("save", [lambda path: tw.load(path).save(path), lambda path: save_text(dense(), path)])
def test_a_disk_that_is_found_to_be_full_only_when_it_is_flushed(old, monkeypatch, save):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = old.read_bytes(), old.stat().st_ino
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tw.FileError, match=r"cannot write .*m\.twm: No space left"):
        save(old)
    assert (old.read_bytes(), old.stat().st_ino) == before and os.listdir(old.parent) == [old.name]
