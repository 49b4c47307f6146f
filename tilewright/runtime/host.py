"""The machine that this process runs on."""

from __future__ import annotations

import math
import operator
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import llvmlite.binding as llvm

from tilewright.errors import OptionError
from tilewright.runtime.cgroups import cpu_quota
from tilewright.runtime.instruction_sets import arm_features

MAX_THREADS = 1024

Result = TypeVar("Result")


@dataclass(frozen=True)
class HostCpu:
    name: str
    triple: str
    features: frozenset[str]
    missing: frozenset[str]


@cache
def host_cpu() -> HostCpu:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system, and then goes by the chip's name.
        features = {}
    triple = llvm.get_process_triple()
    if triple.startswith("aarch64") and "linux" in triple:
        features |= arm_features()
    present = frozenset(name for name, has in features.items() if has)
    return HostCpu(llvm.get_host_cpu_name(), triple, present, frozenset(features) - present)


def allowed_cores() -> int:
    """Those in the calling thread's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The cores that the affinity mask and the container's CPU quota leave to this process."""
    cores = allowed_cores()
    return min(cores, math.ceil(cpu_quota() or cores))


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads is a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return operator.index(threads)


def repeat_for(seconds: float, function: Callable[[], Result], at_least: int = 1) -> list[Result]:
    """The results of as many calls as fit in that time."""
    results, deadline = list[Result](), time.perf_counter() + seconds
    while len(results) < at_least or time.perf_counter() < deadline:
        results.append(function())
    return results
