"""The records that ship with the package: the winning schedules of common kernels, as gzipped JSON.

Where the task and the target match, `compile` uses one as it stands. Elsewhere they seed the tuner.
`benchmarks/train_starting_model.py` writes them.
"""

from __future__ import annotations

import gzip
import json
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.tuning_logs.records import TaskInfo, Trial

PATH = Path(__file__).with_name("shipped.json.gz")


def winners(task: str, target: str) -> list[Trial]:
    return [_trial(entry) for entry in _by_task().get(task, []) if entry["target"] == target]


def records() -> list[tuple[TaskInfo, Trial]]:
    return [(TaskInfo(e["task"], e["name"], "", e["flops"], tuple(e["descriptor"])), _trial(e)) for e in entries()]


@cache
def entries() -> list[dict[str, Any]]:
    return list(json.loads(gzip.decompress(PATH.read_bytes())))


@cache
def _by_task() -> dict[str, list[dict[str, Any]]]:
    grouped: dict[str, list[dict[str, Any]]] = {}
    for entry in entries():
        grouped.setdefault(entry["task"], []).append(entry)
    return grouped


def _trial(entry: dict[str, Any]) -> Trial:
    return Trial(entry["task"], entry["target"], entry["rule"], entry["trace"], "ok", entry["seconds"], winner=True)
