"""An ONNX model under verification. Its external data stays in its files, so no size is too large to serialise."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright import dtypes
from tilewright.driver.sources import ImportedSource, Source
from tilewright.driver.verify_search import Arrays, Step, Subject, cause_of
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.onnx.functions import read_functions
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.reading import Reader
from tilewright.frontends.onnx.schemas import read_opsets
from tilewright.frontends.onnx.storage import ExternalData, read_proto
from tilewright.frontends.onnx.tensors import to_array
from tilewright.frontends.staging import Function


class OnnxSubject(Subject):
    def __init__(self, path: Path, source: Source) -> None:
        self.source, self._path, self._proto = source, path, read_proto(path)
        self._results = [value.name for value in self._proto.graph.output]
        self._runtime = _import_runtime()
        self.framework = (
            f"ONNX Runtime {self._runtime.__version__}, with graph optimisations off"
            if self._runtime
            else f"onnx.reference {onnx.__version__}, since ONNX Runtime is not installed"
        )

    def results(self) -> list[str]:
        return self._results

    def steps(self) -> list[Step]:
        nodes = self._read(self._results).nodes
        return [Step(x.name, x.operator, (*x.inputs, *x.captures), tuple(filter(None, x.outputs))) for x in nodes]

    def outputs(self, inputs: Arrays) -> list[Array]:
        if self._runtime:
            try:
                return self._run(inputs, self._results, os.fspath(self._path))
            except ModelError as error:
                # It lacks many dtypes and the newest opsets. If the inputs are at fault, the other fails too.
                runtime, self._runtime = self._runtime, None
                try:
                    results = self._run(inputs, self._results)
                except ModelError:
                    self._runtime = runtime
                    raise error from None
                warnings.warn(str(error), stacklevel=2)
                self.framework = f"onnx.reference {onnx.__version__}, since ONNX Runtime cannot run the model"
                return results
        return self._run(inputs, self._results)

    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        found = zip(names, self._run(inputs, names))
        return {name: x for name, x in found if isinstance(x, np.ndarray) and x.dtype.name in dtypes.BITS}

    def exposing(self, inputs: Arrays, names: Sequence[str]) -> tuple[Source, Arrays]:
        graph, name = self._read(names), os.fspath(self._path)
        function = Function(self.source.inputs, lambda b, values: graph.build(b, values, {}, name), tuple(names))
        return ImportedSource(function), inputs

    def _read(self, outputs: Sequence[str]) -> SourceGraph:
        proto = self._returning(outputs)
        opsets = read_opsets(proto.opset_import)
        reader = Reader(opsets, ExternalData(self._path), read_functions(proto, opsets))
        graph = reader.read(proto.graph)
        reader.refusals.raise_if_any(os.fspath(self._path))
        return graph

    def _returning(self, names: Iterable[str]) -> onnx.ModelProto:
        """The one proto is edited, since a copy would double whatever weights are inside it."""
        del self._proto.graph.output[:]
        self._proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
        return self._proto

    def _run(self, inputs: Arrays, names: Sequence[str], file: str | None = None) -> list[Any]:
        feeds = {name: np.asarray(array, array.dtype.newbyteorder("="), order="C") for name, array in inputs.items()}
        try:
            results = self._evaluator(names, file).run(list(names), feeds)
        except Exception as error:  # Neither library has a base class for its errors.
            who = "ONNX Runtime" if self._runtime else "onnx.reference"
            raise ModelError(f"{who} cannot run {self._path}: {cause_of(error)}") from None
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    def _evaluator(self, names: Sequence[str], file: str | None) -> Any:
        if self._runtime is None:
            from onnx.reference import ReferenceEvaluator

            # It can return any value, so the outputs stay as they are.
            return ReferenceEvaluator(self._with_data())
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        if file is None:
            folder = os.fspath(self._path.absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        model = file or self._returning(names).SerializeToString()
        return self._runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _with_data(self) -> onnx.ModelProto:
        """Our reader is used for the weights, because onnx's refuses the links of Hugging Face's cache."""
        proto, files = read_proto(self._path), ExternalData(self._path)
        for tensor in proto.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = to_array(tensor, files).tobytes()
                tensor.data_location = onnx.TensorProto.DEFAULT
        onnx.load_external_data_for_model(proto, os.fspath(self._path.parent))  # Those in attributes and subgraphs.
        return proto


def _import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        return None
    return onnxruntime
