"""Git LFS pointers: the small text files that a clone has in place of the large ones that were not fetched."""

from collections.abc import Callable


def refuse_lfs_pointer(start: bytes, error: Callable[[str], Exception]) -> None:
    """Raise `error` if a file that starts so is a pointer."""
    if start.startswith(b"version https://git-lfs"):
        raise error("this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
