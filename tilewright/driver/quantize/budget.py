"""Mixed precision: choosing the layers that stay in float so that a model meets an error budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilewright.driver.quantize.placement import Layer

MARGIN = 0.98  # A choice that fails is followed by one that aims this much lower than seems needed.


def fit_budget(
    sensitivities: Mapping[Layer, float],
    budget: float,
    estimate: Callable[[Sequence[Layer]], float],
    measure: Callable[[Sequence[Layer]], float],
    track: Callable[[Sequence[Layer]], Iterable[Layer]],
) -> list[Layer]:
    """Layers that can be in integers together. Unless there are none, they are the last that `measure` was given.

    Both functions give the error with some layers in integers: `estimate` cheaply, and `measure` for certain.
    """
    target, ranking = budget, sorted(sensitivities, key=sensitivities.__getitem__)
    while True:
        chosen = list(_affordable(track([each for each in ranking if sensitivities[each] <= target]), target, estimate))
        if not chosen or (error := measure(chosen)) <= budget:
            return chosen
        if estimated := estimate(chosen):
            target = MARGIN * estimated * budget / error
        else:  # The estimate sees nothing of this error, so only measuring can tell.
            ranking = chosen[: len(chosen) // 2]


def _affordable(
    ranking: Iterable[Layer], target: float, estimate: Callable[[Sequence[Layer]], float]
) -> Iterator[Layer]:
    """From the least sensitive layer up, each that still fits. Errors do not simply add, so each step is tried."""
    chosen: list[Layer] = []
    for layer in ranking:
        if estimate([*chosen, layer]) <= target:
            chosen.append(layer)
            yield layer
