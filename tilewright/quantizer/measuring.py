"""Running graphs with our own compiler, to see the ranges of their tensors and how far apart two graphs are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.autotune.calibration import Batch
from tilewright.autotune.output_error import Error
from tilewright.driver.compile import compile
from tilewright.dtypes import Array
from tilewright.errors import InputError
from tilewright.quantizer.outliers import Outliers
from tilewright.quantizer.placement import Layer
from tilewright.quantizer.ranges import Histogram
from tilewright.quantizer.writing import Recipe, write_switchable
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.passes.quantize_weights import Rounding, Use

Values: TypeAlias = Mapping[Value, Array]
Write: TypeAlias = Callable[[Graph], Any]  # From a graph to what `compile` takes, which may be that graph.


class Probe:
    """A compiled graph that returns some of its inner tensors beside its inputs and outputs."""

    def __init__(self, graph: Graph, tensors: Iterable[Value], write: Write, threads: int | None) -> None:
        outputs = tuple(dict.fromkeys([*graph.outputs, *(x for x in tensors if x not in graph.inputs)]))
        self.graph = replace(graph, outputs=outputs, output_names=tuple(map(str, range(len(outputs)))))
        # With no log, the result does not depend on what has been tuned.
        self._model = compile(write(self.graph), threads=threads, log=False)

    def __call__(self, batch: Batch) -> Values:
        self._model.reset()  # Runs that are compared must draw the same random numbers.
        return {x: batch[x.name] for x in self.graph.inputs} | dict(zip(self.graph.outputs, self._model.run(batch)))


def _row_errors(actual: Array, expected: Array) -> Array:
    """One for each row of floats along the last axis that is not all zeros, or else one for the whole."""
    if not dtypes.is_float(expected.dtype.name) or actual.shape != expected.shape or not expected.ndim:
        error = Error()
        error.add(actual, expected)
        return np.array([error.value])
    actual, expected = (np.where(np.isfinite(expected), x, 0).astype(np.float64) for x in (actual, expected))
    noise, signal = (np.linalg.norm(x, axis=-1).reshape(-1) for x in (actual - expected, expected))
    errors: Array = np.nan_to_num(noise[signal > 0] / signal[signal > 0], nan=np.inf)
    return errors


def observe(
    probe: Probe, tensors: Iterable[Value], outliers: Outliers, batches: Iterable[Batch], *, counting: bool
) -> dict[Value, Histogram]:
    histograms = {tensor: Histogram(counting=counting) for tensor in tensors}
    for n, batch in enumerate(batches):
        values = probe(batch)
        for tensor, histogram in histograms.items():
            if not histogram.add(values[tensor]):
                name = tensor.name or probe.graph.producers[tensor].sources[0]
                raise InputError(
                    f'the tensor "{name}" holds NaN or infinity on calibration batch {n}, so it has no range; '
                    "check the data, or keep the layers that read and write it in float"
                )
        outliers.add(values)
    return histograms


def compare(pairs: Iterable[tuple[Values, Values]], tensors: Iterable[Value]) -> dict[Value, float]:
    """The error of each tensor, from the actual and the expected values for each batch."""
    errors = {tensor: Error() for tensor in tensors}
    for actual, expected in pairs:
        for tensor, error in errors.items():
            error.add(actual[tensor], expected[tensor])
    return {tensor: error.value for tensor, error in errors.items()}


def rounding_errors(rounding: Rounding) -> dict[Use, float]:
    """For each use whose weights are rounded, how far that moves them."""
    errors: dict[Use, float] = {}
    for sharing, rounded in rounding.matrices:
        matrix, error = sharing[0].matrix, Error()
        group = rounded.scheme.group or len(matrix)
        for start, scales in zip(range(0, len(matrix), group), rounded.scales):
            rows = slice(start, start + group)
            error.add(rounded.steps[rows] * scales, np.ascontiguousarray(matrix[rows], np.float32))
        errors |= dict.fromkeys(sharing, error.value)
    return errors


class Mixer:
    """Tries any mixture of integer and float layers on a few batches, without compiling again."""

    def __init__(
        self, recipe: Recipe, layers: Sequence[Layer], batches: Sequence[Batch], write: Write, threads: int | None
    ) -> None:
        graph, self._switches = write_switchable(recipe, layers)
        inner = [value for switch in self._switches.values() for value in (switch.exact, switch.rounded)]
        self._probe, self._batches, self._outputs = Probe(graph, inner, write, threads), batches, graph.outputs
        self._expected: list[Values] = []
        errors = {layer: Error() for layer in layers}
        for batch in batches:
            values = self._run(batch, ())
            self._expected.append({output: values[output] for output in self._outputs})
            for layer, switch in self._switches.items():
                errors[layer].add(values[switch.rounded], values[switch.exact])
        self.own_errors = {layer: error.value for layer, error in errors.items()}  # Given the float model's operands.

    def error(self, integer: Collection[Layer]) -> float:
        """That of the worst output, with only these layers in integers."""
        actual = (self._run(batch, integer) for batch in self._batches)
        return max(compare(zip(actual, self._expected), self._outputs).values())

    def typical_error(self, integer: Collection[Layer]) -> float:
        """Likewise, but of each output's median row. Rows of padding can be far off, and mean nothing."""
        rows: dict[Value, list[Array]] = {output: [] for output in self._outputs}
        for batch, expected in zip(self._batches, self._expected):
            actual = self._run(batch, integer)
            for output, found in rows.items():
                found.append(_row_errors(actual[output], expected[output]))
        errors = map(np.concatenate, rows.values())
        return max((float(np.median(each)) for each in errors if each.size), default=0.0)

    def _run(self, batch: Batch, integer: Collection[Layer]) -> Values:
        flags = {switch.flag.name: np.array(layer in integer) for layer, switch in self._switches.items()}
        return self._probe(batch | flags)
