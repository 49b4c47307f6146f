"""Calling the native half of the runtime: its interpreter, and its threads."""

from __future__ import annotations

import ctypes
import os
import weakref
from functools import cache

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address, allocate
from tilewright.runtime.vm.support import INTERPRET, SYMBOLS

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64


class Support:
    """The native half of the runtime. ctypes releases the GIL for each of these calls."""

    def __init__(self, code: bytes) -> None:
        self._library = library = Library([code], SYMBOLS)
        # Its arguments are ctypes values already, and declaring their types would only have them checked again.
        self.interpret = ctypes.CFUNCTYPE(_INT)(library[INTERPRET])
        self.interpret.argtypes = None  # type: ignore[assignment]
        self.start_pool = ctypes.CFUNCTYPE(None, _POINTER, _INT)(library["tw_pool_start"])
        self.stop_pool = ctypes.CFUNCTYPE(None, _POINTER)(library["tw_pool_stop"])
        self.parallel_for = library["tw_parallel_for"]
        # A daemon thread may still be inside a model at exit, so this small piece of code is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))


@cache
def load_support(code: bytes) -> Support:
    return Support(code)


class ThreadPool:
    """Native worker threads. They end when this is dropped."""

    def __init__(self, support: Support, threads: int) -> None:
        memory = allocate(abi.POOL_BYTES + threads * abi.POOL_BYTES_PER_THREAD)
        self.address, self.pid = address(memory), os.getpid()
        support.start_pool(self.address, threads)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # Only `_stop_pool` may free it.
        # Once Python is exiting the workers are left to the system, since a daemon thread may still be in a model.
        weakref.finalize(self, _stop_pool, support, memory, self.pid).atexit = False


def _stop_pool(support: Support, memory: Array, pid: int) -> None:
    if pid == os.getpid():  # A forked child has the pool's memory, but not its threads.
        support.stop_pool(address(memory))
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(memory))


_pools: weakref.WeakValueDictionary[tuple[Support, int, int], ThreadPool] = weakref.WeakValueDictionary()


def shared_pool(support: Support, threads: int) -> ThreadPool:
    """Models that run one after another share their workers, so that idle ones never spin against busy ones."""
    key = support, threads, os.getpid()
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(support, threads))
