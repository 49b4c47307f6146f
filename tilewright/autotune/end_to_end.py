"""The end of the search among schedules. Kernels were timed alone; here the best are timed where they will run.

Each task has a shortlist. The model is built several times over, with the first of each list, the second, and so on,
and the builds run in turns. Each task keeps the schedule that was fastest in place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.autotune.builds import Builds, Race
from tilewright.autotune.space import Candidate
from tilewright.autotune.transfer import describe
from tilewright.autotune.tuner import MIN_GAIN, TaskState, Tuner
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.runtime.program import Program
from tilewright.tuning_logs import Trial, TuningLog

MAX_BUILDS = 4  # Beside the one that the search began with.
MAX_WEIGHT_BYTES = 600 << 20  # Of all builds together.
CLOSE = 1.04  # A shortlisted candidate is within this of its task's winner.


class EndToEnd:
    def __init__(self, graph: KernelGraph, program: Program, builds: Builds, affordable: int) -> None:
        """`program` has the schedules that the job began with. There is time for `affordable` further builds."""
        self._graph, self._program, self._builds = graph, program, builds
        self.count = max(min(affordable, MAX_WEIGHT_BYTES // max(program.weights.nbytes, 1) - 1, MAX_BUILDS), 1)

    def decide(self, tuner: Tuner, *, may_revert: bool) -> dict[str, str]:
        """Settle the winners in the log. Returns the traces of those that are new."""
        states = [state for state in tuner.states if state.incumbent]
        old = {state: self._first(state) for state in states}
        shortlists = {state: self._shortlist(tuner, state, old[state]) for state in states}
        tuner.check([(state, each) for state in states for each in shortlists[state]], math.inf)
        shortlists = {s: [each for each in shortlists[s] if s.checked.get(each.trace)] for s in states}

        # A task with a short list lends its place in the other builds to its old schedule.
        depth = max(map(len, shortlists.values()), default=0)
        selections = [{s: shortlists[s][n] if n < len(shortlists[s]) else old[s] for s in states} for n in range(depth)]
        programs = [
            self._builds.program(self._graph, {s.info.key: x.trace for s, x in each.items()}) for each in selections
        ]
        race = self._builds.race([self._program, *programs]) if programs else None
        for state in states if race else ():
            assert race is not None
            ratios = self._ratios(state, [old, *selections], race)
            eligible = [*shortlists[state], *[old[state]] * (may_revert or not shortlists[state])]
            # A change must earn its place, or noise would pick the winner.
            best = min(eligible, key=lambda each: ratios[each.trace] + MIN_GAIN * (each is not old[state]))
            if state.incumbent and best.trace != state.incumbent.trace:
                tuner.set_winner(state, best, state.seconds * ratios[best.trace] / ratios.get(state.incumbent.trace, 1))
        return {s.info.key: s.incumbent.trace for s in states if s.incumbent and s.incumbent.trace != old[s].trace}

    def withdraw(self, tuner: Tuner, slowdown: float) -> None:
        """Put back the schedules that the job began with."""
        for state in tuner.states:
            if state.incumbent and state.incumbent.trace != (first := self._first(state)).trace:
                tuner.set_winner(state, first, state.seconds / slowdown)

    def _first(self, state: TaskState) -> Candidate:
        space = state.search.space
        return space.replay(self._builds.first(space.task).kernel.schedule.trace)

    def _shortlist(self, tuner: Tuner, state: TaskState, old: Candidate) -> list[Candidate]:
        search = state.search
        close = [each for each in search.fastest(MAX_BUILDS + 1) if search.times[each] <= state.seconds * CLOSE]
        # Only kernels that matter are worth a place beyond the first.
        count = self.count if state.calls * state.seconds > 0.005 * tuner.latency else 1
        by_trace = {each.trace: each for each in [state.incumbent, *close] if each and each.trace != old.trace}
        return list(by_trace.values())[:count]

    def _ratios(
        self, state: TaskState, selections: Sequence[Mapping[TaskState, Candidate]], race: Race
    ) -> dict[str, float]:
        """The time in place of each of the task's schedules, as a ratio to its time in the first build."""
        steps = [n for n, call in enumerate(self._graph.calls) if call.task.key == state.info.key]
        ratios = defaultdict(list)
        for n, selection in enumerate(selections):
            ratios[selection[state].trace].append(race.ratio(n, steps))
        return {trace: float(np.mean(found)) for trace, found in ratios.items()}


def compare_merged(
    builds: Builds, log: TuningLog, written: KernelGraph, merged: KernelGraph
) -> tuple[float, float] | None:
    """A template tunes the stages as they were `written`, but `compile` can also merge them into another kernel.

    This times the two, and logs the other's time on the winners' scale, so that `compile` takes the faster.
    Returns the other's latency and the faster one's. With dynamic sizes, each has a task for each shape bucket.
    """
    ours = {key: builds.choose(task) for key, task in written.tasks.items()}
    logged = [choice.record.seconds or 0 if choice.record else 0 for choice in ours.values()]
    if merged.tasks.keys() == ours.keys() or not all(logged):
        return None
    traces = {key: choice.kernel.schedule.trace for key, choice in ours.items()}
    if (race := builds.race([builds.program(merged), builds.program(written, traces)])) is None:
        return None
    steps, target = np.maximum(np.median(race.times[0], axis=0), 1e-12), builds.target
    for call, share in zip(merged.calls, (steps / steps.sum()).tolist()):
        seconds, trace = share * sum(logged) / race.ratio(1), builds.first(call.task).kernel.schedule.trace
        log.add_task(describe(call.task))
        log.set_winner(Trial(call.task.key, target.key, target.rule, trace, "ok", seconds))
    return race.seconds(0), race.seconds(0) * min(race.ratio(1), 1)
