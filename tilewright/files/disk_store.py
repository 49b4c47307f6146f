"""A folder of entries by key, which keeps to a size by dropping those that were used longest ago.

It is a convenience, so it never fails: what cannot be read is missing, and what cannot be written is not kept.
It takes no locks either, so no process waits for another, and one that is killed leaves nothing to repair.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import FileError, OptionError
from tilewright.files import write_atomically

LIMIT_VARIABLE, DEFAULT_LIMIT_MB = "TILEWRIGHT_CACHE_MB", 500
BLOCK_BYTES = 4096  # A file is counted as whole blocks, which is what it takes of a disk.
SLACK = 0.1  # An eviction leaves this share of the limit free, and the next is due when that much has been written.

_DIGEST_BYTES = 32
_OWN_NAME = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]+\.partial")  # An entry, or what a killed writer has left of one.


def configured_limit() -> int:
    """Of the code cache, in bytes."""
    megabytes = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch("[0-9]{1,12}", megabytes):
        raise OptionError(f"{LIMIT_VARIABLE} is a whole number of megabytes, or 0 for no cache; not {megabytes!r}")
    return int(megabytes) * 10**6


class Entry(NamedTuple):
    last_used: int
    nbytes: int
    path: str


@dataclass(frozen=True)
class DiskStore:
    """Keys are SHA-256 digests."""

    folder: Path
    limit: int  # In bytes. With 0, the folder is neither read nor written.

    def get(self, key: bytes) -> bytes | None:
        path = self.path(key)
        try:
            entry = path.read_bytes() if self.limit and path.is_file() else b""
        except OSError:
            return None
        checksum, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if checksum != _checksum(key, contents):
            return None
        with suppress(OSError):
            os.utime(path)  # Many file systems keep no time of access.
        return contents

    def path(self, key: bytes) -> Path:
        """This does not count as a use, since a new time would make whoever has mapped the file take it for changed."""
        return self.folder / key.hex()

    def put(self, key: bytes, contents: bytes) -> None:
        def write(path: Path) -> None:
            with write_atomically(path, durable=False) as file:
                file.write(entry)

        if _on_disk(len(entry := _checksum(key, contents) + contents)) <= self._kept_bytes:
            self.put_file(key, write)

    def put_file(self, key: bytes, write: Callable[[Path], None]) -> None:
        """For a format that is written atomically, and has checksums of its own."""
        with suppress(OSError, FileError):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not (path := self.path(key)).is_file():
                path.unlink(missing_ok=True)  # Writing to a pipe would wait for a reader.
            write(path)
            if self._is_eviction_due(_on_disk(path.stat().st_size)):
                self._evict()

    def entries(self) -> list[Entry]:
        found = []
        with suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with suppress(OSError):  # Another process may just have evicted it.
                    if _OWN_NAME.fullmatch(file.name) and file.is_file():
                        status = file.stat()
                        found.append(Entry(status.st_mtime_ns, _on_disk(status.st_size), file.path))
        return found

    @property
    def _kept_bytes(self) -> float:
        return self.limit * (1 - SLACK)

    def _is_eviction_due(self, written: int) -> bool:
        """Listing the folder is slow, so a tally has a byte for each block written since the last eviction.

        Appending is atomic, which lets processes share the tally. It starts with the limit that it is good for.
        """
        heading = b"%d\n" % self.limit
        with suppress(OSError), open(self.folder.with_suffix(".tally"), "a+b", buffering=0) as tally:
            tally.write(b"." * (written // BLOCK_BYTES))
            total = (tally.tell() - len(heading)) * BLOCK_BYTES
            if os.pread(tally.fileno(), len(heading), 0) == heading and total <= self.limit * SLACK:
                return False
            tally.truncate(0)
            tally.write(heading)
        return True

    def _evict(self) -> None:
        held = 0
        for entry in sorted(self.entries(), reverse=True):
            held += entry.nbytes
            if held > self._kept_bytes:
                with suppress(OSError):
                    os.unlink(entry.path)


def _checksum(key: bytes, contents: bytes) -> bytes:
    """With the key in it, an entry under the wrong name counts as damaged."""
    return hashlib.sha256(key + contents).digest()


def _on_disk(nbytes: int) -> int:
    return max(1, -(-nbytes // BLOCK_BYTES)) * BLOCK_BYTES
