"""Setting up a job's tasks from what the log already knows: earlier trials, winners, and similar tasks."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from tilewright.autotune.cost_model import MAX_ROWS, CostModel
from tilewright.autotune.devices import make_workload
from tilewright.autotune.search import PARENTS, Search
from tilewright.autotune.space import Space
from tilewright.autotune.transfer import Neighbours, describe
from tilewright.autotune.tuner import TaskState
from tilewright.dtypes import Array
from tilewright.errors import ScheduleError
from tilewright.relay_like.planning.kernels import KernelCall, KernelGraph, Task
from tilewright.targets import Target
from tilewright.targets.libraries import LIBRARY
from tilewright.targets.lowered import TEMPLATE, Rule, recorded_schedule
from tilewright.te.index import as_index
from tilewright.tuning_logs import TaskInfo, Trial, TuningLog, shipped

MAX_RESUMED_TRIALS = 5000  # Of one task, the newest first.
RARE = 0.01  # What a shape bucket counts for, if no sample needs it.


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    strategy: str = "guided"
    transfer: bool = True  # Start from other tasks' winners and from a trained cost model.
    defaults: bool = True  # Start from the rule's default schedule.
    template: Rule | None = None
    own_rules: Mapping[str, Rule] = field(default_factory=dict)  # By key. Unlike a template, each has no rival.
    only: Collection[str] | None = None  # The keys of the tasks to tune, if not all.
    shipped: bool = False  # Start from the records that ship.


class Tasks:
    """The state of each task that a job has met, in any of its plans, and the cost model that they share."""

    def __init__(
        self,
        target: Target,
        log: TuningLog,
        settings: Settings,
        winner: Callable[[Task], Trial | None],
        weight_bytes: int,
    ) -> None:
        """`winner` gives the record that is in use so far."""
        self._target, self._log, self._settings, self._winner = target, log, settings, winner
        self._weight_bytes, self._states = weight_bytes, dict[str, TaskState]()
        self.model = CostModel(settings.transfer, settings.seed) if settings.strategy == "guided" else None
        self._neighbours = _neighbours(log, target) if self.model and settings.transfer else None
        self._others = list(log.trials(target=target.key, limit=MAX_ROWS)) if self._neighbours else []
        self._space = cache(self._new_space)
        self.inputs: Mapping[str, Mapping[int, Array]] = {}  # From the samples, for the tasks that need them.
        self.sizes: Sequence[Mapping[str, int]] = ()  # Of the samples.

    def states(self, graph: KernelGraph) -> list[TaskState]:
        """Of those of its tasks that are to be tuned."""
        calls = defaultdict[str, float](float)
        for call, repeats in zip(graph.calls, graph.repeats()):
            calls[call.task.key] += self.frequency(call, graph) * repeats
        tasks = [task for task in graph.tasks.values() if self._is_tuned(task)]
        states = [self.state(task) for task in tasks]
        self._log.add_all(state.info for state in states)
        for state in states:
            state.calls = max(calls[state.info.key], RARE)
        return states

    def state(self, task: Task) -> TaskState:
        if task.key not in self._states:
            self._states[task.key] = self._new_state(task)
        return self._states[task.key]

    def can_measure(self, task: Task) -> bool:
        return task.key in self._states or (self._is_tuned(task) and not self._space(task).default().error)

    def frequency(self, call: KernelCall, graph: KernelGraph) -> float:
        """The share of the samples for which a call runs. It is less than 1 only for a shape bucket."""
        if not (self.sizes and graph.sizes and call.when.terms):
            return 1
        symbols = graph.sizes.dimensions
        points = ({x: as_index(sizes.get(d.name, x.typical)) for x, d in symbols.items()} for sizes in self.sizes)
        return sum(call.when.substitute(point).typical >= 0 for point in points) / len(self.sizes)

    def seconds_by_call(self, graph: KernelGraph) -> list[float]:
        """As far as they have been measured."""
        known = {key: state.seconds for key, state in self._states.items()}
        return [known.get(x.task.key, 0) * self.frequency(x, graph) * n for x, n in zip(graph.calls, graph.repeats())]

    def _is_tuned(self, task: Task) -> bool:
        only = self._settings.only
        return self._target.for_task(task) is self._target and task.is_tunable and (only is None or task.key in only)

    def _template(self, task: Task) -> Rule | None:
        return self._settings.own_rules.get(task.key, self._settings.template)

    def _new_space(self, task: Task) -> Space:
        rng, rule = random.Random(f"{self._settings.seed}:{task.key}"), self._template(task) or self._target.schedule
        return Space(task, self._target, rule, rng, defaults=self._settings.defaults)

    def _new_state(self, task: Task) -> TaskState:
        target, template, space, info = self._target, self._template(task), self._space(task), describe(task)
        rule = f"{TEMPLATE}{getattr(template, '__name__', 'user')}@1" if template else target.rule
        default = None if template or space.default().error else space.default().trace
        workload = make_workload(task, target, self._weight_bytes, default, self.inputs.get(task.key))
        state = TaskState(info, workload, Search(space, self.model), rule)
        history = list(self._log.trials(task.key, target.key, limit=MAX_RESUMED_TRIALS))
        _resume(state, history, self._winner(task))
        rival = space.default() if default else space.replay(workload.default_trace)
        if self._settings.defaults:
            state.search.seed([space.default()] if task.own_rule else [rival, space.default()])
        # The cost model has never seen a library, and would not propose one.
        if calls := {name: True for name in space.default().choices if name.endswith(f".{LIBRARY}")} if default else {}:
            state.search.seed([space.near(calls)])
        if self._neighbours is not None:
            state.search.seed(space.near(decisions) for decisions in self._neighbours.decisions(info))
        known = {trial.uid for trial in self._others}
        for trial in [*self._others * (not self._states), *(each for each in history if each.uid not in known)]:
            if self.model and len(trial.features) == len(rival.features) and trial.rule in (rule, target.rule):
                self.model.add(trial.task, trial.features, trial.seconds)
        return state


def _resume(state: TaskState, history: Sequence[Trial], winner: Trial | None) -> None:
    search = state.search
    search.seen.update(trial.trace for trial in history)
    timed = sorted((trial for trial in history if trial.status == "ok"), key=lambda trial: trial.seconds or 0)
    for trial in timed[:PARENTS]:
        with suppress(ScheduleError):
            schedule = recorded_schedule(search.space.task, search.space.target, trial.rule, trial.trace)
            search.record(search.space.replay(schedule.trace), trial.seconds)
    if winner is not None and winner.seconds and history:
        state.incumbent, state.seconds = search.space.replay(winner.trace), winner.seconds
        state.checked[winner.trace] = True
        search.record(state.incumbent, winner.seconds)
    elif winner is not None or search.times:
        # A shipped record, or the best of a job that ended before it had a winner, has yet to be checked here.
        first = search.space.replay(winner.trace) if winner else search.fastest(1)[0]
        search.seen.discard(first.trace)
        search.seed([first])


def _neighbours(log: TuningLog, target: Target) -> Neighbours:
    """Winners for other hardware count too: they are only proposals, and are measured like any other."""

    def logged(key: str) -> Sequence[Trial]:
        targets = sorted(log.targets(key), key=lambda each: each != target.key)
        return next((found for each in targets if (found := log.winners(key, each))), [])

    known: list[tuple[TaskInfo, Callable[[], Sequence[Trial]]]] = [(i, partial(logged, i.key)) for i in log.tasks()]
    known += [(info, partial(list, [winner])) for info, winner in shipped.records()]
    return Neighbours(known)
