"""Locks that survive `fork`.

A child has only the thread that forked, so a lock that another thread held stays locked for good. That goes for the
locks inside LLVM and Python too, which is why a fork first lets the other threads finish what they do under ours.
"""

from __future__ import annotations

# This and `logging`, which it imports, take locks of their own before a fork, and compiling needs those to finish.
# Hooks that were registered earlier run later, so importing it first makes a fork take them after ours.
import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
import weakref

from llvmlite.binding import ffi

# A thread that holds a lock may be waiting for the one that forks, so that one does not wait for ever.
PATIENCE_SECONDS = 30.0

_locks: weakref.WeakValueDictionary[int, Lock] = weakref.WeakValueDictionary()
_forking = threading.local()


class Lock:
    """Re-entrant, and free in a forked child unless the thread that forked holds it."""

    def __init__(self) -> None:
        self.plain = threading.RLock()
        _locks[id(self)] = self

    def __enter__(self) -> None:
        self.plain.acquire()

    def __exit__(self, *exception: object) -> None:
        self.plain.release()


def _all_locks() -> list[Lock]:
    # `valuerefs` copies in one step, whereas iterating fails if another thread makes a lock meanwhile.
    return [lock for reference in _locks.valuerefs() if (lock := reference()) is not None]


def _take_locks() -> None:
    _forking.held = held = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    for lock in _all_locks():
        if lock.plain.acquire(timeout=max(0, deadline - time.monotonic())):
            held.append(lock.plain)
    # llvmlite holds this around every call of LLVM, and offers no public way to take it.
    (llvm_lock := ffi.lib._lock._lock).acquire()
    held.append(llvm_lock)


def _release_locks() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


def _free_locks() -> None:
    _release_locks()
    for lock in _all_locks():
        if lock.plain.acquire(blocking=False):
            lock.plain.release()
        else:
            lock.plain = threading.RLock()


os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_free_locks)
