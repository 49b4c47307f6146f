"""Memory for native code."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError

HUGE_PAGE = 2 << 20
ARRAY_DATA = object.__basicsize__  # NumPy's C interface fixes the pointer as an array's first field.
_SMALL = 1 << 16
_ALIGNMENT = 128


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, aligned to a pair of cache lines. A large block asks for huge pages, which spare the TLB."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE // 2 else _ALIGNMENT
    try:
        if nbytes < _SMALL:
            block = np.zeros(nbytes + alignment, np.uint8)
        else:
            pages = mmap.mmap(-1, nbytes + 2 * alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
    except (MemoryError, OSError, OverflowError):
        raise ExecutionError(f"out of memory: cannot allocate {nbytes:,} bytes") from None
    start = -address(block) % alignment
    # An empty slice would point at the start of the block.
    return block[start : start + max(nbytes, 1)]


def address(array: Array) -> int:
    """Asking NumPy for it takes twenty times as long."""
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA).value


def view(start: int, nbytes: int) -> Array:
    """Of memory that something else keeps alive."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(start)), np.uint8)
