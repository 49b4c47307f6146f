"""Measuring on this machine: workers build a batch side by side, and then one times it while the rest are idle."""

from __future__ import annotations

import math
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tilewright import children
from tilewright.autotune import wire
from tilewright.autotune.bench import Built
from tilewright.autotune.calibration import Batch
from tilewright.autotune.devices import Devices, Outcome, Request, Workload
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime.host import usable_cores
from tilewright.runtime.program import Program

MAX_WORKERS = 8
START_SECONDS = 120
BUILD_SECONDS = 60
FIRST_RUN_SECONDS = 120  # For a kernel of which nothing is known yet.
RUN_SECONDS = 3  # For a candidate, beyond `RUN_FACTOR` times its baseline's time.
RUN_FACTOR = 30
MAX_REMEMBERED_BUILDS = 4096

_Job: TypeAlias = tuple[Workload, str]


class LocalDevices(Devices):
    is_this_machine = True

    def __init__(self) -> None:
        self._workers = [_Worker() for _ in range(min(usable_cores(), MAX_WORKERS))]
        self._built: dict[_Job, Built | Outcome] = {}

    @property
    def batch_size(self) -> int:
        return max(8, 2 * len(self._workers))

    def measure(self, requests: Sequence[Request], deadline: float) -> Iterator[tuple[Request, Outcome]]:
        if len(self._built) > MAX_REMEMBERED_BUILDS:
            self._built.clear()
        traces = {r: (r.trace, r.baseline, r.workload.default_trace if r.thorough else None) for r in requests}
        self._build([(r.workload, trace) for r in requests for trace in traces[r] if trace], deadline)
        for request in requests:
            builds = [self._built.get((request.workload, trace)) if trace else None for trace in traces[request]]
            if time.monotonic() >= deadline:
                return
            if failed := next((build for build in builds if isinstance(build, Outcome)), None):
                yield request, failed
            elif (outcome := self._time(request, builds, deadline)) is not None:
                yield request, outcome

    def time_models(
        self, programs: Sequence[Program], threads: int, seconds: float, calls: Sequence[Batch] = ()
    ) -> list[Array] | None:
        times = self._call("time_models", (programs, threads, seconds, calls), 10 * (FIRST_RUN_SECONDS + seconds))
        return times if isinstance(times, list) else None

    def time_kernels(self, kernels: Sequence[tuple[Workload, str]]) -> list[float] | None:
        self._build(kernels, math.inf)
        builds = [(workload, self._built[workload, trace]) for workload, trace in kernels]
        if any(isinstance(built, Outcome) for _, built in builds):
            return None
        self._workers[0].prepared = None
        times = self._call("time_kernels", (builds,), FIRST_RUN_SECONDS)
        return times if isinstance(times, list) else None

    def run_model(self, program: Program, threads: int, calls: Sequence[Batch]) -> list[list[Array]]:
        outputs = self._call("run_model", (program, threads, calls), FIRST_RUN_SECONDS * max(len(calls), 10))
        if not isinstance(outputs, list):
            raise ExecutionError(f"the model does not run on the samples: {outputs.error}")
        return outputs

    def _call(self, function: str, arguments: tuple[Any, ...], limit: float) -> Any:
        self._workers[0].start(function, arguments, limit)
        return self._workers[0].finish(math.inf)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _time(self, request: Request, builds: Sequence[object], deadline: float) -> Outcome | None:
        worker = self._workers[0]
        outcome: Outcome | None = Outcome("ok")
        if worker.prepared != request.workload:
            worker.start("prepare", (request.workload,), FIRST_RUN_SECONDS)
            outcome = worker.finish(deadline)
        if outcome is not None and outcome.status == "ok":
            worker.prepared = request.workload
            # Checking an output takes time that has nothing to do with the candidate.
            allowance = RUN_SECONDS if request.baseline and not request.thorough else FIRST_RUN_SECONDS
            worker.start("measure", (request, *builds), allowance + RUN_FACTOR * request.baseline_seconds)
            outcome = worker.finish(deadline)
        return outcome

    def _build(self, jobs: Sequence[_Job], deadline: float) -> None:
        waiting = [job for job in reversed(dict.fromkeys(jobs)) if job not in self._built]
        busy: dict[_Worker, _Job] = {}
        while waiting or busy:
            for worker in self._workers:
                if waiting and worker not in busy:
                    busy[worker] = waiting.pop()
                    worker.start("build", busy[worker], BUILD_SECONDS)
            while not _replying(list(busy), 0) and self.meanwhile():
                pass
            worker = _first_done(list(busy), deadline)
            job = busy.pop(worker)
            if (result := worker.finish(deadline)) is None:
                waiting.clear()
            else:
                self._built[job] = result


def _first_done(workers: Sequence[_Worker], deadline: float) -> _Worker:
    """The first worker to reply, or else to run out of time."""
    urgent = min(workers, key=lambda worker: worker.due)
    return _replying(workers, min(urgent.due, deadline) - time.monotonic()) or urgent


def _replying(workers: Sequence[_Worker], seconds: float) -> _Worker | None:
    replies = select.poll()
    for worker in workers:
        replies.register(worker.replies, select.POLLIN)
    ready = dict(replies.poll(max(seconds, 0) * 1000))
    return next((worker for worker in workers if worker.replies in ready), None)


class _Worker:
    """A process that is replaced whenever it dies or overruns."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.due = self._limit = 0.0
        self.prepared: Workload | None = None  # Whose arrays the process holds.
        self._spawn()

    def _spawn(self) -> None:
        (theirs_in, self._requests), (self.replies, theirs_out) = os.pipe(), os.pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # Its own session keeps Ctrl-C from it, and one BLAS thread keeps NumPy from spinning during a timing.
        self._process = subprocess.Popen(
            children.command("tilewright.autotune.worker", str(theirs_in), str(theirs_out)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            pass_fds=(theirs_in, theirs_out),
            env=children.environment(OPENBLAS_NUM_THREADS="1"),
            start_new_session=True,
        )
        os.close(theirs_in)
        os.close(theirs_out)
        self._is_ready = False

    def start(self, function: str, arguments: tuple[Any, ...], limit: float) -> None:
        # A worker that died while idle is no candidate's fault, so it is replaced without a word.
        for last_try in (False, False, True):
            if self._process is None:
                self._spawn()
            try:
                self._is_ready = self._is_ready or bool(wire.receive(self.replies, time.monotonic() + START_SECONDS))
                wire.send(self._requests, (function, arguments))
                break
            except (EOFError, OSError):
                last_words = self.stop()[1]
                if last_try:
                    raise ExecutionError(f"the tuner's worker process does not start: {last_words}") from None
        self.due, self._limit = time.monotonic() + limit, limit

    def finish(self, deadline: float) -> Any:
        """The reply, a failed `Outcome`, or None if the job's own deadline came first."""
        try:
            return wire.receive(self.replies, min(self.due, deadline))
        except TimeoutError:
            self.stop()
            return Outcome("timeout", error=f"no answer in {self._limit:.1f} s") if self.due <= deadline else None
        except EOFError:
            code, last_words = self.stop(wait=5)
        if code == -signal.SIGKILL or "out of memory" in last_words.lower():
            return Outcome(
                "memory", error=f"the worker was killed, most likely for want of memory. {last_words}".strip()
            )
        cause = (
            f"was stopped by {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exited with {code}"
        )
        return Outcome("crash", error=f"the worker {cause}. {last_words}".strip())

    def stop(self, wait: float = 0) -> tuple[int, str]:
        """Its exit code, and the end of what it wrote to stderr."""
        process, self._process, self.prepared = self._process, None, None
        if process is None:
            return 0, ""
        try:
            process.wait(wait)
        except subprocess.TimeoutExpired:
            process.kill()
        os.close(self._requests)
        os.close(self.replies)
        with self._errors as errors:
            errors.seek(max(errors.seek(0, os.SEEK_END) - 500, 0))
            return process.wait(), errors.read().decode(errors="replace").strip()
