"""A task's search space: all the schedules that a rule can make, each named by the decisions that lead to it."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import TilewrightError
from tilewright.relay_like.planning.kernels import Task
from tilewright.schedule.sampling import Decision, Sampler, distance, following, take_defaults
from tilewright.targets import Target
from tilewright.targets.lowered import Rule, new_schedule


@dataclass(frozen=True, eq=False)
class Candidate:
    trace: str
    decisions: tuple[Decision, ...]
    features: tuple[float, ...]
    error: str = ""  # Why the rule could not finish with these decisions.

    @property
    def choices(self) -> dict[str, Any]:
        return {decision.name: decision.value for decision in self.decisions}


class Space:
    """With `defaults` off, a decision that nothing settles is drawn at random rather than taken from the rule."""

    def __init__(self, task: Task, target: Target, rule: Rule, rng: random.Random, *, defaults: bool = True) -> None:
        self.task, self.target, self.rule, self.rng = task, target, rule, rng
        self._fallback: Sampler = take_defaults if defaults else self._at_random
        # The decisions met so far form a tree, which finds a known candidate without running the rule again.
        self._root = _Branch()
        self.sampled: list[Candidate] = []

    def default(self) -> Candidate:
        return self._sample(take_defaults)

    def random(self) -> Candidate:
        return self._sample(self._at_random)

    def near(self, preferred: Mapping[str, Any]) -> Candidate:
        """The candidate that decides most like `preferred`, which may come from another task."""
        return self._sample(following(preferred, self._fallback))

    def mutate(self, parent: Candidate) -> Candidate:
        """Change one decision, or now and then more; mostly to a value close by."""
        preferred = parent.choices
        free = [decision for decision in parent.decisions if len(decision.options) > 1]
        for decision in self.rng.sample(free, min(len(free), self.rng.choice((1, 1, 1, 2, 2, 3)))):
            others = sorted(
                (o for o in decision.options if o != decision.value), key=lambda o: distance(o, decision.value)
            )
            preferred[decision.name] = self.rng.choice(others[:3] if self.rng.random() < 0.5 else others)
        return self.near(preferred)

    def cross(self, mother: Candidate, father: Candidate) -> Candidate:
        return self.near(mother.choices | {name: x for name, x in father.choices.items() if self.rng.random() < 0.5})

    def unexplored(self) -> Candidate | None:
        """A candidate that has not been sampled yet, or None if the space has no more."""
        branch = self._root
        if branch.is_complete:
            return None
        preferred = {}
        while branch.question:
            name, options, _ = branch.question
            preferred[name] = self.rng.choice(
                [o for o in options if o not in branch.children or not branch.children[o].is_complete]
            )
            branch = branch.children.get(preferred[name], _Branch())
        return self._sample(following(preferred, self._at_random))

    def replay(self, trace: str) -> Candidate:
        """A candidate from a log. It may come from another rule, whose decisions this one then tries to follow."""
        schedule = new_schedule(self.task).replay(trace)
        own = self.near({decision.name: decision.value for decision in schedule.decisions})
        return own if own.trace == trace else Candidate(trace, own.decisions, self.target.features(schedule))

    def _at_random(self, name: str, options: tuple[Any, ...], default: Any) -> Any:
        return self.rng.choice(options)

    def _sample(self, sampler: Sampler) -> Candidate:
        path, answers = [self._root], {}

        def answer(name: str, options: tuple[Any, ...], default: Any) -> Any:
            if name not in answers:
                path[-1].question = name, options, default
                answers[name] = sampler(name, options, default)
                path.append(path[-1].children.setdefault(answers[name], _Branch()))
            return answers[name]

        while path[-1].question:
            answer(*path[-1].question)
        if path[-1].candidate is not None:
            return path[-1].candidate
        schedule = new_schedule(self.task, answer)
        try:
            self.rule(schedule)
            candidate = Candidate(schedule.trace, tuple(schedule.decisions), self.target.features(schedule))
        except TilewrightError as error:
            candidate = Candidate(schedule.trace, tuple(schedule.decisions), (), str(error))
        path[-1].candidate = candidate
        self.sampled.append(candidate)
        for branch in reversed(path):
            options = branch.question[1] if branch.question else ()
            branch.is_complete = len(branch.children) == len(options) and all(
                c.is_complete for c in branch.children.values()
            )
        return candidate


class _Branch:
    """A point in a rule's run. Either it asks a question, and each answer leads to a child, or it ends."""

    def __init__(self) -> None:
        self.question: tuple[str, tuple[Any, ...], Any] | None = None
        self.children: dict[Any, _Branch] = {}
        self.candidate: Candidate | None = None
        self.is_complete = False  # Every candidate beneath it has been sampled.
