"""Timing a model, and making up inputs to time it on. This imports none of the compiler."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError, OptionError, UnsupportedError
from tilewright.runtime.arrays import check_names, check_shapes
from tilewright.runtime.host import repeat_for
from tilewright.runtime.model import Model, bind, clock_of, dynamic_shapes_error, first_program
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import UnmetRequirement

MIN_RUNS = 5
WARM_UP_SECONDS = 0.2
MAX_MADE_UP_ELEMENTS = 1 << 32  # Of one input.


@dataclass(frozen=True)
class Latency:
    """Of one inference, in seconds."""

    median: float
    min: float
    p90: float
    runs: int


@dataclass(frozen=True)
class DeviceLatency(Latency):
    """By the device's own clock, without the copies to it and back."""

    device: str  # The GPU's name, or "emulator", whose times say nothing of a GPU.


def narrowed_inputs(model: Model, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]) -> tuple[Port, ...]:
    """The inputs of a loaded model, with some of their shapes and some of their dynamic dimensions fixed."""
    names = list(dict.fromkeys(dim for port in model.inputs for dim in port.shape or () if isinstance(dim, str)))
    if unknown := [name for name in sizes if name not in names]:
        theirs = ", ".join(map(repr, names)) or "none"
        raise OptionError(f"there is no dynamic dimension {unknown[0]!r} in the model's inputs; they have {theirs}")
    check_names(model.inputs, list(shapes), complete=False)
    ports = with_sizes(model.inputs, sizes)
    return with_sizes(ports, check_shapes(ports, shapes))


def complete_inputs(model: Model, ports: Sequence[Port], given: Mapping[str, Array]) -> dict[str, Array]:
    """The given inputs, and made-up values for the other ports.

    Integers are ones, which keep every position of a mask and divide safely. If the model finds that an index of one
    is out of range, they are zeros.
    """
    missing = missing_ports(ports, given, "be timed")
    inputs = {**given, **make_up(missing, integer=1)}
    try:
        model.run(inputs)
    except ExecutionError:
        return {**given, **make_up(missing, integer=0)}
    return inputs


def measure_latency(model: Model, inputs: Mapping[str, Array], seconds: float, runs: int | None = None) -> Latency:
    """Warm up, then time `runs` inferences, or else as many as fit in `seconds`."""
    check_budget(seconds, runs)
    time_once, device = stopwatch(model, inputs)
    repeat_for(min(seconds, WARM_UP_SECONDS), time_once, at_least=2)
    times = repeat_for(0 if runs else seconds, time_once, at_least=runs or MIN_RUNS)
    figures = float(np.median(times)), min(times), float(np.percentile(times, 90)), len(times)
    return DeviceLatency(*figures, device) if device else Latency(*figures)


def stopwatch(model: Model, inputs: Mapping[str, Array]) -> tuple[Callable[[], float], str | None]:
    """A function that returns the seconds of one inference, and the name of the device if its clock is used."""

    def by_the_wall() -> float:
        model.reset()  # Or a cache would grow from run to run, until it is full.
        start = time.perf_counter()
        model.run(inputs)
        return time.perf_counter() - start

    by_the_wall()
    if (device := clock_of(model)) is None:
        return by_the_wall, None
    try:
        executable, arrays = bind(model, inputs)
    except UnsupportedError:  # It is several programs, and the host's work between them counts.
        return by_the_wall, device
    if executable.program.flow:
        return by_the_wall, device
    executable.run(arrays)
    return executable.kernels.time_on_device, device


def why_specialised(model: Model, inputs: Mapping[str, Array]) -> str:
    """What makes the model compile for the shapes of these inputs by themselves, if anything does."""
    program = first_program(model)
    if program and not program.state and model.report and program.sizing and program.sizing.guards:
        executable, arrays = bind(model, inputs)
        try:
            executable.run(arrays)
        except UnmetRequirement as unmet:
            return str(unmet)
    return model.specialised


def check_budget(seconds: float, runs: int | None) -> None:
    if not 0 <= seconds < float("inf") or (runs is not None and runs < 1):
        raise OptionError("a benchmark takes a finite time of 0 seconds or more, and at least 1 run")


def missing_ports(ports: Sequence[Port], given: Mapping[str, Array], purpose: str) -> tuple[Port, ...]:
    """The inputs that are not given, with the dynamic dimensions that they share with those that are."""
    sizes = check_shapes(ports, {name: array.shape for name, array in given.items()})
    missing = with_sizes([port for port in ports if port.name not in given], sizes)
    if not all(port.is_static for port in missing):
        raise dynamic_shapes_error(missing, purpose)
    for port in missing:
        if math.prod(max(int(size), 1) for size in port.shape or ()) > MAX_MADE_UP_ELEMENTS:
            raise InputError(f"the input {port} is too large to make up; the limit is 2**32 elements")
    return missing


def with_sizes(ports: Sequence[Port], sizes: Mapping[str, int]) -> tuple[Port, ...]:
    def fixed(dim: int | str) -> int | str:
        return sizes.get(dim, dim) if isinstance(dim, str) else dim

    return tuple(replace(port, shape=port.shape and tuple(map(fixed, port.shape))) for port in ports)


def make_up(ports: Sequence[Port], integer: int) -> dict[str, Array]:
    rng = np.random.default_rng(0)

    def values(port: Port) -> Array:
        shape, dtype = tuple(map(int, port.shape or ())), dtypes.to_numpy(port.dtype)
        return rng.random(shape).astype(dtype) if dtypes.is_float(port.dtype) else np.full(shape, integer, dtype)

    return {port.name: values(port) for port in ports}
