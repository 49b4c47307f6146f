"""The end of a tuning job. Kernels were timed alone; here the best candidates are timed where they will run.

Each task has a shortlist. The model is built several times over, with the first of each list, the second, and so on,
and the builds run in turns. Each task keeps the schedule that was fastest in place. The result is then timed against
the model that the job began with, and if that is faster, the job's winners are withdrawn.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tilewright.autotune.devices import Devices
from tilewright.autotune.records import Choice, Records
from tilewright.autotune.space import Candidate
from tilewright.autotune.transfer import describe
from tilewright.autotune.tuner import MIN_GAIN, TaskState, Tuner
from tilewright.dtypes import Array
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.runtime.program import Program
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered, lower_task, new_schedule
from tilewright.targets.programs.assemble import assemble
from tilewright.tuning_logs import Trial, TuningLog

MAX_BUILDS = 4  # Beside the one that the job began with.
MAX_WEIGHT_BYTES = 400 << 20  # Of all builds together.
CLOSE = 1.04  # A shortlisted candidate is within this of its task's winner.


class EndToEnd:
    def __init__(self, graph: KernelGraph, target: Target, records: Records, devices: Devices, budget: float) -> None:
        self._graph, self._target, self._records, self._devices = graph, target, records, devices
        started = time.monotonic()
        self.before = {key: records.choose(task) for key, task in graph.tasks.items()}
        self._first = assemble(graph, {key: choice.kernel for key, choice in self.before.items()}, target)
        build = time.monotonic() - started
        self.weight_bytes = self._first.weights.nbytes
        self._lowered: dict[tuple[str, str], Lowered] = {}
        repeatable = target.simulation is not None and budget == math.inf  # So the clock must decide nothing.
        budget = min(budget, 600) if budget < math.inf else 30
        self._timing_seconds = max(budget * 0.025, 0.1)
        fit_in_memory = MAX_WEIGHT_BYTES // max(self.weight_bytes, 1) - 1
        self._builds = max(min(MAX_BUILDS if repeatable else int(0.04 * budget / build), fit_in_memory, MAX_BUILDS), 1)
        self.seconds_needed = (self._builds + 0.5) * build + 2 * self._timing_seconds
        self.inferences_needed = 4 * (self._builds + 3)  # However slow the model, each build is timed four times.

    def decide(self, tuner: Tuner, *, may_revert: bool) -> tuple[float | None, float | None]:
        """Settle the winners in the log. Returns the model's latency before the job, and after it."""
        states = [state for state in tuner.states if state.incumbent]
        old = {state: state.search.space.replay(self._old_trace(state)) for state in states}
        shortlists = {state: self._shortlist(tuner, state, old[state]) for state in states}
        tuner.check([(state, each) for state in states for each in shortlists[state]], math.inf)
        shortlists = {s: [each for each in shortlists[s] if s.checked.get(each.trace)] for s in states}

        # A task with a short list lends its place in the other builds to its old schedule.
        depth = max(map(len, shortlists.values()), default=0)
        selections = [{s: shortlists[s][n] if n < len(shortlists[s]) else old[s] for s in states} for n in range(depth)]
        times = self._time([self._first, *map(self._program, selections)]) if selections else None
        if times is not None:
            for state in states:
                ratios = self._ratios(state, [old, *selections], times)
                eligible = [*shortlists[state], *[old[state]] * (may_revert or not shortlists[state])]
                # A change must earn its place, or noise would pick the winner.
                best = min(eligible, key=lambda each: ratios[each.trace] + MIN_GAIN * (each is not old[state]))
                self._replace_winner(tuner, state, best, ratios)

        final = {state: state.incumbent for state in states if state.incumbent}
        unchanged = all(final[state].trace == old[state].trace for state in states)
        times = self._time([self._first] if unchanged else [self._first, self._program(final)])
        if times is None:
            return None, None
        totals = [each.sum(axis=1) for each in times]
        before, ratio = float(np.median(totals[0])), float(np.median(totals[-1] / totals[0]))
        if ratio > 1 and may_revert:
            for state in states:
                self._replace_winner(tuner, state, old[state], self._ratios(state, [old, final], times))
            return before, before
        return before, before * ratio

    def compare_merged(self, log: TuningLog, other: KernelGraph) -> tuple[float, float] | None:
        """A template tunes the stages as they were written, but `compile` can also merge them into the kernel `other`.

        This times the two, and logs the other's time on the winners' scale, so that `compile` takes the faster.
        Returns the other's latency and the faster one's. With dynamic sizes, each has a task for each shape bucket.
        """
        ours = self.choices(self._graph)
        logged = [choice.record.seconds or 0 if choice.record else 0 for choice in ours.values()]
        if other.tasks.keys() == ours.keys() or not all(logged):
            return None
        theirs = {key: self._records.choose(task).kernel for key, task in other.tasks.items()}
        programs = [
            assemble(other, theirs, self._target),
            assemble(self._graph, {key: choice.kernel for key, choice in ours.items()}, self._target),
        ]
        if (times := self._time(programs)) is None:
            return None
        totals = [each.sum(axis=1) for each in times]
        ratio, before = float(np.median(totals[1] / totals[0])), float(np.median(totals[0]))
        steps = np.maximum(np.median(times[0], axis=0), 1e-12)
        for call, share in zip(other.calls, (steps / steps.sum()).tolist()):
            key, seconds = call.task.key, share * sum(logged) / ratio
            log.add_task(describe(call.task))
            log.set_winner(Trial(key, self._target.key, self._target.rule, theirs[key].schedule.trace, "ok", seconds))
        return before, before * min(ratio, 1)

    def choices(self, graph: KernelGraph) -> dict[str, Choice]:
        """What `compile` would now choose, without lowering again what has been lowered."""
        choices = {}
        for key, task in graph.tasks.items():
            winner = next(iter(self._records.winners(task)), None)
            known = winner and self._lowered.get((key, winner.trace))
            choices[key] = Choice(known, winner) if known else self._records.choose(task)
        return choices

    def _old_trace(self, state: TaskState) -> str:
        choice = self.before[state.info.key]
        trace = choice.record.trace if choice.record else choice.kernel.schedule.trace
        self._lowered[state.info.key, trace] = choice.kernel
        return trace

    def _shortlist(self, tuner: Tuner, state: TaskState, old: Candidate) -> list[Candidate]:
        search = state.search
        close = [each for each in search.fastest(MAX_BUILDS + 1) if search.times[each] <= state.seconds * CLOSE]
        # Only kernels that matter are worth a place beyond the first.
        count = self._builds if state.calls * state.seconds > 0.005 * tuner.latency else 1
        by_trace = {each.trace: each for each in [state.incumbent, *close] if each and each.trace != old.trace}
        return list(by_trace.values())[:count]

    def _program(self, selection: Mapping[TaskState, Candidate]) -> Program:
        kernels = {key: choice.kernel for key, choice in self.before.items()}
        for state, candidate in selection.items():
            key, task = state.info.key, state.search.space.task
            if (key, candidate.trace) not in self._lowered:
                self._lowered[key, candidate.trace] = lower_task(
                    task, new_schedule(task).replay(candidate.trace), self._target
                )
            kernels[key] = self._lowered[key, candidate.trace]
        return assemble(self._graph, kernels, self._target)

    def _time(self, programs: list[Program]) -> list[Array] | None:
        # A model whose outputs are all empty runs nothing, and one with many guards may have no sizes to run at.
        if not self._graph.calls or (programs[0].sizing and not programs[0].sizing.samples):
            return None
        return self._devices.time_models(programs, self._target.threads, self._timing_seconds)

    def _ratios(
        self, state: TaskState, selections: list[dict[TaskState, Candidate]], times: list[Array]
    ) -> dict[str, float]:
        """The time in place of each of the task's schedules, as a ratio to its time in the first build."""
        steps = [n for n, call in enumerate(self._graph.calls) if call.task.key == state.info.key]
        spent = [np.maximum(each[:, steps].sum(axis=1), 1e-9) for each in times]
        ratios = defaultdict(list)
        for selection, seconds in zip(selections, spent):
            ratios[selection[state].trace].append(float(np.median(seconds / spent[0])))
        return {trace: float(np.mean(found)) for trace, found in ratios.items()}

    @staticmethod
    def _replace_winner(tuner: Tuner, state: TaskState, best: Candidate, ratios: Mapping[str, float]) -> None:
        if state.incumbent and best.trace != state.incumbent.trace:
            tuner.set_winner(state, best, state.seconds * ratios[best.trace] / ratios.get(state.incumbent.trace, 1))
