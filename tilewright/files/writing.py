"""Every output is written here: whole or not at all, and never over what `destinations.py` protects."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from tilewright.files.destinations import cannot_write, check_destination, is_stream
from tilewright.files.jobs import PathLike, current_job
from tilewright.files.signals import uninterrupted, unwinding_on_termination

_DESCRIPTORS = "/proc/self/fd"
_ACL = "system.posix_acl_access"


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once the block has ended without an error.

    `durable` also waits for the disk, so that a power cut leaves the old file or the new one.
    """
    with write_together([path], durable=durable) as [file]:
        yield file


@contextmanager
def write_together(paths: Sequence[PathLike], *, durable: bool = True) -> Iterator[list[BinaryIO]]:
    """As `write_atomically`, and no file is replaced until all are written."""
    try:
        with unwinding_on_termination(), ExitStack() as stack:
            drafts = [stack.enter_context(closing(_Draft(path))) for path in paths]
            yield [draft.open() for draft in drafts]
            for draft in drafts:
                draft.finish(durable=durable)
            current_job().check_inputs()
            with uninterrupted() if drafts[1:] else nullcontext():
                for draft in drafts:
                    draft.publish()
    except OSError as error:
        raise cannot_write(os.path.commonpath(paths) if paths[1:] else paths[0], error) from error


class _Draft:
    """A file that is being written. Where the system allows it has no name, so that even `kill -9` leaves nothing."""

    def __init__(self, path: PathLike) -> None:
        check_destination(path)
        self._is_stream = is_stream(Path(path))
        self._target = Path(path if self._is_stream else os.path.realpath(path))
        self._partial = self._target.parent / f".{secrets.token_hex(8)}.partial"
        self._files = ExitStack()
        self._is_nameless = False

    def open(self) -> BinaryIO:
        place = self._target if self._is_stream else self._create()
        self._file = self._files.enter_context(open(place, "wb"))  # noqa: SIM115
        return self._file

    def finish(self, *, durable: bool) -> None:
        self._file.flush()
        if not self._is_stream:
            with suppress(FileNotFoundError):
                _inherit_access(self._file.fileno(), self._target)
            if durable:
                os.fsync(self._file.fileno())

    def publish(self) -> None:
        if self._is_stream:
            return
        if self._is_nameless:
            # A link cannot replace a file, so that takes a name of its own first.
            with suppress(FileExistsError):
                return self._link(self._target)
            self._link(self._partial)
        os.replace(self._partial, self._target)

    def close(self) -> None:
        with suppress(OSError):
            self._partial.unlink()
        with suppress(OSError):
            self._files.close()

    def _create(self) -> int:
        mode = 0o600 if self._target.exists() else 0o666
        if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
            with suppress(OSError):
                descriptor = os.open(self._target.parent, os.O_WRONLY | os.O_TMPFILE, mode)
                self._is_nameless = True
                return descriptor
        return os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def _link(self, name: Path) -> None:
        # The descriptor is ignored for an absolute path. Given one, Python calls linkat, which follows the link.
        os.link(f"{_DESCRIPTORS}/{self._file.fileno()}", name, src_dir_fd=self._file.fileno())


def _inherit_access(descriptor: int, old: Path) -> None:
    """The owner, group, access control list and mode, as far as this user may set them, and never more than those."""
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, *owner)
    mode = status.st_mode & 0o777
    if os.fstat(descriptor).st_gid != status.st_gid:
        mode &= 0o707 | (mode & 0o007) << 3  # Another group gets only what everybody had.
    if hasattr(os, "setxattr"):
        with suppress(OSError):
            os.removexattr(descriptor, _ACL)  # The folder may have handed one down.
        with suppress(OSError):
            os.setxattr(descriptor, _ACL, os.getxattr(old, _ACL))
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)
