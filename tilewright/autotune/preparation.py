"""Setting up a job's tasks from what the log already knows: earlier trials, winners, and similar tasks."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tilewright.autotune.cost_model import MAX_ROWS, CostModel, starting_model
from tilewright.autotune.devices import make_workload
from tilewright.autotune.search import PARENTS, Search
from tilewright.autotune.space import Space
from tilewright.autotune.transfer import Neighbours, describe
from tilewright.autotune.tuner import TaskState
from tilewright.errors import ScheduleError
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.targets import Target
from tilewright.targets.lowered import TEMPLATE, Rule, recorded_schedule
from tilewright.tuning_logs import TaskInfo, Trial, TuningLog, shipped

MAX_RESUMED_TRIALS = 50_000  # Of all tasks together, the newest first.


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    strategy: str = "guided"
    transfer: bool = True  # Start from other tasks' winners and from a trained cost model.
    defaults: bool = True  # Start from the rule's default schedule.
    template: Rule | None = None
    own_rules: Mapping[str, Rule] = field(default_factory=dict)  # By key. Unlike a template, each has no rival.
    only: Collection[str] | None = None  # The keys of the tasks to tune, if not all.


def prepare(
    graph: KernelGraph,
    target: Target,
    log: TuningLog,
    settings: Settings,
    winners: Mapping[str, Trial | None],
    weight_bytes: int,
) -> tuple[list[TaskState], CostModel | None]:
    """The state of each task, and the cost model that they share. `winners` are the records in use so far."""
    tasks = {key: task for key, task in graph.tasks.items() if target.for_task(task) is target and task.is_tunable}
    tasks = {key: task for key, task in tasks.items() if settings.only is None or key in settings.only}
    infos = {key: describe(task) for key, task in tasks.items()}
    log.add_all(infos.values())
    guided = settings.strategy == "guided"
    model = CostModel(starting_model() if settings.transfer else None, settings.seed) if guided else None
    neighbours = _neighbours(log, target, infos) if guided and settings.transfer else None
    calls = Counter(call.task.key for call in graph.calls)

    states, training = [], []
    if neighbours is not None:
        training = [trial for trial in log.trials(target=target.key, limit=MAX_ROWS) if trial.task not in infos]
    for key, task in tasks.items():
        rng = random.Random(f"{settings.seed}:{key}")
        template = settings.own_rules.get(key, settings.template)
        rule = f"{TEMPLATE}{getattr(template, '__name__', 'user')}@1" if template else target.rule
        space = Space(task, target, template or target.schedule, rng, defaults=settings.defaults)
        state = TaskState(infos[key], make_workload(task, target, weight_bytes), Search(space, model), rule, calls[key])
        history = list(log.trials(key, target.key, limit=MAX_RESUMED_TRIALS // len(infos) + 1000))
        _resume(state, history, winners[key])
        if settings.defaults:
            rivals = [] if task.own_rule else [space.replay(state.workload.default_trace)]
            state.search.seed([*rivals, space.default()])
        if neighbours is not None:
            state.search.seed(space.near(decisions) for decisions in neighbours.decisions(infos[key]))
        states.append(state)
        training += history

    if model is not None and states:
        width = len(states[0].search.space.replay(states[0].workload.default_trace).features)
        rules = {target.rule, *(state.rule for state in states)}
        for trial in sorted(training, key=lambda trial: trial.created):
            if len(trial.features) == width and trial.rule in rules:
                model.add(trial.task, trial.features, trial.seconds)
    return states, model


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


def _neighbours(log: TuningLog, target: Target, ours: Mapping[str, TaskInfo]) -> Neighbours:
    """Winners for other hardware count too: they are only proposals, and are measured like any other."""

    def logged(key: str) -> Sequence[Trial]:
        targets = sorted(log.targets(key), key=lambda each: each != target.key)
        return next((found for each in targets if (found := log.winners(key, each))), [])

    known: list[tuple[TaskInfo, Callable[[], Sequence[Trial]]]] = [(i, partial(logged, i.key)) for i in log.tasks()]
    known += [(info, partial(list, [winner])) for info, winner in shipped.records()]
    return Neighbours(known, max((len(info.descriptor) for info in ours.values()), default=0))
