"""The search in one task's space: which candidates to measure next."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tilewright.autotune.cost_model import CostModel
from tilewright.autotune.space import Candidate, Space

OFFSPRING = 5  # Candidates that are made and scored for each one that is measured.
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
        self._seeds: list[Candidate] = []
        self._pool: dict[str, Candidate] = {}

    def seed(self, candidates: Iterable[Candidate]) -> None:
        """Measure these before anything else."""
        self._seeds += candidates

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
            for candidate in candidates:
                if len(picks) < until and candidate.trace not in self.seen:
                    self.seen.add(candidate.trace)
                    picks.append(candidate)

        take(self._seeds, count)
        self._seeds = [candidate for candidate in self._seeds if candidate.trace not in self.seen]
        if self._model is not None and self._model.is_informed:
            guided = len(picks) + sum(self.space.rng.random() >= EXPLORATION for _ in range(count - len(picks)))
            take(self._evolve(self._model, (guided - len(picks)) * OFFSPRING), guided)
        misses = 0
        while len(picks) < count and (found := self.space.random() if misses < 20 else self.space.unexplored()):
            misses += found.trace in self.seen
            take([found], count)
        if len(picks) < count:
            # All of the space has been sampled, but not all that was sampled has been measured.
            take([*self._pool.values(), *self.space.sampled], count)
        return picks

    def predicted_seconds(self, candidates: list[Candidate]) -> list[float | None]:
        if self._model is None or not self._model.is_informed or not self.times or not candidates:
            return [None] * len(candidates)
        best = min(self.times.values())
        valid = [candidate for candidate in candidates if not candidate.error]
        scores = dict(zip(valid, self._model.predict([each.features for each in valid]) if valid else ()))
        return [best / max(float(scores[each]), 0.01) if each in scores else None for each in candidates]

    def _evolve(self, model: CostModel, count: int) -> list[Candidate]:
        space, rng = self.space, self.space.rng
        ranked = self._rank(model, [space.random() for _ in range(count // 5)])
        for _generation in range(2):
            parents = self.fastest(PARENTS) + ranked[: PARENTS // 2] or [space.random()]
            weights = [1 / (1 + rank % PARENTS) for rank in range(len(parents))]
            pairs = [rng.choices(parents, weights, k=2) for _ in range(math.ceil(count * 0.4))]
            ranked = self._rank(model, [space.cross(a, b) if rng.random() < 0.2 else space.mutate(a) for a, b in pairs])
        return _varied(ranked)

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
