"""Checking and timing one schedule that a user wrote, as the tuner does its candidates, but in this process."""

from __future__ import annotations

import math
import warnings

from tilewright.autotune import bench
from tilewright.autotune.devices import Outcome, Request, Workload, make_workload
from tilewright.autotune.simulated import SimulatedDevices
from tilewright.errors import ExecutionError, ScheduleError, TargetError, UnsupportedError
from tilewright.targets.lowered import Lowered


def check_schedule(kernel: Lowered) -> None:
    """Refuse a schedule whose results are not the default's. Warn if this machine cannot tell."""
    workload, trace, name = make_workload(kernel.task, kernel.target, 0), kernel.schedule.trace, kernel.task.name
    if trace == workload.default_trace:
        return
    if kernel.target.simulation:
        error = _simulated(Request(workload, trace, thorough=True)).error
    else:
        builds = bench.build(workload, trace), bench.build(workload, workload.default_trace)
        try:
            kernel.target.machine.check_host()
            error = bench.check(workload, trace, *builds)
        except (ExecutionError, TargetError, UnsupportedError) as obstacle:
            warnings.warn(f"the schedule for {name} could not be checked: {obstacle}", stacklevel=2)
            return
    if error:
        raise ScheduleError(f"the schedule for {name} gives a wrong result on made-up inputs: {error}")


def time_schedule(kernel: Lowered) -> tuple[float, float]:
    """Its seconds, and those of the default schedule, with which it takes turns."""
    workload, trace = make_workload(kernel.task, kernel.target, 0), kernel.schedule.trace
    default = _seconds(workload, workload.default_trace)
    return _seconds(workload, trace, default), default


def _seconds(workload: Workload, trace: str, default: float = 0) -> float:
    request = Request(workload, trace, workload.default_trace if default else None, default, thorough=True)
    if workload.target.simulation:
        return _simulated(request).seconds or 0
    workload.target.machine.check_host()
    baseline = bench.build(workload, request.baseline) if request.baseline else None
    return bench.measure(request, bench.build(workload, trace), baseline, None).seconds or 0


def _simulated(request: Request) -> Outcome:
    assert request.workload.target.simulation
    [(_, outcome)] = SimulatedDevices(request.workload.target.simulation).measure([request], math.inf)
    if outcome.status == "invalid":
        raise ScheduleError(outcome.error)
    return outcome
