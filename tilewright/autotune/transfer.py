"""Starting a new task from what won on the tasks most like it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.relay_like.patterns import reduced_reads, slides
from tilewright.relay_like.planning.kernels import Task
from tilewright.schedule import trace
from tilewright.te.tensor import ComputeOp, operations
from tilewright.tuning_logs import TaskInfo, Trial

NEIGHBOURS = 4
_KIND = 8  # Weighs what kind of kernel a task is against its sizes, which count in powers of two.


def describe(task: Task) -> TaskInfo:
    """The task as the log knows it. Similar tasks have descriptors that lie close together."""
    ops = [op for op in operations(tensor.op for tensor in task.outputs) if isinstance(op, ComputeOp)]
    flops = sum(_points(op) * (2 if len(reduced_reads(op)) > 1 else 1) for op in ops)
    descriptor = [0.0] * 9
    if ops:
        main = max(reversed(ops), key=_points)
        reads = reduced_reads(main)
        # The axes that each operand moves with, apart from those that all do, are the two sides of a product.
        shared = [axis for axis in main.axis if all(axis.var in read.free for read in reads)]
        sides = [[a for a in main.axis if a.var in read.free and a not in shared] for read in reads[:2]] + [[], []]
        groups = [shared, sides[0], sides[1], main.reduce_axis, main.axis[-1:]]
        kinds = [min(len(reads), 2), any(any(slides(main, read)) for read in reads), min(len(ops), 4) / 4]
        sizes = [math.log2(max(math.prod(axis.extent.typical for axis in group), 1)) for group in groups]
        constant = any(getattr(tensor.op, "constant", False) for tensor in main.inputs)
        descriptor = [*(float(_KIND * kind) for kind in kinds), *sizes, 2.0 * constant]
    return TaskInfo(
        task.key, task.name[:1000], task.text[:100_000], min(flops, 2**62), tuple(round(x, 3) for x in descriptor)
    )


def _points(op: ComputeOp) -> int:
    return math.prod(axis.extent.typical for axis in (*op.axis, *op.reduce_axis))


class Neighbours:
    """Known tasks. Each comes with a function that fetches its winners, so only near ones are read."""

    def __init__(self, known: Sequence[tuple[TaskInfo, Callable[[], Sequence[Trial]]]]) -> None:
        self._known = known

    def decisions(self, task: TaskInfo) -> list[dict[str, Any]]:
        """What the winners of the nearest tasks decided, nearest first."""
        known = [each for each in self._known if len(each[0].descriptor) == len(task.descriptor)]
        # Any number of the nearest may have no winner yet, as the other tasks of a new model do.
        known.sort(key=lambda each: math.dist(each[0].descriptor, task.descriptor))
        found: list[dict[str, Any]] = []
        for _, winners in known:
            for winner in winners()[:1]:
                with suppress(ScheduleError):
                    found.append(trace.decisions(winner.trace))
            if len(found) == NEIGHBOURS:
                break
        return found
