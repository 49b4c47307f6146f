"""The tuning loop: spend the budget where there is most to gain, and log every trial as it ends."""

from __future__ import annotations

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.autotune import wire
from tilewright.autotune.cost_model import CostModel
from tilewright.autotune.devices import Devices, Outcome, Request, Workload
from tilewright.autotune.search import Search
from tilewright.autotune.space import Candidate
from tilewright.autotune.transfer import NEIGHBOURS
from tilewright.te.intrinsic import INTRINSICS, TensorIntrin
from tilewright.tuning_logs import TaskInfo, Trial, TuningLog

MIN_GAIN = 0.01  # A candidate must beat the incumbent in its second timing by this much.
PATIENCE = 384  # A task has converged after this many trials without a new winner.
MAX_FAILED_STARTS = 16
MAX_RETIMED = 2  # Candidates from one batch that get a second timing.
MAX_BORROWED = 2  # Candidates in one batch that follow the winners of other tasks.
NOTHING_LEFT = 0.03  # The share of the time above the roofline, below which a search is pointless.
LEAST_EFFORT = 0.05  # Seconds.
GRACE_SECONDS = 0.3  # A candidate that is found at the very end is still worth its second timing.


@dataclass(eq=False)
class TaskState:
    """One task in a job. All its times are on one scale: a measured ratio to the incumbent, times the incumbent's."""

    info: TaskInfo
    workload: Workload
    search: Search
    rule: str
    calls: float = 1  # In one inference, on average.
    incumbent: Candidate | None = None  # The best so far, which is the winner in the log.
    seconds: float = 0  # The incumbent's.
    checked: dict[str, bool] = field(default_factory=dict)  # Whether a trace gives the right output.
    trials: int = 0  # In this job.
    stale: int = 0  # Trials since the last new winner.
    momentum: float = 0  # The share of its time that recent batches have saved.
    exhausted: bool = False
    floor: float = 0  # The seconds that the roofline allows, if that is known.
    effort: float = 0  # The seconds that a trial has lately taken the job.
    borrowed: set[Candidate] = field(default_factory=set)  # Winners of other tasks, whose decisions it has tried.
    intrinsics: dict[str, TensorIntrin] = field(default_factory=dict)  # Those that `workload` carries.

    @property
    def is_finished(self) -> bool:
        return self.exhausted or self.stale >= (PATIENCE if self.incumbent else MAX_FAILED_STARTS)

    def request(self, candidate: Candidate, baseline: Candidate | None, *, thorough: bool) -> Request:
        """A template may declare intrinsics as it runs, so the workload gains each when a trace first names it."""
        used = [self.workload.default_trace, *(each.trace for each in (candidate, baseline) if each)]
        traces = json.dumps(list(map(json.loads, used)))
        named = {name: each for name, each in INTRINSICS.declared_by_users().items() if json.dumps(name) in traces}
        if named.keys() - self.intrinsics.keys():
            self.intrinsics |= named
            self.workload = replace(self.workload, intrinsics=wire.dump_expressions(self.intrinsics))
        return Request(self.workload, candidate.trace, baseline.trace if baseline else None, self.seconds, thorough)


class Tuner:
    def __init__(
        self,
        devices: Devices,
        log: TuningLog,
        model: CostModel | None,
        on_trial: Callable[[], object] = lambda: None,
    ) -> None:
        self._devices, self._log, self._model, self._on_trial = devices, log, model, on_trial
        self.states: Sequence[TaskState] = ()
        self.stopped = ""  # Why it ended before its budget did.
        self.trials = 0
        self.failures: Counter[str] = Counter()
        self.job = secrets.token_hex(6)

    @property
    def latency(self) -> float:
        """The model's time, as far as its kernels' times tell."""
        return sum(state.calls * state.seconds for state in self.states)

    def begin(self, deadline: float, trials: float) -> None:
        """Give every task a starting point, the largest first, with at most half of the trials."""
        size = self._devices.batch_size
        unknown = sorted(
            (s for s in self.states if not (s.incumbent or s.trials)), key=lambda s: -s.calls * s.info.flops
        )
        unknown = unknown[: len(unknown) if math.isinf(trials) else int(max(max(trials // 2, 1) - self.trials, 0))]
        if not self.trials:  # The largest gets one however short the budget is.
            self._batch(dict.fromkeys(unknown[:1], 1), math.inf)
            del unknown[:1]
        for first in range(0, len(unknown), size):
            if time.monotonic() < deadline:
                self._batch(dict.fromkeys(unknown[first : first + size], 1), math.inf)

    def run(self, deadline: float, trials: float, spare_inferences: int = 0) -> None:
        """Tune until `time.monotonic()` reaches the deadline, or the trials are spent, or nothing is left to gain.

        It stops early enough for `spare_inferences` runs of the model, if that costs at most half of its time.
        """
        size, halfway = self._devices.batch_size, (time.monotonic() + deadline) / 2
        self.begin(halfway, trials)
        deadline = max(deadline - spare_inferences * self.latency, halfway)
        while (began := time.monotonic()) < deadline and self.trials < trials:
            unfinished = [state for state in self.states if not state.is_finished]
            self.stopped = self._reason_to_stop(unfinished)
            if self.stopped:
                return
            if self._model is not None:
                self._model.update()
            state, done = max(unfinished, key=self._expected_gain), self.trials
            self._borrow(state)
            self._devices.meanwhile = partial(state.search.breed_ahead, size)
            self._batch({state: int(min(size if state.incumbent else 1, trials - self.trials))}, deadline)
            self._devices.meanwhile = lambda: False
            if deadline < math.inf:  # A job that is given only a number of trials does not look at the clock.
                state.effort = (time.monotonic() - began) / max(self.trials - done, 1)

    def _borrow(self, state: TaskState) -> None:
        """What has just won on a similar kernel of the model is the likeliest to win on this one."""
        if self._model is None or state.incumbent is None:
            return
        others = [x for x in self.states if x is not state and x.rule == state.rule and x.stale < x.trials - 1]
        others.sort(key=lambda other: math.dist(other.info.descriptor, state.info.descriptor))
        winners = [x.incumbent for x in others[:NEIGHBOURS] if x.incumbent and x.incumbent not in state.borrowed]
        state.borrowed.update(winners := winners[:MAX_BORROWED])
        own = state.incumbent.choices
        state.search.seed(state.search.space.near(own | winner.choices) for winner in winners)

    def _reason_to_stop(self, unfinished: Sequence[TaskState]) -> str:
        if not unfinished:
            return "every kernel has converged, or used up its space"
        above = sum(state.calls * max(state.seconds - state.floor, 0) for state in unfinished)
        if (
            all(state.incumbent for state in unfinished)
            and any(x.floor for x in unfinished)
            and above < NOTHING_LEFT * self.latency
        ):
            return f"the roofline leaves less than {NOTHING_LEFT:.0%} to gain"
        return ""

    def set_winner(self, state: TaskState, candidate: Candidate, seconds: float) -> None:
        state.incumbent, state.seconds = candidate, seconds
        self._log.set_winner(self._trial(state, candidate, Outcome("ok", seconds)))

    def check(self, entries: Sequence[tuple[TaskState, Candidate]], deadline: float) -> None:
        """Check the outputs of these candidates, unless that has been done."""
        asked = {s.request(x, None, thorough=True): s for s, x in entries if x.trace not in s.checked}
        for request, outcome in self._devices.measure(list(asked), deadline):
            asked[request].checked[request.trace] = outcome.status == "ok"

    def _expected_gain(self, state: TaskState) -> float:
        """The seconds of latency that another batch on this task may save, for the time that it takes."""
        rates = [s.info.flops / s.seconds for s in self.states if s.incumbent]
        best_rate = max(*rates, 1) if rates else 1
        seconds = state.seconds or state.info.flops / best_rate
        # Without a roofline, the job's best rate stands in for it. A task that has just gained may again.
        room = 1 - (state.floor or state.info.flops / best_rate) / max(seconds, 1e-9)
        room = min(max(room, 0.02 if state.floor else 0.08), 0.5)
        gain = state.calls * seconds * (room / (1 + state.stale / 12 + state.trials / 48) + state.momentum)
        return gain / max(state.effort, LEAST_EFFORT)

    def _batch(self, counts: dict[TaskState, int], deadline: float) -> None:
        asked: dict[Request, tuple[TaskState, Candidate, float | None]] = {}
        for state, count in counts.items():
            candidates = state.search.propose(count)
            state.exhausted = not candidates
            state.momentum /= 2
            for candidate, predicted in zip(candidates, state.search.predicted_seconds(candidates)):
                if candidate.error:
                    self._record(state, candidate, Outcome("invalid", error=candidate.error), None)
                else:
                    request = state.request(candidate, state.incumbent, thorough=not state.incumbent)
                    asked[request] = state, candidate, predicted
        # A candidate that seems to beat the incumbent is checked and timed again, since luck seldom wins twice. Its
        # trial is logged after that, with the better knowledge, or as it stands if the job is stopped first.
        held: dict[Request, Outcome] = {}
        try:
            for request, outcome in self._devices.measure(list(asked), deadline):
                if request.baseline and outcome.seconds and outcome.seconds < request.baseline_seconds * (1 - MIN_GAIN):
                    held[request] = outcome
                    continue
                state, candidate, predicted = asked[request]
                self._record(state, candidate, outcome, predicted)
                if not request.baseline and outcome.seconds:
                    state.checked[candidate.trace] = True
                    self.set_winner(state, candidate, outcome.seconds)
            for request in sorted(held, key=lambda each: held[each].seconds or 0)[:MAX_RETIMED]:
                held[request] = self._time_again(*asked[request][:2], held[request], deadline)
        finally:
            for request, outcome in held.items():
                state, candidate, predicted = asked[request]
                self._record(state, candidate, outcome, predicted)

    def _time_again(self, state: TaskState, candidate: Candidate, first: Outcome, deadline: float) -> Outcome:
        if state.incumbent is None or (first.seconds or math.inf) >= state.seconds * (1 - MIN_GAIN):
            return first
        request = state.request(candidate, state.incumbent, thorough=True)
        for _, outcome in self._devices.measure([request], deadline + GRACE_SECONDS):
            state.checked[candidate.trace] = outcome.seconds is not None
            if outcome.seconds is not None and outcome.seconds < state.seconds * (1 - MIN_GAIN):
                state.momentum += 1 - outcome.seconds / state.seconds
                state.stale = 0
                self.set_winner(state, candidate, outcome.seconds)
            return outcome
        return first

    def _record(self, state: TaskState, candidate: Candidate, outcome: Outcome, predicted: float | None) -> None:
        self._log.add(self._trial(state, candidate, outcome, predicted))
        self.trials, state.trials, state.stale = self.trials + 1, state.trials + 1, state.stale + 1
        if outcome.seconds is None:
            self.failures[outcome.status] += 1
        state.search.record(candidate, outcome.seconds)
        if self._model is not None and candidate.features:
            self._model.add(state.info.key, candidate.features, outcome.seconds)
        self._on_trial()

    def _trial(self, state: TaskState, candidate: Candidate, outcome: Outcome, predicted: float | None = None) -> Trial:
        where = state.info.key, state.workload.target.key, state.rule
        return Trial(
            *where,
            candidate.trace,
            outcome.status,
            outcome.seconds,
            predicted,
            outcome.error,
            job=self.job,
            features=candidate.features,
        )
