"""Where a model's time goes: each kernel's part of the latency, and how near it comes to the machine's roofline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.autotune.roofline import Roofline, least_nanoseconds
from tilewright.driver.roofline import RooflineMeter
from tilewright.dtypes import Array
from tilewright.runtime import abi
from tilewright.runtime.device import EMULATED
from tilewright.runtime.host import repeat_for
from tilewright.runtime.model import Model, bind
from tilewright.runtime.program import Program, Step
from tilewright.tools.profile.bench import WARM_UP_SECONDS, check_budget, stopwatch
from tilewright.tools.profile.gpu import Untimed, untimed_steps

MIN_RUNS = 12  # Only the middle half of them is used.


@dataclass(frozen=True)
class KernelProfile:
    """One call of a kernel. A figure is None if the program lacks the counts that it needs."""

    step: int  # Its position in the order of execution.
    name: str
    nodes: tuple[str, ...]
    seconds: float
    share: float  # Of the latency.
    flops: int | None
    nbytes: int | None
    weight_bytes: int | None
    gflops: float | None
    gbps: float | None
    roofline_share: float | None
    bound: str | None  # "compute", or the name of a level of memory.
    arithmetic: str = ""  # What its float products have been narrowed to. The roofline is that of float32 all the same.
    untimed: Untimed | None = None  # For a GPU.


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelProfile, ...]  # In the order of execution.
    latency: float  # Of an ordinary call, which reads no clock between its kernels.
    runs: int
    roofline: Roofline | None  # Only a CPU's is measured.
    program: Program
    device: str | None = None  # A GPU's name, or "emulator". Its times are by its own clock, without any copies.
    # If the program has dynamic dimensions or state: which of its steps ran. `program` then has only those.
    ran: tuple[int, ...] | None = None

    @property
    def emulated(self) -> bool:
        return self.device == EMULATED

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def overhead(self) -> float:
        """What a call spends outside its kernels. As a difference of two timings, noise can make it negative."""
        return self.latency - self.kernel_seconds


def profile(
    model: Model, inputs: Mapping[str, Array], seconds: float, runs: int | None = None, *, examines: bool = True
) -> Profile:
    """Warm up, then time `runs` ordinary inferences and as many profiled ones, or else as many as fit in `seconds`.

    Unless it `examines` them, a GPU's kernels are only timed.
    """
    check_budget(seconds, runs)
    executable, arrays = bind(model, inputs)
    time_once, device = stopwatch(model, inputs)

    def time_both() -> tuple[float, Array]:
        """Taking turns lets a change in the machine's speed touch both kinds of run alike."""
        # A run may write to its state, so each is given a new one.
        return time_once(), executable.time_steps(bind(model, inputs)[1] if executable.program.state else arrays)

    # The roofline is measured on both sides of the model, so that one busy moment cannot lower it.
    if meter := None if device else RooflineMeter(model.threads):
        meter.measure()
    repeat_for(min(seconds, WARM_UP_SECONDS), time_both)
    latencies, steps = zip(*repeat_for(0 if runs else seconds, time_both, at_least=runs or MIN_RUNS))
    program, ran = executable.program, None
    if program.sizing:
        ran = tuple(np.flatnonzero(np.any(steps, axis=0)).tolist())
        program = replace(program, steps=tuple(_with_true_counts(program.steps[n], program) for n in ran))
        steps = tuple(each[list(ran)] for each in steps)
    found = summarise(program, latencies, steps, meter.measure() if meter else None)
    untimed = untimed_steps(executable) if examines else {}
    kernels = tuple(replace(x, untimed=untimed.get(ran[x.step] if ran else x.step)) for x in found.kernels)
    return replace(found, kernels=kernels, device=device, ran=ran)


def _with_true_counts(step: Step, program: Program) -> Step:
    """The counts of a kernel that takes sizes are for typical ones, and not for those of the call."""
    takes_sizes = any(base == abi.NOTHING or base >= program.first_variable for base, _ in step.arguments)
    return replace(step, flops=None, nbytes=None, weight_bytes=None) if takes_sizes else step


def summarise(
    program: Program, latencies: Sequence[float], steps: Sequence[Array], roofline: Roofline | None
) -> Profile:
    """`steps` has the seconds of every step, for each profiled run."""
    latency = float(_typical_run(np.array(latencies)[:, None])[0])
    # A weight is next read a whole inference later, so it stays in a cache only if all the weights in use do.
    weight_bytes = min(sum(step.weight_bytes or 0 for step in program.steps), program.weights.nbytes)

    def row(position: int, step: Step, seconds: float) -> KernelProfile:
        def per_nanosecond(amount: float | None) -> float | None:
            return amount / seconds / 1e9 if amount is not None and seconds else None

        least, bound = least_nanoseconds(step, roofline, roofline.level(weight_bytes)) if roofline else (None, None)
        counts = step.flops, step.nbytes, step.weight_bytes
        rates = per_nanosecond(step.flops), per_nanosecond(step.nbytes), per_nanosecond(least)
        return KernelProfile(
            position, step.name, step.sources, seconds, seconds / latency, *counts, *rates, bound, step.arithmetic
        )

    times = _typical_run(np.array(steps)).tolist()
    kernels = tuple(map(row, range(len(times)), program.steps, times))
    return Profile(kernels, latency, len(latencies), roofline, program)


def _typical_run(runs: Array) -> Array:
    """The mean of the rows whose totals lie in the middle half.

    Each kernel's own median would leave out the delays that strike some kernel in every run, and the medians would
    add up to less than any run took. Means over whole runs add up exactly.
    """
    quarter = len(runs) // 4
    middle = np.argsort(runs.sum(axis=1))[quarter : len(runs) - quarter]
    typical: Array = runs[middle].mean(axis=0)
    return typical
