"""The search in one task's space: which candidates to measure next."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from tilewright.autotune.cost_model import CostModel
from tilewright.autotune.space import Candidate, Space

# Candidates that are made and scored for each one that is measured: fewer where a schedule has so many stages that
# making it costs a good part of measuring it.
OFFSPRING, FEW_OFFSPRING, LONG_TRACE = 3, 1.5, 2500
EXPLORATION = 0.125  # The share of trials that ignore the cost model.
PARENTS = 8
MAX_POOL = 1024


class Search:
    """Evolution: the fastest measured and the best-scored candidates breed, and the cost model picks among all
    that have not been measured. Without a model, it is random search."""

    def __init__(self, space: Space, model: CostModel | None) -> None:
        self.space, self._model = space, model
        self.seen: set[str] = set()  # Traces that have been measured, by this job or an earlier one.
        self.times: dict[Candidate, float] = {}
        self._seeds: Iterator[Candidate] = iter(())
        self._bred: list[Candidate] = []  # Since the last proposal.
        self._pool: dict[str, Candidate] = {}

    def seed(self, candidates: Iterable[Candidate]) -> None:
        """Measure these before anything else. None is made before its turn."""
        self._seeds = chain(self._seeds, candidates)

    def record(self, candidate: Candidate, seconds: float | None) -> None:
        self.seen.add(candidate.trace)
        if seconds is not None:
            self.times[candidate] = seconds

    def fastest(self, count: int) -> list[Candidate]:
        return sorted(self.times, key=self.times.__getitem__)[:count]

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates that have never been proposed. There are none once the space is used up."""
        picks: list[Candidate] = []

        def take(candidates: Iterable[Candidate], until: int) -> None:
            left = iter(candidates)
            while len(picks) < until and (candidate := next(left, None)):
                if candidate.trace not in self.seen:
                    self.seen.add(candidate.trace)
                    picks.append(candidate)

        take(self._seeds, count)
        if len(picks) < count and self._model is not None and self._model.is_informed:
            guided = len(picks) + sum(self.space.rng.random() >= EXPLORATION for _ in range(count - len(picks)))
            take(self._evolve(self._model, (guided - len(picks)) * self._offspring_each), guided)
        misses = 0
        while len(picks) < count and (found := self.space.random() if misses < 20 else self.space.unexplored()):
            misses += found.trace in self.seen
            take([found], count)
        if len(picks) < count:
            # All of the space has been sampled, but not all that was sampled has been measured.
            take([*self._pool.values(), *self.space.sampled], count)
        return picks

    def predicted_seconds(self, candidates: list[Candidate]) -> list[float | None]:
        if self._model is None or not self.times or not candidates or not self._model.is_informed:
            return [None] * len(candidates)
        best = min(self.times.values())
        valid = [candidate for candidate in candidates if not candidate.error]
        scores = dict(zip(valid, self._model.predict([each.features for each in valid]) if valid else ()))
        return [best / max(float(scores[each]), 0.01) if each in scores else None for each in candidates]

    def breed_ahead(self, count: int) -> bool:
        """Make one more of the offspring for a later proposal of `count`. False if there are enough."""
        if is_wanted := self._model is not None and bool(self.times) and len(self._bred) < count * self._offspring_each:
            self._bred.append(self._offspring(list(self._pool.values())))
        return is_wanted

    @property
    def _offspring_each(self) -> float:
        return FEW_OFFSPRING if any(len(each.trace) > LONG_TRACE for each in self.fastest(1)) else OFFSPRING

    def _evolve(self, model: CostModel, count: float) -> list[Candidate]:
        ranked, missing, self._bred = self._rank(model, self._bred), count - len(self._bred), []
        for _generation in range(2 if missing > 0 else 0):
            ranked = self._rank(model, [self._offspring(ranked) for _ in range(math.ceil(missing / 2))])
        return _varied(ranked)

    def _offspring(self, ranked: list[Candidate]) -> Candidate:
        space, rng = self.space, self.space.rng
        parents = self.fastest(PARENTS) + ranked[: PARENTS // 2]
        if not parents or (chance := rng.random()) < 0.15:
            return space.random()
        mother, father = rng.choices(parents, [1 / (1 + rank % PARENTS) for rank in range(len(parents))], k=2)
        return space.cross(mother, father) if chance < 0.3 else space.mutate(mother)

    def _rank(self, model: CostModel, newcomers: list[Candidate]) -> list[Candidate]:
        """The pool with its newcomers, best first."""
        everyone = {c.trace: c for c in [*self._pool.values(), *newcomers] if c.trace not in self.seen and not c.error}
        pool = list(everyone.values())
        if not pool:
            return []
        order = np.argsort(-model.predict([each.features for each in pool]), kind="stable")
        self._pool = {pool[n].trace: pool[n] for n in order[:MAX_POOL]}
        return list(self._pool.values())


def _varied(ranked: list[Candidate], window: int = 64) -> list[Candidate]:
    """The ranking, with near twins of a better candidate moved back, so that one batch tests several ideas."""
    first: list[Candidate] = []
    for candidate in ranked[:window]:
        choices = candidate.choices.items()
        if all(len(choices - other.choices.items()) > 1 for other in first):
            first.append(candidate)
    return first + ranked
