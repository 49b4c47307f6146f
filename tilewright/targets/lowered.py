"""From a task to the source of its kernel, by way of a schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.dtypes import Array
from tilewright.relay_like.kernels import Task
from tilewright.schedule import Schedule, lower
from tilewright.schedule.constants import kernel_inputs
from tilewright.schedule.sampling import Sampler, take_defaults
from tilewright.targets.base import KernelSource, Target
from tilewright.te.evaluate import evaluate
from tilewright.te.loops import Function
from tilewright.te.tensor import Tensor

# Schedules a fresh schedule, sampling as it goes: a target's rules, or a user's template.
Rule: TypeAlias = Callable[[Schedule], object]


def new_schedule(task: Task, sampler: Sampler = take_defaults) -> Schedule:
    return Schedule(list(dict.fromkeys(tensor.op for tensor in task.outputs)), sampler)


def sample_schedule(task: Task, rule: Rule, sampler: Sampler = take_defaults) -> Schedule:
    schedule = new_schedule(task, sampler)
    rule(schedule)
    return schedule


@dataclass(frozen=True, eq=False)
class Lowered:
    """A kernel that takes `inputs` and then the task's outputs. Where an input is not one of the task's, it is
    computed from the task's constants."""

    task: Task
    inputs: Sequence[Tensor]
    function: Function
    source: KernelSource

    def precompute(self, tensor: Tensor, constants: Mapping[Tensor, Array]) -> Array:
        return constants[tensor] if tensor in constants else evaluate([tensor], constants)[0]


def lower_task(task: Task, schedule: Schedule, target: Target) -> Lowered:
    inputs = kernel_inputs(schedule)
    function = lower(schedule, [*inputs, *task.outputs], task.name, given=inputs)
    return Lowered(task, inputs, function, target.generate(function))
