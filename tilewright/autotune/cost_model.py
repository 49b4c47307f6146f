"""The cost model: gradient-boosted trees that guess, from features, how near a schedule is to its task's best.

A trial's label is the best time of its task divided by its own, and its weight is that label, so the model is most
exact where it matters. The trees that a job grows correct those of the starting model, which ships with the package.
"""

from __future__ import annotations

import gzip
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.dtypes import Array

if TYPE_CHECKING:
    import xgboost  # It takes a second to import, so a job's first trials do not wait for it.

STARTING_MODEL = Path(__file__).with_name("starting_model.json.gz")
MAX_ROWS = 3000  # The newest are kept.
MIN_ROWS = 8
FAILURE_WEIGHT = 0.1
UNINFORMED = 0.7

# One thread: OpenMP's others would go on spinning while a candidate is timed.
_PARAMETERS = {"nthread": 1, "max_depth": 5, "eta": 0.2, "min_child_weight": 1, "colsample_bynode": 0.4, "max_bin": 64}


class CostModel:
    def __init__(self, transfer: bool = False, seed: int = 0) -> None:
        """With `transfer`, it starts from the model that ships."""
        self._transfer, self._seed = transfer, seed % 2**31
        self._trees: xgboost.Booster | None = None
        self._rows: list[tuple[str, Sequence[float], float]] = []
        self._trained_on = 0

    @property
    def _start(self) -> xgboost.Booster | None:
        return starting_model() if self._transfer else None

    @property
    def is_informed(self) -> bool:
        return self._start is not None or self._trees is not None

    def add(self, task: str, features: Sequence[float], seconds: float | None) -> None:
        """Note a trial. A failed one has no time."""
        self._rows.append((task, features, math.inf if seconds is None else max(seconds, 1e-9)))

    def update(self) -> None:
        """Train again, if enough trials have arrived to repay that."""
        new, kept = len(self._rows) - self._trained_on, min(len(self._rows), MAX_ROWS)
        if kept >= MIN_ROWS and new >= max(4, kept // 25):
            self._trained_on = len(self._rows)
            self._trees = self.train(rounds=40, newest=MAX_ROWS)

    def train(self, rounds: int, newest: int | None = None, **parameters: Any) -> xgboost.Booster:
        import xgboost

        best: defaultdict[str, float] = defaultdict(lambda: math.inf)
        for task, _, seconds in self._rows:
            best[task] = min(best[task], seconds)
        rows = self._rows[-newest:] if newest else self._rows
        features = np.array([row[1] for row in rows], np.float32)
        labels = np.array([0 if math.isinf(seconds) else best[task] / seconds for task, _, seconds in rows])
        weights = np.maximum(labels, FAILURE_WEIGHT)
        data = xgboost.DMatrix(features, labels, weight=weights, base_margin=self._prior(features), nthread=1)
        return xgboost.train({**_PARAMETERS, "seed": self._seed, **parameters}, data, rounds)

    def predict(self, features: Sequence[Sequence[float]]) -> Array:
        """Scores between about 0 and 1, where 1 is as fast as the best."""
        matrix = np.array(features, np.float32)
        prior = self._prior(matrix)
        return prior if self._trees is None else _scores(self._trees, matrix, prior)

    def _prior(self, matrix: Array) -> Array:
        flat = np.full(len(matrix), UNINFORMED, np.float32)
        usable = self._start is not None and self._start.num_features() == matrix.shape[1]
        return _scores(self._start, matrix, flat) if usable and self._start is not None else flat


def _scores(trees: xgboost.Booster, matrix: Array, prior: Array) -> Array:
    return np.asarray(trees.inplace_predict(matrix, base_margin=prior))


@cache
def starting_model() -> xgboost.Booster | None:
    """None if the installed XGBoost cannot read it, in which case a job learns from nothing."""
    import xgboost

    trees = xgboost.Booster({"nthread": 1})
    try:
        trees.load_model(bytearray(gzip.decompress(STARTING_MODEL.read_bytes())))
    except (OSError, xgboost.core.XGBoostError):
        return None
    trees.set_param({"nthread": 1})
    return trees
