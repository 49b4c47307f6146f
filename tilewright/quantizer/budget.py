"""Mixed precision: choosing the layers that stay in float so that a model meets an error budget."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from tilewright.quantizer.placement import Layer

Layers: TypeAlias = tuple[Layer, ...]
Gauge: TypeAlias = Callable[[Layers], float]  # The model's error with these layers in integers.

MARGIN = 0.98  # A choice that fails is followed by one that aims this much lower than seems needed.


def fit_budget(
    sensitivities: Mapping[Layer, float],
    budget: float,
    estimate: Gauge,
    measure: Gauge,
    track: Callable[[Layers], Iterable[Layer]],
) -> Layers:
    """Layers that can be in integers together, if any can. `estimate` is cheap, and `measure` has the last word."""
    target, ranking = budget, tuple(sorted(sensitivities, key=sensitivities.__getitem__))
    while True:
        ranking = tuple(layer for layer in ranking if sensitivities[layer] <= target)
        chosen = ranking[: bisect_right(range(len(ranking)), target, key=lambda n: estimate(ranking[: n + 1]))]
        # Neighbours share their rounding, so a layer further on may cost next to nothing.
        for layer in track(ranking[len(chosen) + 1 :]):
            if estimate((*chosen, layer)) <= target:
                chosen = (*chosen, layer)
        if not chosen or (error := measure(chosen)) <= budget:
            return chosen
        if estimated := estimate(chosen):
            target = MARGIN * estimated * budget / error
        else:  # The estimate sees nothing of this error, so only measuring can tell.
            ranking = chosen[: len(chosen) // 2]
