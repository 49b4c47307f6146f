"""Running graphs with our own compiler, to see the ranges of their tensors and how far apart two graphs are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.autotune.calibration import MAX_KEPT, MAX_KEPT_BYTES, Batch, Calibration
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


class Calls(Calibration):
    """Data for a model with state. A call may need those before it, so the batches that are kept are the first."""

    def first(self) -> Iterator[Batch]:
        opening, size = list[Batch](), 0
        for batch in super().first():
            size += sum(array.nbytes for array in batch.values())
            if not opening or (len(opening) < MAX_KEPT and size <= MAX_KEPT_BYTES):
                opening.append({name: array.copy() for name, array in batch.items()})
            yield batch
        self.kept = opening


def visible_outputs(graph: Graph) -> dict[str, Value]:
    """Those that a caller gets, which leaves out the state."""
    return dict(zip(graph.output_names, graph.outputs[: len(graph.outputs) - len(graph.state)]))


class Probe:
    """A compiled graph that returns some of its inner tensors beside its inputs and outputs."""

    def __init__(self, graph: Graph, tensors: Iterable[Value], write: Write, threads: int | None) -> None:
        self._inputs = graph.inputs[: len(graph.inputs) - len(graph.state)]
        inner = (x for x in tensors if x not in self._inputs)
        outputs = (
            *dict.fromkeys([*visible_outputs(graph).values(), *inner]),
            *(graph.outputs[given] for _, given in graph.state_pairs),
        )
        self.graph = replace(graph, outputs=outputs, output_names=tuple(map(str, range(len(outputs)))))
        # With no log, the result does not depend on what has been tuned.
        self._model = compile(write(self.graph), threads=threads, log=False)

    def reset(self) -> None:
        """Runs that are compared must start from the same state, and draw the same random numbers."""
        self._model.reset()

    def __call__(self, batch: Batch) -> Values:
        return {x: batch[x.name] for x in self._inputs} | dict(zip(self.graph.outputs, self._model.run(batch)))

    def errors(self, reference: Probe, batches: Iterable[Batch]) -> dict[Value, float]:
        """Of each tensor that this one returns. Each carries its own state, so errors that build up there count."""
        self.reset()
        reference.reset()
        return compare(((self(batch), reference(batch)) for batch in batches), visible_outputs(self.graph).values())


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
    probe.reset()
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
        self._probe, self._batches = Probe(graph, inner, write, threads), batches
        self._outputs = tuple(visible_outputs(graph).values())
        self._expected: list[Values] = []
        errors = {layer: Error() for layer in layers}
        for values in self._run(()):
            self._expected.append({output: values[output] for output in self._outputs})
            for layer, switch in self._switches.items():
                errors[layer].add(values[switch.rounded], values[switch.exact])
        self.own_errors = {layer: error.value for layer, error in errors.items()}  # Given the float model's operands.

    def error(self, integer: Collection[Layer]) -> float:
        """That of the worst output, with only these layers in integers."""
        return max(compare(zip(self._run(integer), self._expected), self._outputs).values())

    def typical_error(self, integer: Collection[Layer]) -> float:
        """Likewise, but of each output's median row. Rows of padding can be far off, and mean nothing."""
        rows: dict[Value, list[Array]] = {output: [] for output in self._outputs}
        for actual, expected in zip(self._run(integer), self._expected):
            for output, found in rows.items():
                found.append(_row_errors(actual[output], expected[output]))
        errors = map(np.concatenate, rows.values())
        return max((float(np.median(each)) for each in errors if each.size), default=0.0)

    def _run(self, integer: Collection[Layer]) -> Iterator[Values]:
        flags = {switch.flag.name: np.array(layer in integer) for layer, switch in self._switches.items()}
        self._probe.reset()
        return (self._probe(batch | flags) for batch in self._batches)
