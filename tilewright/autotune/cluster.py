"""Measuring on a Dask cluster. Each Dask worker measures as the tuner does locally, in processes of its own.

Workers on one host are one device, and a device has one batch at a time. Only outcomes come back, so the
coordinator alone writes the log. A batch whose worker is lost goes to another, and a lost scheduler ends the job.
"""

from __future__ import annotations

import atexit
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from tilewright.autotune.calibration import Batch
from tilewright.autotune.devices import Devices, Outcome, Request, Workload
from tilewright.autotune.local import LocalDevices
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, OptionError, TargetError, TilewrightError, UnsupportedError
from tilewright.extras import install_command
from tilewright.runtime.host import usable_cores
from tilewright.runtime.program import Program
from tilewright.targets import Target
from tilewright.version import VERSION

BATCH = 8
CONNECT_SECONDS = 10
ANSWER_SECONDS = 20  # After which a scheduler counts as lost.
WAIT_SECONDS = 30  # For a matching worker to join, at the start or after all have been lost.
POLL_SECONDS = 0.01
ROLL_CALL_SECONDS = 0.5
MAX_LOSSES = 3  # Workers that one batch may outlive.


@dataclass(eq=False)
class _Batch:
    function: Callable[..., Any]
    payload: Any
    losses: int = 0


class ClusterDevices(Devices):
    def __init__(self, cluster: Any, target: Target) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise UnsupportedError(f"measuring on a cluster needs Dask: {install_command('cluster')}") from None
        if not (isinstance(cluster, Client) or (isinstance(cluster, str) and cluster.strip())):
            raise OptionError(f"cluster is the address of a Dask scheduler, or a Dask client, not {cluster!r}")
        self._target, self._owned = target, not isinstance(cluster, Client)
        try:
            self._client: Any = (
                _in_time(Client, cluster, timeout=CONNECT_SECONDS, set_as_default=False) if self._owned else cluster
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise TargetError(f"cannot connect to the Dask scheduler at {cluster}: {error}") from None
        self._hosts: dict[str, str] = {}  # Of the workers that match, by address.
        self._refused: dict[str, str] = {}
        self._last_roll_call = 0.0
        try:
            self._await_workers(time.monotonic() + WAIT_SECONDS, patient=False)
        except BaseException:
            self.close()
            raise

    @property
    def batch_size(self) -> int:
        return BATCH * max(len(set(self._hosts.values())), 1)

    def measure(self, requests: Sequence[Request], deadline: float) -> Iterator[tuple[Request, Outcome]]:
        batches = [_Batch(_measure, requests[first : first + BATCH]) for first in range(0, len(requests), BATCH)]
        for batch, outcomes in self._run(batches, deadline):
            lost = Outcome("crash", error=f"{MAX_LOSSES} cluster workers were lost while they held it")
            for position, outcome in [(n, lost) for n in range(len(batch.payload))] if outcomes is None else outcomes:
                yield batch.payload[position], outcome

    def time_models(
        self, programs: Sequence[Program], threads: int, seconds: float, calls: Sequence[Batch] = ()
    ) -> list[Array] | None:
        return cast(list[Array] | None, self._on_one("time_models", programs, threads, seconds, calls))

    def time_kernels(self, kernels: Sequence[tuple[Workload, str]]) -> list[float] | None:
        return cast(list[float] | None, self._on_one("time_kernels", kernels))

    def run_model(self, program: Program, threads: int, calls: Sequence[Batch]) -> list[list[Array]]:
        if (outputs := self._on_one("run_model", program, threads, calls)) is None:
            raise ExecutionError(f"{MAX_LOSSES} cluster workers were lost while they ran the model")
        return cast(list[list[Array]], outputs)

    def _on_one(self, method: str, *arguments: Any) -> Any:
        """What that method of a worker's own devices returns, or None if the workers that tried were lost."""
        return next((result for _, result in self._run([_Batch(_call, (method, arguments))], float("inf"))), None)

    def close(self) -> None:
        if self._owned:
            with suppress(TimeoutError):
                _in_time(self._client.close, timeout=CONNECT_SECONDS)

    def _run(self, batches: Sequence[_Batch], deadline: float) -> Iterator[tuple[_Batch, Any]]:
        waiting = deque(batches)
        running: dict[str, tuple[_Batch, Any]] = {}
        try:
            while running or (waiting and time.monotonic() < deadline):
                self._await_workers(time.monotonic() + WAIT_SECONDS, patient=True)
                for worker, host in self._hosts.items():
                    if (
                        waiting
                        and time.monotonic() < deadline
                        and all(self._hosts.get(other) != host for other in running)
                    ):
                        batch = waiting.popleft()
                        # Clocks differ between machines, so what travels is the time that is left.
                        left = deadline - time.monotonic()
                        task = batch.function, _Sealed(batch.payload), left
                        running[worker] = batch, _ask(self._client.submit, *task, workers=[worker], pure=False)
                time.sleep(POLL_SECONDS)
                for worker, (batch, future) in list(running.items()):
                    if future.done() or worker not in self._hosts:
                        del running[worker]
                        done, result = self._collect(future)
                        batch.losses += not done
                        if done or batch.losses >= MAX_LOSSES:
                            yield batch, result
                        else:
                            waiting.append(batch)
        finally:
            for _, future in running.values():
                with suppress(ExecutionError):
                    _ask(future.cancel)

    def _collect(self, future: Any) -> tuple[bool, Any]:
        try:
            if future.status in ("finished", "error"):
                return True, future.result(timeout=CONNECT_SECONDS)
        except TilewrightError:
            raise
        except Exception:  # Dask has many ways to say that a worker is gone.
            pass
        self._roll_call()  # If it is the scheduler that is gone, the batch must not be logged as a crash.
        _ask(future.cancel)
        return False, None

    def _await_workers(self, deadline: float, *, patient: bool) -> None:
        """Unless `patient`, a cluster whose workers are all of the wrong kind is refused at once."""
        while True:
            if time.monotonic() - self._last_roll_call > ROLL_CALL_SECONDS:
                self._roll_call()
            if self._hosts:
                return
            if time.monotonic() > deadline or (self._refused and not patient):
                reasons = "".join(f"\n  {worker}: {why}" for worker, why in self._refused.items())
                raise TargetError(
                    f"no worker in the cluster can measure for {self._target.key}{reasons or '; it has none'}"
                )
            time.sleep(ROLL_CALL_SECONDS / 2)

    def _roll_call(self) -> None:
        present = set(_ask(self._client.nthreads))
        new = sorted(present - self._hosts.keys() - self._refused.keys())
        question = _introduce, self._target, VERSION
        answers = _ask(self._client.run, *question, workers=new, on_error="return") if new else {}
        for worker, answer in answers.items():
            if isinstance(answer, str):
                self._hosts[worker] = answer
            else:
                self._refused[worker] = str(answer)
        self._hosts = {worker: host for worker, host in self._hosts.items() if worker in present}
        self._last_roll_call = time.monotonic()


def _ask(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a method that needs the scheduler."""
    try:
        return _in_time(method, *arguments, **keywords)
    except Exception as error:
        raise ExecutionError(f"lost the Dask scheduler ({error}); finished trials are in the log") from None


def _in_time(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Dask waits for ever for a scheduler that is frozen or cut off, so a thread that can be left behind does that."""
    answer: Future[Any] = Future()

    def call() -> None:
        try:
            answer.set_result(function(*arguments, **keywords))
        except BaseException as error:
            answer.set_exception(error)

    (thread := threading.Thread(target=call, daemon=True)).start()
    thread.join(ANSWER_SECONDS)
    if not answer.done():
        raise TimeoutError(f"no answer in {ANSWER_SECONDS:g} seconds")
    return answer.result()


class _Sealed:
    """Keeps Dask from searching an argument for tasks of its own."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents


# What follows runs on the workers.

_exclusive = threading.Lock()


def _introduce(target: Target, version: str) -> str:
    """The name of this device, if it is one of the target."""
    if version != VERSION:
        raise TargetError(f"it has Tilewright {VERSION}, and the coordinator {version}")
    target.check_measurable()
    if usable_cores() < target.threads:
        raise TargetError(f"it has {usable_cores()} cores, too few for {target.threads} threads")
    return socket.gethostname()


@cache
def _devices() -> LocalDevices:
    devices = LocalDevices()
    atexit.register(devices.close)
    return devices


def _measure(requests: _Sealed, seconds: float) -> list[tuple[int, Outcome]]:
    deadline = time.monotonic() + seconds
    with _exclusive:
        return [(requests.contents.index(r), outcome) for r, outcome in _devices().measure(requests.contents, deadline)]


def _call(request: _Sealed, _seconds: float) -> Any:
    method, arguments = request.contents
    with _exclusive:
        return getattr(_devices(), method)(*arguments)
