"""Mapping a file that others may write into, as `cp` does, without wrong results or a crash.

A mapping shares its pages with all who map the file, but it also shows whatever is written there. So its reader looks
at the file's size and times before and after the work, and `monitor.ll` catches a read of pages that have been cut off.
Once the contents have changed, the old ones are gone, and all further work is refused.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, BinaryIO, TypeVar

import llvmlite.binding as llvm
import numpy as np

from tilewright.errors import TilewrightError
from tilewright.runtime import forks
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address

LARGEST_COPIED = 128 << 10  # Bytes. So small a file is not worth sharing, and its model is too quick to be watched.

_FSTAT = {"x86_64": 5, "aarch64": 80}  # The number of Linux's system call.
_LOST, _DETACHED = 0, 1

Result = TypeVar("Result")


def monitor_source(architecture: str) -> str:
    text = Path(__file__).with_name("monitor.ll").read_text(encoding="utf-8")
    return Template(text).substitute(FSTAT=_FSTAT[architecture])


class _Monitors:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, reloc="pic", codemodel="small")
        code = machine.emit_object(llvm.parse_assembly(monitor_source(platform.machine()), llvm.create_context()))
        library = Library([code], ["tw_monitor", "tw_unmonitor", "tw_stamp", "tw_detach", "tw_lose"])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # It holds a signal handler, and must never be unloaded.
        pointer, word = ctypes.c_void_p, ctypes.c_uint64
        self.monitor = ctypes.CFUNCTYPE(pointer, word, word, ctypes.c_int)(library["tw_monitor"])
        self.unmonitor, self.detach, self.lose = (
            ctypes.CFUNCTYPE(None, pointer)(library[f"tw_{name}"]) for name in ("unmonitor", "detach", "lose")
        )
        # This one keeps the GIL, since getting that back from a busy thread takes far longer than the call.
        self.stamp = ctypes.PYFUNCTYPE(word, pointer)(library["tw_stamp"])


_monitors = cache(_Monitors)


class MappedFile:
    """`contents` starts on a page. `error` makes what is raised once it no longer holds what it did."""

    def __init__(self, file: BinaryIO, error: Callable[[], TilewrightError]) -> None:
        self._error, self._lock, self._trusted = error, forks.Lock(), _DETACHED
        self._checksum: tuple[int, int] | None = None
        size = os.fstat(file.fileno()).st_size
        self.is_shared = size > LARGEST_COPIED and sys.platform == "linux" and platform.machine() in _FSTAT
        if not self.is_shared:
            pages = memoryview(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE))[:size]
            file.seek(0)
            self.contents = pages[: file.readinto(pages)].toreadonly()  # type: ignore[attr-defined]
            return
        self._native, mapping = _monitors(), mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        self.contents = memoryview(mapping)
        self._monitor = self._native.monitor(address(np.frombuffer(mapping, np.uint8)), size, os.dup(file.fileno()))
        if not self._monitor:
            raise MemoryError
        weakref.finalize(mapping, self._native.unmonitor, self._monitor).atexit = False
        self._trusted = self._native.stamp(self._monitor)

    def expect(self, start: int, crc: int) -> None:
        """With the CRC-32 of what is used, which lies from `start` on, a file that is only touched stays usable."""
        self._checksum = start, crc

    def check(self) -> int:
        """Raises unless the contents are as they were. If two calls give one number, they were so in between too."""
        if self.is_shared and self._native.stamp(self._monitor) != self._trusted:
            with self._lock:
                self._examine()
        return self._trusted >> 32

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        before = self.check()
        try:
            yield
        finally:
            if self.check() != before:
                raise self._error()

    def compute(self, function: Callable[[Any], Result], argument: Any, *, repeatable: bool) -> Result:
        """`unchanged` for a model's calls: it is quicker, and repeats a call during which the file was touched."""
        before = self.check()
        try:
            result = function(argument)
        finally:
            if (is_doubtful := self.check() != before) and not repeatable:
                self._native.lose(self._monitor)
                raise self._error()
        return self.compute(function, argument, repeatable=False) if is_doubtful else result

    def _examine(self) -> None:
        stamp = self._native.stamp(self._monitor)
        if stamp == self._trusted:
            return
        was_written = stamp >> 32 != self._trusted >> 32
        is_intact = stamp != _LOST and (self._matches() if self._checksum else not was_written)
        if is_intact and was_written:
            # A write may still be under way, and would leave no further trace.
            self._native.detach(self._monitor)
            is_intact, stamp = self._matches(), _DETACHED
        if not is_intact or self._native.stamp(self._monitor) == _LOST:
            self._native.lose(self._monitor)
            raise self._error()
        self._trusted = stamp

    def _matches(self) -> bool:
        return self._checksum is not None and zlib.crc32(self.contents[self._checksum[0] :]) == self._checksum[1]
