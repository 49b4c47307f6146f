"""What the tuner asks of the hardware that it measures on, whether that is this machine or a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.autotune import wire
from tilewright.autotune.calibration import Batch
from tilewright.autotune.models import run_model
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
    inputs: tuple[tuple[int, bytes], ...] = ()  # Real ones, each with its position.


def make_workload(
    task: Task, target: Target, weight_bytes: int, default: str | None = None, inputs: Mapping[int, Array] | None = None
) -> Workload:
    default, real = (
        default or default_schedule(task, target).trace,
        tuple((n, x.tobytes()) for n, x in (inputs or {}).items()),
    )
    return Workload(task.key, wire.dump_expressions(task, task.outputs), target, default, weight_bytes, inputs=real)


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
    # Does a little of the tuner's own work while candidates are built, and says whether there is more.
    meanwhile: Callable[[], bool] = staticmethod(lambda: False)
    is_this_machine = False

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The number of requests that keeps everything busy."""

    @abstractmethod
    def measure(self, requests: Sequence[Request], deadline: float) -> Iterator[tuple[Request, Outcome]]:
        """Outcomes as they arrive, in any order, until `time.monotonic()` reaches the deadline."""

    @abstractmethod
    def time_models(
        self, programs: Sequence[Program], threads: int, seconds: float, calls: Sequence[Batch] = ()
    ) -> list[Array] | None:
        """Run whole models in turns. For each, the seconds of every step (columns) in every round (rows).

        Without `calls` the inputs are made up. None if they cannot be run on those.
        """

    def time_kernels(self, kernels: Sequence[tuple[Workload, str]]) -> list[float] | None:
        """The seconds of these traces, which run in turns. None if one fails, or if this cannot be done here."""
        return None

    def run_model(self, program: Program, threads: int, calls: Sequence[Batch]) -> list[list[Array]]:
        """The outputs of each call. Without any, some are made up."""
        return run_model(program, threads, calls)

    @abstractmethod
    def close(self) -> None: ...
