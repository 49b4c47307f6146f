"""The machine that this process runs on."""

from __future__ import annotations

import math
import operator
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import OptionError

MAX_THREADS = 1024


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
    present = frozenset(name for name, has in features.items() if has)
    return HostCpu(llvm.get_host_cpu_name(), llvm.get_process_triple(), present, frozenset(features) - present)


def usable_cores() -> int:
    """The cores that the affinity mask and the container's CPU quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads is a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return operator.index(threads)
