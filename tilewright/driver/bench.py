"""Timing a model, and making up inputs to time it on. This imports none of the compiler."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, OptionError, UnsupportedError
from tilewright.runtime.arrays import check_shapes
from tilewright.runtime.cuda.executable import GpuExecutable
from tilewright.runtime.model import Model, bind, gpu_of, open_shapes_error
from tilewright.runtime.ports import Port

MIN_RUNS = 5
WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class Latency:
    """Of one inference, in seconds."""

    median: float
    min: float
    p90: float
    runs: int


@dataclass(frozen=True)
class GpuLatency(Latency):
    """By the device's own clock, without the copies to it and back."""

    device: str  # The GPU's name, or "emulator", whose times say nothing of a GPU.


def complete_inputs(model: Model, given: Mapping[str, Array]) -> dict[str, Array]:
    """The given inputs, and made-up values for the others.

    Integers are ones, which keep every position of a mask and divide safely. If the model finds that an index of one
    is out of range, they are zeros.
    """
    missing = missing_ports(model.inputs, given, "be timed")
    inputs = {**given, **_make_up(missing, integer=1)}
    try:
        model.run(inputs)
    except ExecutionError:
        return {**given, **_make_up(missing, integer=0)}
    return inputs


def measure_latency(model: Model, inputs: Mapping[str, Array], seconds: float, runs: int | None = None) -> Latency:
    """Warm up, then time `runs` inferences, or else as many as fit in `seconds`."""
    check_budget(seconds, runs)
    time_once, device = stopwatch(model, inputs)
    _time_runs(time_once, min(seconds, WARM_UP_SECONDS), at_least=2)
    times = _time_runs(time_once, 0 if runs else seconds, at_least=runs or MIN_RUNS)
    figures = float(np.median(times)), min(times), float(np.percentile(times, 90)), len(times)
    return GpuLatency(*figures, device) if device else Latency(*figures)


def stopwatch(model: Model, inputs: Mapping[str, Array]) -> tuple[Callable[[], float], str | None]:
    """A function that returns the seconds of one inference, and the name of the GPU if the model is for one."""

    def by_the_wall() -> float:
        start = time.perf_counter()
        model.run(inputs)
        return time.perf_counter() - start

    model.run(inputs)
    if (device := gpu_of(model)) is None:
        return by_the_wall, None
    try:
        executable, arrays = bind(model, inputs)
    except UnsupportedError:  # It runs in stages, and the host's work between them counts.
        return by_the_wall, device.name
    assert isinstance(executable, GpuExecutable)
    return partial(executable.time, arrays), device.name


def check_budget(seconds: float, runs: int | None) -> None:
    if not 0 <= seconds < float("inf") or (runs is not None and runs < 1):
        raise OptionError("a benchmark takes a finite time of 0 seconds or more, and at least 1 run")


def _time_runs(time_once: Callable[[], float], seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < at_least:
        times.append(time_once())
    return times


def missing_ports(ports: Sequence[Port], given: Mapping[str, Array], purpose: str) -> list[Port]:
    """The inputs that are not given, with the open dimensions that they share with those that are."""
    shapes = {name: array.shape for name, array in given.items()}
    check_shapes(ports, shapes)
    sizes = {dim: size for port in ports for dim, size in zip(port.shape or (), shapes.get(port.name, ()))}
    missing = [
        Port(port.name, port.shape and tuple(sizes.get(dim, dim) for dim in port.shape), port.dtype)
        for port in ports
        if port.name not in given
    ]
    if not all(port.is_static for port in missing):
        raise open_shapes_error(missing, purpose)
    return missing


def _make_up(ports: Sequence[Port], integer: int) -> dict[str, Array]:
    rng = np.random.default_rng(0)

    def values(port: Port) -> Array:
        shape, dtype = tuple(map(int, port.shape or ())), dtypes.to_numpy(port.dtype)
        return rng.random(shape).astype(dtype) if dtypes.is_float(port.dtype) else np.full(shape, integer, dtype)

    return {port.name: values(port) for port in ports}
