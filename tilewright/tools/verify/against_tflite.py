"""A TFLite model under verification, against LiteRT's reference kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from tilewright import dtypes
from tilewright.driver.opening import TfliteSource
from tilewright.driver.sources import ImportedSource, Source
from tilewright.dtypes import Array
from tilewright.errors import UnsupportedError
from tilewright.extras import pip_command
from tilewright.runtime.arrays import to_native
from tilewright.tools.verify.search import Arrays, Step, Subject, running


class TfliteSubject(Subject):
    def __init__(self, source: TfliteSource) -> None:
        try:
            from ai_edge_litert import interpreter
        except ImportError as error:
            raise UnsupportedError(
                f"verifying {source.model.name} needs LiteRT, which cannot be imported ({error}). "
                f"Install it with: {pip_command('ai-edge-litert')}"
            ) from None
        self.source, self._model, self._graph, self._litert = source, source.model, source.model.graph, interpreter
        self.framework = f"LiteRT {version('ai-edge-litert')}, with its reference kernels"
        self._names = {index: tensor.name for index, tensor in self._graph.tensors.items()}
        for node in (each for each in self._graph.nodes if each.operator == "VAR_HANDLE"):
            del self._names[node.outputs[0]]
        self._indices = {name: index for index, name in self._names.items()}
        self._given, self._content, self._kept = [*self._graph.inputs, *self._graph.variables], None, list[int]()
        if resources := [port.name for port in self._model.inputs[len(self._given) :]]:
            from tilewright.tools.verify.tflite_resources import with_resources_exposed

            self._content, olds, self._kept = with_resources_exposed(self._model)
            self._given += zip(resources, olds)

    def results(self) -> list[str]:
        return [self._names[index] for _, index in (*self._graph.outputs, *self._graph.variables)]

    def steps(self) -> list[Step]:
        def names(indices: Sequence[int]) -> tuple[str, ...]:
            return tuple(self._names[index] for index in indices if index in self._names)

        nodes = self._graph.nodes
        return [Step(x.name, x.operator, names(x.inputs), names([*x.outputs, *x.updates.values()])) for x in nodes]

    def outputs(self, inputs: Arrays) -> list[Array]:
        arrays = self._run(inputs, [*map(self._indices.__getitem__, self.results()), *self._kept], keep_all=False)
        offsets = self._model.offsets
        return [x - offsets[port.name] if port.name in offsets else x for port, x in zip(self._model.outputs, arrays)]

    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        real = [name for name in names if self._graph.tensors[self._indices[name]].dtype in dtypes.BITS]
        return dict(zip(real, self._run(inputs, [self._indices[name] for name in real], keep_all=True)))

    def exposing(self, inputs: Arrays, names: Sequence[str]) -> tuple[Source, Arrays]:
        whole = self._model.returning([(name, self._indices[name]) for name in names])
        function = replace(whole, build=lambda b, xs: whole.build(b, xs)[: len(names)], output_names=tuple(names))
        return ImportedSource(function), self._as_stored(inputs)

    def _as_stored(self, inputs: Arrays) -> Arrays:
        return {**inputs, **{name: inputs[name] + zero for name, zero in self._model.offsets.items()}}

    def _run(self, inputs: Arrays, indices: Sequence[int], *, keep_all: bool) -> list[Array]:
        """Each run has an interpreter of its own, and the values of the variables are among the inputs."""
        with running("LiteRT", self._model.name, RuntimeError, ValueError):
            interpreter = self._litert.Interpreter(
                None if self._content else self._model.name,
                self._content,
                experimental_op_resolver_type=self._litert.OpResolverType.BUILTIN_REF,
                experimental_preserve_all_tensors=keep_all,
            )
            # The public methods can set a variable only in the first subgraph.
            native, number = interpreter._interpreter, self._graph.number
            inputs = self._as_stored(inputs)
            given = [(index, to_native(inputs[name])) for name, index in self._given]
            for index, array in given:
                native.ResizeInputTensor(index, np.array(array.shape, np.int32), False, number)
            native.AllocateTensors(number)
            for index, array in given:
                native.SetTensor(index, array, number)
            native.Invoke(number)
            return [interpreter.get_tensor(index, number) for index in indices]
