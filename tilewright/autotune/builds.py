"""Whole programs of the model that a job is tuning. They share their lowered kernels and their packed weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.autotune.calibration import Batch
from tilewright.autotune.devices import Devices
from tilewright.autotune.records import Choice, Records
from tilewright.dtypes import Array
from tilewright.relay_like.planning.kernels import KernelGraph, Task
from tilewright.runtime.program import Program
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered, lower_task, new_schedule
from tilewright.targets.programs.assemble import assemble
from tilewright.tuning_logs import Trial

MAX_KEPT_BYTES = 1 << 30  # Of packed weights.
MAX_TRIPS = 16  # Of a loop on made-up inputs, which might never end it.


@dataclass(frozen=True)
class Race:
    """Programs that have run in turns."""

    times: Sequence[Array]  # For each: the seconds of every step (columns) in every round (rows).

    def seconds(self, program: int, steps: Sequence[int] | slice = slice(None)) -> float:
        return float(np.median(self.times[program][:, steps].sum(axis=1)))

    def ratio(
        self, program: int, steps: Sequence[int] | None = None, first_steps: Sequence[int] | None = None
    ) -> float:
        """To the first program's time in the same round, of all steps or of these."""
        pairs = (self.times[program], steps), (self.times[0], steps if first_steps is None else first_steps)
        ours, first = (np.maximum((x if at is None else x[:, at]).sum(axis=1), 1e-9) for x, at in pairs)
        return float(np.median(ours / first))


class Builds:
    def __init__(
        self, target: Target, records: Records, devices: Devices, calls: Sequence[Batch], timing_seconds: float
    ) -> None:
        """`calls` are the inputs that programs are timed on. Without any, they are made up."""
        self.target, self.devices, self.timing_seconds = target, devices, timing_seconds
        self._records, self._calls = records, calls
        self._first: dict[str, Choice | None] = {}
        self._lowered: dict[tuple[str, str], Lowered] = {}
        self._packed: dict[Hashable, Array] = {}

    def recorded(self, task: Task) -> Choice | None:
        """What the log had for the task when this was first asked, which must be before the job tunes it."""
        if task.key not in self._first:
            self._first[task.key] = self._records.choose(task) if self._records.winners(task) else None
        return self._first[task.key]

    def winner(self, task: Task) -> Trial | None:
        return choice.record if (choice := self.recorded(task)) else None

    def first(self, task: Task) -> Choice:
        """The schedule that the job began with."""
        choice = self._first[task.key] = self.recorded(task) or self._records.default(task)
        self._lowered[task.key, choice.kernel.schedule.trace] = choice.kernel
        return choice

    def kernel(self, task: Task, trace: str | None) -> Lowered:
        if trace is None:
            return self.first(task).kernel
        if (task.key, trace) not in self._lowered:
            self._lowered[task.key, trace] = lower_task(task, new_schedule(task).replay(trace), self.target)
        return self._lowered[task.key, trace]

    def choose(self, task: Task) -> Choice:
        """What `compile` would now choose, without lowering again what has been lowered."""
        winner = next(iter(self._records.winners(task)), None)
        if not (winner and (known := self._lowered.get((task.key, winner.trace)))):
            return self._records.choose(task)
        return Choice(replace(known, task=replace(known.task, name=task.name)), winner)

    def program(self, graph: KernelGraph, traces: Mapping[str, str] | None = None) -> Program:
        """A task that has no trace is as the job began with it."""
        kernels = {key: self.kernel(task, (traces or {}).get(key)) for key, task in graph.tasks.items()}
        return assemble(graph.passing(None if self._calls else MAX_TRIPS), kernels, self.target, self.packed)

    @property
    def packed(self) -> dict[Hashable, Array]:
        if sum(array.nbytes for array in self._packed.values()) > MAX_KEPT_BYTES:
            self._packed.clear()
        return self._packed

    def race(self, programs: Sequence[Program], share: float = 1) -> Race | None:
        """For a `share` of the usual time. None if the model cannot run on the inputs that there are."""
        # A model whose outputs are all empty runs nothing, and one with many guards may have no sizes to run at.
        if not programs[0].steps or (programs[0].sizing and not (programs[0].sizing.samples or self._calls)):
            return None
        times = self.devices.time_models(programs, self.target.threads, self.timing_seconds * share, self._calls)
        return None if times is None else Race(times)

    def outputs(self, program: Program, calls: Sequence[Batch] | None = None) -> list[list[Array]]:
        """For each call. By default those are the ones that it is timed on."""
        return self.devices.run_model(program, self.target.threads, self._calls if calls is None else calls)
