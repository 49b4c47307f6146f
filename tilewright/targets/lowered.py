"""From a task to the source of its kernel, by way of a schedule."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.dtypes import Array
from tilewright.errors import ScheduleError
from tilewright.relay_like.planning.kernels import Task
from tilewright.schedule import Schedule, lower
from tilewright.schedule.constants import kernel_inputs
from tilewright.schedule.sampling import Sampler, following, take_defaults
from tilewright.schedule.trace import decisions, read_steps
from tilewright.targets.base import KernelSource, Target
from tilewright.targets.long_sums import block_long_sums
from tilewright.te.evaluate import evaluate
from tilewright.te.intrinsic import INTRINSICS
from tilewright.te.loops import Function
from tilewright.te.tensor import Tensor

# Schedules a fresh schedule, sampling as it goes: a target's rules, or a user's template.
Rule: TypeAlias = Callable[[Schedule], object]
TEMPLATE = "template:"  # In a record, this comes before a template's name.


def new_schedule(task: Task, sampler: Sampler = take_defaults) -> Schedule:
    return Schedule(list(dict.fromkeys(tensor.op for tensor in task.outputs)), sampler, task.direct, task.notes)


def sample_schedule(task: Task, rule: Rule, sampler: Sampler = take_defaults) -> Schedule:
    schedule = new_schedule(task, sampler)
    rule(schedule)
    return schedule


def default_schedule(task: Task, target: Target) -> Schedule:
    """The rules' own. Should they ever trip over an expression, the plainest schedule is slow but right."""
    try:
        return sample_schedule(task, target.schedule)
    except ScheduleError as error:
        if not target.runs_plain_loops:
            raise ScheduleError(f"{task.name} cannot run on this target, because {error}") from None
        warnings.warn(f"the schedule rules failed on {task.name}, which will run slowly: {error}", stacklevel=2)
        return sample_schedule(task, block_long_sums)


def recorded_schedule(task: Task, target: Target, rule: str, trace: str) -> Schedule:
    """That of a tuning record, which `rule` made. Unless that is a template, it is as exact as a new one."""
    if rule.startswith(TEMPLATE):
        return new_schedule(task).replay(trace)
    if rule != target.rule and any(step[:1] == ["winograd"] for step in read_steps(trace) if isinstance(step, list)):
        # It may not know the stages for uneven tiles, so the rules take its decisions again.
        return sample_schedule(task, target.schedule, following(decisions(trace)))
    block_long_sums(schedule := new_schedule(task).replay(trace))
    return schedule


@dataclass(frozen=True, eq=False)
class Lowered:
    """A kernel that takes `inputs` and then the task's outputs. Where an input is not one of the task's, it is
    computed from the task's constants."""

    task: Task
    schedule: Schedule
    target: Target
    inputs: Sequence[Tensor]
    function: Function

    @cached_property
    def source(self) -> KernelSource:
        return self.target.generate(self.function)

    @property
    def arithmetic(self) -> str:
        """What its float products have been narrowed to, if any have."""
        return "+".join(sorted({stage.arithmetic for stage in self.schedule.stages} - {""}))

    @property
    def has_user_intrinsics(self) -> bool:
        declared = INTRINSICS.declared_by_users()
        return any(stage.tensorized and stage.tensorized[1].name in declared for stage in self.schedule.stages)

    def precompute(self, tensor: Tensor, constants: Mapping[Tensor, Array]) -> Array:
        return constants[tensor] if tensor in constants else evaluate([tensor], constants)[0]


def lower_task(task: Task, schedule: Schedule, target: Target) -> Lowered:
    inputs = kernel_inputs(schedule)
    function = lower(schedule, [*inputs, *task.outputs], task.name, given=inputs)
    return Lowered(task, schedule, target, inputs, function)
