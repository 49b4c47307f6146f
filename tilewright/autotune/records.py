"""Choosing each kernel's schedule: the best record that still fits, or else the rules' default."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.errors import OptionError, TilewrightError
from tilewright.files import default_log
from tilewright.relay_like.planning.kernels import Task
from tilewright.relay_like.planning.precision import EXACT
from tilewright.schedule.sampling import following
from tilewright.schedule.trace import decisions
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered, Rule, default_schedule, lower_task, recorded_schedule, sample_schedule
from tilewright.tuning_logs import Mixture, Trial, TuningLog, shipped


def log_path(log: Any) -> Path | None:
    """Where the `log` option points. None is the user's default log, and False is no log."""
    if log is False:
        return None
    if log is None or log is True:
        return default_log()
    if not isinstance(log, str | os.PathLike):
        raise OptionError(f"log is a path, None for the default log, or False for none, not {log!r}")
    return Path(log)


def decisions_key(target: Target, precision: str) -> str:
    """What pays in one arithmetic need not in another."""
    return target.key if precision == EXACT else f"{target.key},precision={precision}"


@dataclass(frozen=True)
class Choice:
    kernel: Lowered
    record: Trial | None
    miss: str = ""  # Why no record was used, if one could have been.

    @property
    def is_miss(self) -> bool:
        task = self.kernel.task
        return self.record is None and task.is_tunable and bool(self.miss or not task.own_rule)


class Records:
    """The winners in the user's log, and behind them those that ship with the package."""

    def __init__(
        self,
        target: Target,
        log: TuningLog | None,
        *,
        use_shipped: bool,
        absence: str = "",
        own_rules: Mapping[str, Rule] | None = None,
    ) -> None:
        """`own_rules` are users' functions, by the keys of the tasks that they schedule."""
        self._target, self._log, self._use_shipped, self._absence = target, log, use_shipped, absence
        self._own_rules = own_rules or {}
        self.pinned: Mapping[str, Trial] = {}  # By key: the schedules that a mixture's error was measured with.

    def decisions(self, key: str) -> dict[str, Any]:
        """Those about graphs that stand under a `decisions_key`, by name."""
        standing = self._log.decisions(key, standing=True) if self._log else []
        return {each.name: json.loads(each.value) for each in standing}

    def mixtures(self, model: str, budget: float) -> list[Mixture]:
        """Those of a model whose confirmed error is within the budget, the fastest first."""
        found = self._log.mixtures(model, self._target.key) if self._log else []
        return [each for each in found if each.confirmed and each.error <= budget]

    def winners(self, task: Task) -> list[Trial]:
        if task.key in self.pinned:
            return [self.pinned[task.key]]
        target, own = self._target.for_task(task), []
        if self._log:
            own = self._log.winners(task.key, target.key)
            for key in filter(target.is_like, () if own else self._log.targets(task.key)):
                own += self._log.winners(task.key, key)
        return own + (shipped.winners(task.key, target.key) if self._use_shipped else [])

    def choose(self, task: Task) -> Choice:
        target, stale = self._target.for_task(task), ""
        if task.own_rule:
            return self._choose_own(task, target, next(iter(self.winners(task)), None))
        for record in self.winners(task):
            try:
                schedule = recorded_schedule(task, target, record.rule, record.trace)
                target.check_fits(kernel := lower_task(task, schedule, target))
                return Choice(kernel, replace(record, trace=schedule.trace))
            except TilewrightError as error:
                stale = f"its record, made by {record.rule}, no longer fits: {error}"
                warnings.warn(f"{task.name}: skipped a stale tuning record; {stale}", stacklevel=2)
        return replace(self.default(task), miss=stale) if stale else self.default(task)

    def default(self, task: Task) -> Choice:
        """As if the log had no winner."""
        target = self._target.for_task(task)
        if task.own_rule:
            return self._choose_own(task, target, None)
        return Choice(lower_task(task, default_schedule(task, target), target), None, self._miss(task))

    def _choose_own(self, task: Task, target: Target, record: Trial | None) -> Choice:
        """The function runs again with the record's decisions, so the schedule is always one that it makes now."""
        sampler = following(decisions(record.trace) if record else {})
        schedule = sample_schedule(task, self._own_rules[task.key], sampler)
        target.check_fits(kernel := lower_task(task, schedule, target))
        if record:
            return Choice(kernel, replace(record, trace=schedule.trace))
        samples = any(len(decision.options) > 1 for decision in schedule.decisions)
        return Choice(kernel, None, self._miss(task) if samples else "")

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
def open_records(
    log: Any, target: Target, own_rules: Mapping[str, Rule] | None = None, *, warns: bool = True
) -> Iterator[Records]:
    path, records = log_path(log), partial(Records, target, own_rules=own_rules)
    if path is None:
        yield records(None, use_shipped=False, absence="the log is switched off")
    elif not os.path.lexists(path):
        if warns and log not in (None, True):
            warnings.warn(f"the tuning log {path} does not exist, so none of its records are used", stacklevel=2)
        yield records(None, use_shipped=True, absence=f"there is no log at {path}")
    else:
        with TuningLog.open(path, write=False) as opened:
            yield records(opened, use_shipped=True)
