"""The `schedules` option: a user's functions, which schedule some of a model's kernels in place of the rules."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

from tilewright.errors import OptionError, ScheduleError
from tilewright.plugins import describe_failure, python_files, run_file
from tilewright.relay_like.planning.kernel_names import check_one_kernel, find_kernels, kernels_called
from tilewright.relay_like.planning.kernels import KernelGraph, Task
from tilewright.schedule import Schedule
from tilewright.targets.lowered import Rule, sample_schedule

_FORM = "maps the names of kernels to functions of a schedule"


def read_schedules(given: Any) -> dict[str, Rule]:
    """From such a mapping, or from Python files that each have one as `SCHEDULES`."""
    if isinstance(given, Mapping):
        return _checked(given, "schedules")
    found: dict[str, Rule] = {}
    for path in python_files(given, f"schedules {_FORM}, or lists Python files"):
        theirs = getattr(run_file(path, "the file of schedules"), "SCHEDULES", None)
        functions = _checked(theirs, f"SCHEDULES in {os.fspath(path)}")
        if twice := found.keys() & functions.keys():
            raise OptionError(f"two files have a schedule for {min(twice)!r}")
        found |= functions
    return found


def _checked(functions: Any, what: str) -> dict[str, Rule]:
    if not (isinstance(functions, Mapping) and all(isinstance(k, str) and callable(f) for k, f in functions.items())):
        raise OptionError(f"{what} must be a dict that {_FORM}, not {functions!r}")
    return dict(functions)


def match_schedules(graph: KernelGraph, functions: Mapping[str, Rule], *, whole: bool) -> dict[str, Rule]:
    """The functions by the keys of their tasks. If the graph is not the `whole` model, a name may be another's."""
    names: dict[str, str] = {}
    for name in functions:
        tasks = (find_kernels if whole else kernels_called)(graph, name)
        check_one_kernel(name, tasks, all_buckets=True)
        for key, task in tasks.items():
            if names.setdefault(key, name) != name:
                raise OptionError(f"{names[key]!r} and {name!r} are both the kernel {task.name}; give it one schedule")
    return {key: functions[name] for key, name in names.items()}


def with_own_rules(graph: KernelGraph, functions: Mapping[str, Rule]) -> tuple[KernelGraph, dict[str, Rule]]:
    """Each function's kernel becomes a task of its own, so that its records and those of the rules never mix.

    Returns that graph, and the functions by the new keys.
    """
    rules = {key: explaining(function, graph.tasks[key]) for key, function in functions.items()}
    digests = {key: _digest(sample_schedule(graph.tasks[key], rule)) for key, rule in rules.items()}
    tasks = {t: replace(t, own_rule=digests[t.key]) for call in graph.calls if (t := call.task).key in rules}
    return graph.with_tasks(tasks), {new.key: rules[old.key] for old, new in tasks.items()}


def explaining(function: Rule, task: Task) -> Rule:
    @wraps(function)
    def rule(schedule: Schedule) -> None:
        try:
            function(schedule)
        except Exception as error:
            raise ScheduleError(f"the schedule for {task.name} failed with {describe_failure(error)}") from error

    return rule


def _digest(schedule: Schedule) -> str:
    """It changes with nearly every edit to the function that made the schedule, and so retires that one's records."""
    options = [decision.options for decision in schedule.decisions]
    return hashlib.sha256(f"{schedule.trace}{options}".encode()).hexdigest()[:16]
