"""The end of a tuning job. Kernels were timed alone; here the finalists are timed where they will run.

The model is built several times over, with each task's first, second and further finalists, and the builds run in
turns. Each task keeps the schedule that was fastest in place. A last race sets the result against the model that
the job began with, and if that is faster, the job's winners are withdrawn.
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
from tilewright.autotune.tuner import MIN_GAIN, Contest, Tuner
from tilewright.dtypes import Array
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.runtime.program import Program
from tilewright.targets import Target
from tilewright.targets.lowered import Lowered, lower_task, new_schedule
from tilewright.targets.programs.assemble import assemble
from tilewright.tuning_logs import Trial, TuningLog

MAX_BUILDS = 4  # Beside the one that the job began with.
MAX_RACED_WEIGHT_BYTES = 400 << 20
CLOSE = 1.04  # A finalist is within this of its task's winner.


class Finals:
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
        self._race_seconds = max(budget * 0.025, 0.1)
        fit_in_memory = MAX_RACED_WEIGHT_BYTES // max(self.weight_bytes, 1) - 1
        self._builds = max(min(MAX_BUILDS if repeatable else int(0.04 * budget / build), fit_in_memory, MAX_BUILDS), 1)
        self.seconds_needed = (self._builds + 0.5) * build + 2 * self._race_seconds
        self.inferences_needed = 4 * (self._builds + 3)  # However slow the model, a race runs each build four times.

    def decide(self, tuner: Tuner, *, may_revert: bool) -> tuple[float | None, float | None]:
        """Settle the winners in the log. Returns the model's latency before the job, and after it."""
        contests = [contest for contest in tuner.contests if contest.incumbent]
        old = {contest: contest.search.space.replay(self._old_trace(contest)) for contest in contests}
        entries = {contest: self._finalists(tuner, contest, old[contest]) for contest in contests}
        tuner.check([(contest, each) for contest in contests for each in entries[contest]], math.inf)
        entries = {c: [each for each in entries[c] if c.checked.get(each.trace)] for c in contests}

        # A task with few finalists lends its place in the other builds to its old schedule.
        depth = max(map(len, entries.values()), default=0)
        lineups = [{c: entries[c][n] if n < len(entries[c]) else old[c] for c in contests} for n in range(depth)]
        times = self._race([self._first, *map(self._program, lineups)]) if lineups else None
        if times is not None:
            for contest in contests:
                ratios = self._ratios(contest, [old, *lineups], times)
                eligible = [*entries[contest], *[old[contest]] * (may_revert or not entries[contest])]
                # A change must earn its place, or noise would pick the winner.
                best = min(eligible, key=lambda each: ratios[each.trace] + MIN_GAIN * (each is not old[contest]))
                self._crown(tuner, contest, best, ratios)

        final = {contest: contest.incumbent for contest in contests if contest.incumbent}
        unchanged = all(final[contest].trace == old[contest].trace for contest in contests)
        times = self._race([self._first] if unchanged else [self._first, self._program(final)])
        if times is None:
            return None, None
        totals = [each.sum(axis=1) for each in times]
        before, ratio = float(np.median(totals[0])), float(np.median(totals[-1] / totals[0]))
        if ratio > 1 and may_revert:
            for contest in contests:
                self._crown(tuner, contest, old[contest], self._ratios(contest, [old, final], times))
            return before, before
        return before, before * ratio

    def compare_cuts(self, log: TuningLog, other: KernelGraph) -> tuple[float, float] | None:
        """A template tunes the stages as they were written, but `compile` can also merge them into the kernel `other`.

        This races the two, and logs the other's time on the winner's scale, so that `compile` takes the faster.
        Returns the other's latency and the faster one's.
        """
        [task], [(key, ours)] = other.tasks.values(), self.choices(self._graph).items()
        if task.key == key or ours.record is None or not ours.record.seconds:
            return None
        theirs = self._records.choose(task).kernel
        programs = [
            assemble(other, {task.key: theirs}, self._target),
            assemble(self._graph, {key: ours.kernel}, self._target),
        ]
        if (times := self._race(programs)) is None:
            return None
        ratio, before = float(np.median(times[1] / times[0])), float(np.median(times[0]))
        log.add_task(describe(task))
        log.crown(
            Trial(
                task.key, self._target.key, self._target.rule, theirs.schedule.trace, "ok", ours.record.seconds / ratio
            )
        )
        return before, before * min(ratio, 1)

    def choices(self, graph: KernelGraph) -> dict[str, Choice]:
        """What `compile` would now choose, without lowering again what has been lowered."""
        choices = {}
        for key, task in graph.tasks.items():
            winner = next(iter(self._records.winners(task)), None)
            known = winner and self._lowered.get((key, winner.trace))
            choices[key] = Choice(known, winner) if known else self._records.choose(task)
        return choices

    def _old_trace(self, contest: Contest) -> str:
        choice = self.before[contest.info.key]
        trace = choice.record.trace if choice.record else contest.workload.default_trace
        self._lowered[contest.info.key, trace] = choice.kernel
        return trace

    def _finalists(self, tuner: Tuner, contest: Contest, old: Candidate) -> list[Candidate]:
        search = contest.search
        close = [each for each in search.fastest(MAX_BUILDS + 1) if search.times[each] <= contest.seconds * CLOSE]
        # Only kernels that matter are worth a place beyond the first.
        count = self._builds if contest.calls * contest.seconds > 0.005 * tuner.latency else 1
        by_trace = {each.trace: each for each in [contest.incumbent, *close] if each and each.trace != old.trace}
        return list(by_trace.values())[:count]

    def _program(self, lineup: Mapping[Contest, Candidate]) -> Program:
        kernels = {key: choice.kernel for key, choice in self.before.items()}
        for contest, candidate in lineup.items():
            key, task = contest.info.key, contest.search.space.task
            if (key, candidate.trace) not in self._lowered:
                self._lowered[key, candidate.trace] = lower_task(
                    task, new_schedule(task).replay(candidate.trace), self._target
                )
            kernels[key] = self._lowered[key, candidate.trace]
        return assemble(self._graph, kernels, self._target)

    def _race(self, programs: list[Program]) -> list[Array] | None:
        # A model whose outputs are all empty runs nothing, and one with many requirements may have no sizes to run at.
        if not self._graph.calls or (programs[0].sizing and not programs[0].sizing.samples):
            return None
        return self._devices.race(programs, self._target.threads, self._race_seconds)

    def _ratios(
        self, contest: Contest, lineups: list[dict[Contest, Candidate]], times: list[Array]
    ) -> dict[str, float]:
        """The time in place of each of the task's schedules, as a ratio to its time in the first build."""
        steps = [n for n, call in enumerate(self._graph.calls) if call.task.key == contest.info.key]
        spent = [np.maximum(each[:, steps].sum(axis=1), 1e-9) for each in times]
        ratios = defaultdict(list)
        for lineup, seconds in zip(lineups, spent):
            ratios[lineup[contest].trace].append(float(np.median(seconds / spent[0])))
        return {trace: float(np.mean(found)) for trace, found in ratios.items()}

    @staticmethod
    def _crown(tuner: Tuner, contest: Contest, best: Candidate, ratios: Mapping[str, float]) -> None:
        if contest.incumbent and best.trace != contest.incumbent.trace:
            tuner.crown(contest, best, contest.seconds * ratios[best.trace] / ratios.get(contest.incumbent.trace, 1))
