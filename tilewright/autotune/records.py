"""Choosing each kernel's schedule: the best record that still fits, or else the rules' default."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.errors import OptionError, TilewrightError
from tilewright.files import default_log
from tilewright.relay_like.planning.kernels import Task
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered, default_schedule, lower_task, recorded_schedule
from tilewright.tuning_logs import Trial, TuningLog, shipped


def log_path(log: Any) -> Path | None:
    """Where the `log` option points. None is the user's default log, and False is no log."""
    if log is False:
        return None
    if log is None or log is True:
        return default_log()
    if not isinstance(log, str | os.PathLike):
        raise OptionError(f"log is a path, None for the default log, or False for none, not {log!r}")
    return Path(log)


@dataclass(frozen=True)
class Choice:
    kernel: Lowered
    record: Trial | None
    miss: str = ""  # Why no record was used.


class Records:
    """The winners in the user's log, and behind them those that ship with the package."""

    def __init__(self, target: Target, log: TuningLog | None, *, use_shipped: bool, absence: str = "") -> None:
        self._target, self._log, self._use_shipped, self._absence = target, log, use_shipped, absence

    def winners(self, task: Task) -> list[Trial]:
        target, own = self._target.for_task(task), []
        if self._log:
            own = self._log.winners(task.key, target.key)
            for key in filter(target.is_like, () if own else self._log.targets(task.key)):
                own += self._log.winners(task.key, key)
        return own + (shipped.winners(task.key, target.key) if self._use_shipped else [])

    def choose(self, task: Task) -> Choice:
        target, stale = self._target.for_task(task), ""
        for record in self.winners(task):
            try:
                schedule = recorded_schedule(task, target, record.rule, record.trace)
                target.check_fits(kernel := lower_task(task, schedule, target))
                return Choice(kernel, replace(record, trace=schedule.trace))
            except TilewrightError as error:
                stale = f"its record, made by {record.rule}, no longer fits: {error}"
                warnings.warn(f"{task.name}: skipped a stale tuning record; {stale}", stacklevel=2)
        return Choice(lower_task(task, default_schedule(task, target), target), None, stale or self._miss(task))

    def _miss(self, task: Task) -> str:
        if self._log is None:
            return self._absence
        targets, key = self._log.targets(task.key), self._target.for_task(task).key
        if key in targets:
            return "it has trials, but none became a checked winner"
        if targets:
            return f"it was tuned for {'; '.join(targets[:3])}, not for {key}"
        return "the log has no trials of it"


@contextmanager
def open_records(log: Any, target: Target) -> Iterator[Records]:
    path = log_path(log)
    if path is None:
        yield Records(target, None, use_shipped=False, absence="the log is switched off")
    elif not os.path.lexists(path):
        if log not in (None, True):
            warnings.warn(f"the tuning log {path} does not exist, so none of its records are used", stacklevel=2)
        yield Records(target, None, use_shipped=True, absence=f"there is no log at {path}")
    else:
        with TuningLog.open(path, write=False) as opened:
            yield Records(target, opened, use_shipped=True)
