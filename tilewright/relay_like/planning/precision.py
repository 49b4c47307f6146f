"""Allowing kernels narrower arithmetic for their products. Whether one takes it is a decision of its schedule."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache

from tilewright.errors import OptionError
from tilewright.relay_like.patterns import reuses_elements
from tilewright.relay_like.planning.kernels import KernelGraph, Task
from tilewright.schedule.narrowing import NARROW, find_narrowable
from tilewright.te.tensor import ComputeOp, operations

EXACT = "float32"
_NOTE = "precision"


def check_precision(precision: object) -> str:
    if not isinstance(precision, str) or precision not in (EXACT, *NARROW):
        raise OptionError(f"precision is one of {', '.join((EXACT, *NARROW))}, not {precision!r}")
    return precision


def with_precision(graph: KernelGraph, precision: str, chosen: Mapping[str, str] | None = None) -> KernelGraph:
    """`chosen` has another for some of the `kernel_keys`.

    The note is a part of a task's key, so that no record of it is ever replayed for a model that did not ask.
    """
    if precision == EXACT and not chosen:
        return graph

    @cache
    def allowing(task: Task, dtype: str) -> Task:
        return replace(task, notes=(*task.notes, (_NOTE, dtype))) if dtype != EXACT and _has_product(task) else task

    dtypes = ((chosen or {}).get(key, precision) for key in kernel_keys(graph))
    return replace(
        graph, calls=tuple(replace(x, task=allowing(x.task, dtype)) for x, dtype in zip(graph.calls, dtypes))
    )


def kernel_keys(graph: KernelGraph) -> list[str]:
    """For each call, its task's key. Shape buckets share their weights, and so all take that of the first."""
    first: dict[Hashable, str] = {}
    return [first.setdefault(call.outputs, call.task.key) for call in graph.calls]


def allowed_precision(notes: Mapping[str, Hashable]) -> str:
    return str(notes.get(_NOTE, EXACT))


def _has_product(task: Task) -> bool:
    ops = operations(tensor.op for tensor in task.outputs)
    return any(isinstance(op, ComputeOp) and reuses_elements(op) and find_narrowable(op) for op in ops)
