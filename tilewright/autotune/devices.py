"""What the tuner asks of the hardware that it measures on, whether that is this machine or a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.autotune import wire
from tilewright.dtypes import Array
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.program import Program
from tilewright.targets import Target
from tilewright.targets.lowered import default_schedule


@dataclass(frozen=True)
class Workload:
    """A task, as a worker needs it."""

    key: str
    pickled: bytes
    target: Target
    default_trace: str  # The schedule whose output the others must match.
    weight_bytes: int  # Of the whole model, all of which pass through the caches between two calls of a kernel.
    intrinsics: bytes = b""  # Pickled: those of the user's own that the task's candidates name.


def make_workload(task: Task, target: Target, weight_bytes: int) -> Workload:
    default = default_schedule(task, target).trace
    return Workload(task.key, wire.dump_expressions(task, task.outputs), target, default, weight_bytes)


@dataclass(frozen=True)
class Request:
    """Time `trace`, in turns with `baseline` if there is one, so that a change in the machine's speed hits both.

    A `thorough` request checks the output, and times for longer.
    """

    workload: Workload
    trace: str
    baseline: str | None = None
    baseline_seconds: float = 0
    thorough: bool = False


@dataclass(frozen=True)
class Outcome:
    status: str  # As the log names them.
    seconds: float | None = None  # With a baseline: the measured ratio to it, times `baseline_seconds`.
    error: str = ""


class Devices(ABC):
    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The number of requests that keeps everything busy."""

    @abstractmethod
    def measure(self, requests: Sequence[Request], deadline: float) -> Iterator[tuple[Request, Outcome]]:
        """Outcomes as they arrive, in any order, until `time.monotonic()` reaches the deadline."""

    @abstractmethod
    def time_models(self, programs: Sequence[Program], threads: int, seconds: float) -> list[Array] | None:
        """Run whole models in turns. For each, the seconds of every step (columns) in every round (rows).

        None if they cannot be run on made-up inputs.
        """

    @abstractmethod
    def close(self) -> None: ...
