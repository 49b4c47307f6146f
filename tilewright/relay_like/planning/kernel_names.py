"""The names by which profiles show a model's kernels, and by which users pick one."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from tilewright.errors import OptionError
from tilewright.relay_like.planning.kernels import KernelGraph, Task

MAX_LISTED = 8


def with_unique_names(graph: KernelGraph) -> KernelGraph:
    """Equal tasks get one name. Others that would share it are numbered in the graph's order: `add_4x4`, `add_4x4.2`.

    The shape buckets of a kernel have its name, and then their own: `matmul_Nx64@16`.
    """
    names: dict[str, str] = {}
    namesakes: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)
    for call in graph.calls:
        if (task := call.task).key not in names:
            numbers = namesakes[task.name]
            number = numbers.setdefault(call.outputs if task.bucket else task.key, len(numbers) + 1)
            names[task.key] = task.name + f".{number}" * (number > 1) + f"@{task.bucket}" * bool(task.bucket)
    tasks = dict.fromkeys(call.task for call in graph.calls)
    return graph.with_tasks({t: replace(t, name=names[t.key]) for t in tasks if t.name != names[t.key]})


def kernels_called(graph: KernelGraph, name: str) -> Mapping[str, Task]:
    """By key: the task of this name, or the buckets of the kernel of this name, or those that compute this node."""
    named = {key: task for key, task in graph.tasks.items() if name in (task.name, _without_bucket(task))}
    return named or {call.task.key: call.task for call in graph.calls if name in call.sources}


def find_kernels(graph: KernelGraph, name: str) -> Mapping[str, Task]:
    """As `kernels_called`, but there must be some."""
    if found := kernels_called(graph, name):
        return found
    known = dict.fromkeys(each for call in graph.calls for each in (call.task.name, *call.sources))
    nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, n=3, cutoff=0))) or "none"
    raise OptionError(
        f"the model has no kernel or node called {name!r}; the nearest names are {nearest}.\n"
        "  `tilewright profile` lists the kernels. Their names depend on the shapes, the target and the level."
    )


def check_one_kernel(name: str, tasks: Mapping[str, Task], *, all_buckets: bool) -> None:
    if len({_without_bucket(task) if all_buckets else task.name for task in tasks.values()}) > 1:
        names = [task.name for task in tasks.values()]
        more = f" and {len(names) - MAX_LISTED} more" * (len(names) > MAX_LISTED)
        raise OptionError(f"{name!r} stands for several kernels; name one of {', '.join(names[:MAX_LISTED])}{more}")


def _without_bucket(task: Task) -> str:
    return task.name.rpartition("@")[0] if task.bucket else task.name
