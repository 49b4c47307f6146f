"""The CPU quota that Linux's control groups set for this process, as containers and systemd do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def cpu_quota() -> float | None:
    """In cores: the least of those of the process's group and the groups above it. None if there is none."""
    try:
        memberships, mounts = (os.fsdecode((PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return None
    return min(filter(None, map(_quota_of, _groups(memberships, mounts))), default=None)


def _groups(memberships: str, mounts: str) -> Iterator[Path]:
    """The folders of those groups, as far up as they are mounted."""
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)$", memberships, re.M):
        # Version 2 has one hierarchy, which names no controllers. Version 1 has one for each set of them.
        if controllers and "cpu" not in controllers.split(","):
            continue
        for top, folder in _mounts(mounts, version=1 if controllers else 2):
            # A container often sees only its own part of the hierarchy, which then starts at `top`.
            if PurePosixPath(group).is_relative_to(top):
                below = PurePosixPath(group).relative_to(top)
                if ".." not in below.parts:
                    yield from (Path(folder, each) for each in (below, *below.parents))


def _mounts(mounts: str, version: int) -> Iterator[tuple[str, str]]:
    """For each mount of the hierarchy that limits the CPU: the group at its top, and where that is mounted."""
    for top, folder, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", mounts, re.M):
        if kind == "cgroup2" if version == 2 else "cpu" in options.split(","):
            yield _unescaped(top), _unescaped(folder)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _quota_of(group: Path) -> float | None:
    """No limit is spelled `max` in version 2, and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (group / name).read_bytes().split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return quota / period
    return None
