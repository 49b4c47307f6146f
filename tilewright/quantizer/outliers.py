"""Operands that one scale cannot serve, because a few of their channels or rows are far larger than the rest.

Large channels are shrunk, and their weights grow to match, as in SmoothQuant. Each row is then scaled by its largest
element as the model runs. Neither factor is left inside the sum, so the product is still one of plain integers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.dtypes import Array
from tilewright.quantizer.grids import Grid, row_grid
from tilewright.quantizer.placement import Layer
from tilewright.relay_like.graph import Value

ENOUGH_STEPS = 8  # One scale serves a tensor if a typical element is at least this many steps from zero.
# A channel's effect is its peak times the norm of its weights. These are the limits that count, over the median's.
QUIETEST = 1 / 16  # A channel that was quieter in calibration may not be so in use.
LOUDEST = 64  # The weights of a louder one would leave too few steps for the others, in every row.


@dataclass(frozen=True, eq=False)
class RowScaling:
    """How the left operand of some products is brought between -1 and 1."""

    gains: Array | None  # One for each channel, by which the weights are divided. None if there are no weights.
    grid: Grid  # Of the scaled rows.


class Outliers:
    """Watches the left operands of products. What it keeps does not depend on the amount of data."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        readers = defaultdict(list)
        for layer in layers:
            if layer.node.op == "matmul" and layer.node.inputs[0] in layer.operands and not layer.convolutional:
                readers[layer.operands[0], layer.axis is not None].append(layer)
        # Products that read one tensor share its integers.
        self._groups = {tuple(group): _Sizes(by_channel) for (_, by_channel), group in readers.items()}

    @property
    def tensors(self) -> list[Value]:
        return [value for group in self._groups for layer in group for value in layer.operands]

    def add(self, values: Mapping[Value, Array]) -> None:
        for group, sizes in list(self._groups.items()):
            rights = [layer.node.inputs[1] for layer in group]
            # A product with a vector has no axis left for a row's scale.
            if any((values[x] if x.data is None else x.data).ndim < 2 for x in rights):
                del self._groups[group]
            else:
                sizes.add(values[group[0].operands[0]])

    def scalings(self, grids: Mapping[Value, Grid], dtype: str) -> dict[Layer, RowScaling]:
        """For the layers whose left operand would be left too few steps by its grid."""
        found: dict[Layer, RowScaling] = {}
        for group, sizes in self._groups.items():
            norms = np.sqrt(sum(map(self._energies, group)))
            effects = sizes.means * norms
            if not (effects.any() and np.isfinite(effects).all()):
                continue
            step = float(grids[group[0].operands[0]].scale)
            if np.median(effects[effects > 0]) < ENOUGH_STEPS * step * np.sqrt(np.mean(norms**2)):
                gains = _gains(sizes.peaks, norms) if sizes.by_channel else None
                found |= dict.fromkeys(group, RowScaling(gains, row_grid(sizes.is_signed, dtype)))
        return found

    def _energies(self, layer: Layer) -> Array:
        """For each channel of the operand, the sum of the squares of its weights."""
        if layer.axis is None:
            return np.ones(1)
        weights = np.asarray(layer.node.inputs[1].data)
        energies: Array = np.einsum("kn,kn->k", weights, weights, dtype=np.float64)
        return energies


def _gains(peaks: Array, norms: Array) -> Array:
    """A channel and its weights come out equally large, so that they share the burden of an outlier."""
    effects = peaks * norms
    median = np.median(effects[effects > 0])
    gains: Array = norms / np.sqrt(effects.clip(QUIETEST * median, LOUDEST * median))
    return gains.astype(np.float32)


class _Sizes:
    """The largest and the mean magnitude, of each channel or of a whole tensor."""

    def __init__(self, by_channel: bool) -> None:
        self.by_channel, self.is_signed = by_channel, False
        self.peaks: Array = np.zeros(1)
        self._totals: Array = np.zeros(1)
        self._rows = 0

    def add(self, values: Array) -> None:
        rows = np.abs(values).reshape(-1, values.shape[-1] if self.by_channel else 1)
        self.is_signed |= bool(values.min(initial=0) < 0)
        self.peaks = np.maximum(self.peaks, rows.max(0, initial=0))
        self._totals = self._totals + rows.sum(0, np.float64)
        self._rows += len(rows)

    @property
    def means(self) -> Array:
        return self._totals / max(self._rows, 1)
