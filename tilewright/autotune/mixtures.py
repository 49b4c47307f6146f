"""Choosing an arithmetic for each kernel: the least time for which every output stays within an error budget.

The errors of different kernels are nearly independent, so their squares add. Each kernel's own error is measured with
it alone narrowed, and the choice is then a knapsack problem, which is filled greedily. What decides is never that
estimate but a measurement: on half of the samples to choose, and on the others to confirm.
"""

from __future__ import annotations

import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.autotune.builds import Builds
from tilewright.autotune.calibration import Batch
from tilewright.autotune.output_error import worst_error
from tilewright.autotune.plans import Plan
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT, allowed_precision, kernel_keys, with_precision
from tilewright.runtime.program import Program
from tilewright.schedule.trace import decisions
from tilewright.tuning_logs import Mixture, TuningLog

MARGIN = 0.85  # The share of the budget that the choice aims at.
NEGLIGIBLE = 0.25  # An arithmetic whose error in all kernels together is this share of the budget needs no closer look.
MIN_GAIN = 0.002  # Of the model's time, for which a kernel's error is worth measuring.
PROBED_SAMPLES = 2  # For the error of one kernel.
ATTEMPTS = 4
_NUMERICAL = ("arithmetic", "blockwise", "winograd")  # The decisions of schedules that change how they round.


@dataclass(frozen=True)
class _Option:
    kernel: str
    dtype: str
    saving: float  # Seconds, against float32.
    noise: float  # The square of its error.


class MixtureSearch:
    def __init__(
        self, builds: Builds, log: TuningLog, samples: Sequence[Batch], budget: float, model: str, name: str, job: str
    ) -> None:
        self._builds, self._log, self._budget, self._names = builds, log, budget, (model, name, job)
        self._samples, self._half = samples, len(samples) // 2
        self._chosen: dict[str, str] = {}

    def run(self, plan: Plan, exact: Program, deadline: float) -> KernelGraph:
        """The plan's graph with the best mixture, which is also logged. `exact` is its program in float32."""
        self._plan, builds = plan, self._builds
        self._reference = builds.outputs(exact, self._samples)
        precisions = builds.target.precisions
        uniform = [builds.program(with_precision(plan.graph, dtype)) for dtype in precisions]
        race = builds.race([exact, *uniform], 0.5)
        self._seconds = race.seconds(0) if race else 0
        self.record({}, 1, 0, confirmed=True)
        if race is None:
            return plan.graph

        steps = defaultdict(list)
        for position, key in enumerate(kernel_keys(plan.graph)):
            steps[key].append(position)
        options: list[_Option] = []
        for n, (dtype, program) in enumerate(zip(precisions, uniform), start=1):
            savings = {key: race.seconds(0, at) * (1 - race.ratio(n, at)) for key, at in steps.items()}
            narrowed = [
                key for key, at in steps.items() if any(dtype in program.steps[x].arithmetic.split("+") for x in at)
            ]
            error = self._error(program, slice(self._half))
            self._chosen = dict.fromkeys(steps, dtype)
            self.record({}, race.ratio(n), error, confirmed=False)
            options += self._options(dtype, {key: savings[key] for key in narrowed}, error, options, deadline)
        return self._choose(options, exact)

    def settle(self, graph: KernelGraph, tuned: Mapping[str, str]) -> tuple[dict[str, str], Program, float]:
        """Tuning may have changed how kernels round. The most `tuned` traces that fit, their program and its error."""
        first = {key: self._builds.first(graph.tasks[key]).kernel.schedule.trace for key in tuned}
        exact = {key: trace for key, trace in tuned.items() if not _is_narrowed(graph, key)}
        alike = exact | {key: trace for key, trace in tuned.items() if _numerical(trace) == _numerical(first[key])}
        for traces in (dict(tuned), alike, exact):
            program = self._builds.program(graph, traces)
            if (error := self._error_of_both_parts(program)) <= self._budget:
                break
        return traces, program, error

    def record(self, traces: Mapping[str, str], ratio: float, error: float, *, confirmed: bool) -> None:
        """Log the present mixture, with the schedule of each kernel that may be narrowed."""
        graph, target = self._graph(), self._builds.target
        narrowed = {key: task for key, task in graph.tasks.items() if _is_narrowed(graph, key)}
        pinned = {key: self._builds.kernel(task, traces.get(key)).schedule.trace for key, task in narrowed.items()}
        plan = json.dumps({"decisions": self._plan.preferred, "arithmetic": self._chosen, "traces": pinned})
        model, name, job = self._names
        if math.isfinite(error):
            figures = self._seconds * ratio, ratio, error, confirmed
            self._log.add_all([Mixture(model, name, target.key, target.rule, plan, *figures, job)])

    def _graph(self) -> KernelGraph:
        return with_precision(self._plan.graph, EXACT, self._chosen)

    def _options(
        self, dtype: str, savings: Mapping[str, float], error: float, known: Sequence[_Option], deadline: float
    ) -> list[_Option]:
        """For the kernels that save more in this arithmetic than in a more exact one. `error` is that of them all."""
        gains = {
            key: x - max([0, *(each.saving for each in known if each.kernel == key)]) for key, x in savings.items()
        }
        gaining = sorted((key for key in gains if gains[key] > 0), key=gains.__getitem__, reverse=True)
        if error <= NEGLIGIBLE * self._budget:
            return [_Option(key, dtype, savings[key], error**2 / len(savings)) for key in gaining]
        found = []
        for key in gaining:
            if time.monotonic() < deadline and gains[key] > MIN_GAIN * self._seconds:
                program = self._builds.program(with_precision(self._plan.graph, EXACT, {key: dtype}))
                alone = self._error(program, slice(min(PROBED_SAMPLES, self._half)))
                found.append(_Option(key, dtype, savings[key], alone**2))
            else:  # No kernel is worse by itself than all are together.
                found.append(_Option(key, dtype, savings[key], error**2))
        return found

    def _choose(self, options: Sequence[_Option], exact: Program) -> KernelGraph:
        allowance = aim = MARGIN * self._budget
        for _ in range(ATTEMPTS):
            picked = _fill(options, allowance**2)
            self._chosen = {key: option.dtype for key, option in picked.items()}
            if not picked:
                break
            program = self._builds.program(self._graph())
            chosen = error = self._error(program, slice(self._half))
            if chosen <= (aim + self._budget) / 2:
                error = max(chosen, self._error(program, slice(self._half, None)))
                if error <= self._budget and (race := self._builds.race([exact, program], 0.3)):
                    self.record({}, race.ratio(1), error, confirmed=True)
                    return self._graph()
            estimate = math.sqrt(sum(option.noise for option in picked.values()))
            allowance = estimate * min(aim / error, 0.9)
        self._chosen = {}
        return self._plan.graph

    def _error(self, program: Program, part: slice) -> float:
        return worst_error(self._builds.outputs(program, self._samples[part]), self._reference[part])

    def _error_of_both_parts(self, program: Program) -> float:
        found = self._builds.outputs(program, self._samples)
        return max(worst_error(found[x], self._reference[x]) for x in (slice(self._half), slice(self._half, None)))


def _fill(options: Sequence[_Option], room: float) -> dict[str, _Option]:
    """Again and again, take the step that saves most time for the noise that it adds, of those that still fit."""
    picked: dict[str, _Option] = {}
    while True:
        steps = []
        for option in options:
            before = picked.get(option.kernel, _Option(option.kernel, EXACT, 0, 0))
            if option.saving > before.saving and (noise := option.noise - before.noise) <= room:
                steps.append(((option.saving - before.saving) / max(noise, 1e-30), noise, option))
        if not steps:
            return picked
        _, noise, option = max(steps, key=lambda step: step[0])
        picked[option.kernel], room = option, room - noise


def _is_narrowed(graph: KernelGraph, key: str) -> bool:
    return allowed_precision(dict(graph.tasks[key].notes)) != EXACT


def _numerical(trace: str) -> dict[str, object]:
    return {name: value for name, value in decisions(trace).items() if name.endswith(_NUMERICAL)}
