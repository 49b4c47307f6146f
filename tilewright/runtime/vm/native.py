"""Calling the native half of the runtime: its loop over the steps, and its threads."""

from __future__ import annotations

import copy
import ctypes
import itertools
import os
import weakref
from collections.abc import Sequence
from functools import cache

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.failures import Stray
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address, allocate

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_RESERVED = _INT(0)  # In files that are stored, any other value makes `tw_run` flush denormals.


class Support:
    """The native half of the runtime. ctypes releases the GIL for each of these calls."""

    def __init__(self, code: bytes) -> None:
        self._library = library = Library([code], ["tw_run", "tw_parallel_for", "tw_pool_start", "tw_pool_stop"])
        # Its arguments are ctypes values already, and declaring their types would only have them checked again.
        self.run = ctypes.CFUNCTYPE(_INT)(library["tw_run"])
        self.run.argtypes = None  # type: ignore[assignment]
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


class Plan:
    """Kernels in order, each with its arguments as (base, offset) pairs, in the form that `tw_run` reads."""

    def __init__(self, steps: Sequence[tuple[int, Sequence[tuple[int, int]]]]) -> None:
        words = [word for kernel, args in steps for word in (kernel, len(args), *itertools.chain(*args))]
        self.most_arguments = max((len(args) for _, args in steps), default=0)
        self._hold(np.array(words or [0], np.int64), len(steps))

    def with_table(self, table: Array, count: int) -> Plan:
        """For some of the same steps, with other offsets."""
        other = copy.copy(self)
        other._hold(table, count)
        return other

    def _hold(self, table: Array, count: int) -> None:
        self.table, self.count, self.for_call = table, count, (_POINTER(address(table)), _INT(count))


class Context:
    """All that one call writes to. A call has a context to itself, and calls that overlap have one each."""

    def __init__(
        self,
        support: Support,
        plan: Plan,
        *,
        ports: int,
        threads: int,
        arena: int = 0,
        scratch: int = 0,
        thread_scratch: int = 0,
    ) -> None:
        self._support, self._plan, self._threads = support, plan, threads
        self._pool: ThreadPool | None = None
        arena, scratch, thread_scratch = map(abi.aligned, (arena, scratch, thread_scratch))
        self._memory = allocate(arena + scratch + threads * thread_scratch)
        self.arena, self.scratch = self._memory[:arena], self._memory[arena : arena + scratch]
        self._record = (_INT * abi.CONTEXT_FIELDS)()
        self._arguments = (_INT * (plan.most_arguments + 1))()
        self.bases = (_INT * (abi.FIRST_PORT + ports))()
        self.bases_address = ctypes.addressof(self.bases)
        self.bases[abi.ARENA] = start = address(self._memory)
        self._record[abi.PARALLEL_FOR] = support.parallel_for
        self._record[abi.SCRATCH] = start + arena
        self._record[abi.THREAD_SCRATCH] = start + arena + scratch
        self._record[abi.THREAD_STRIDE] = thread_scratch

    @property
    def stray(self) -> Stray:
        """What the step that failed has reported, if it is one that does."""
        return Stray.of(np.resize(self.scratch[: abi.REPORT_BYTES], abi.REPORT_BYTES))

    def run(self, *, times: Array | None = None, part: Plan | None = None) -> int | None:
        """Run the plan, or a part of it. Returns the position of the step that failed, if one did.

        `times` receives the clock, in nanoseconds, before the first step and after each.
        """
        if self._threads > 1 and (self._pool is None or self._pool.pid != os.getpid()):
            self._pool = shared_pool(self._support, self._threads)
            self._record[abi.POOL] = self._pool.address
        clock = None if times is None else _POINTER(address(times))
        failed = self._support.run(
            self._record, *(part or self._plan).for_call, self.bases, self._arguments, _RESERVED, clock
        )
        return failed - 1 if failed else None
