"""An ONNX model under verification. Its external data stays in its files, so no size is too large to serialise."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright import dtypes
from tilewright.driver.sources import ImportedSource, Source
from tilewright.dtypes import Array
from tilewright.errors import ModelError
from tilewright.frontends.function import Function
from tilewright.frontends.onnx.graphs import SourceGraph
from tilewright.frontends.onnx.labels import in_numbers
from tilewright.frontends.onnx.model import read_graph
from tilewright.frontends.onnx.storage import ExternalData, read_proto
from tilewright.frontends.onnx.tensors import external_bytes
from tilewright.runtime.arrays import to_native
from tilewright.tools.verify.search import Arrays, Step, Subject, running


class OnnxSubject(Subject):
    def __init__(self, path: Path, source: Source) -> None:
        self.source, self._path, (self._proto, self._labels) = source, path, in_numbers(read_proto(path))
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
        return self._run(self._whole, inputs, self._results)

    def values(self, inputs: Arrays, names: Sequence[str]) -> dict[str, Array]:
        found = zip(names, self._run(self._exposing_all(names), inputs, names))
        return {name: x for name, x in found if isinstance(x, np.ndarray) and x.dtype.name in dtypes.BITS}

    def exposing(self, inputs: Arrays, names: Sequence[str]) -> tuple[Source, Arrays]:
        graph, name = self._read(names), os.fspath(self._path)
        function = Function(
            self.source.inputs, lambda b, values: graph.build(b, values, {}, name), tuple(names), draws=graph.draws
        )
        return ImportedSource(function), inputs

    def _read(self, outputs: Sequence[str]) -> SourceGraph:
        return read_graph(self._returning(outputs), ExternalData(self._path), os.fspath(self._path))

    def _returning(self, names: Iterable[str]) -> onnx.ModelProto:
        """The one proto is edited, since a copy would double whatever weights are inside it."""
        del self._proto.graph.output[:]
        self._proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
        return self._proto

    @cached_property
    def _whole(self) -> Any:
        """What runs the model as it is. ONNX Runtime lacks some dtypes and the newest opsets."""
        if self._runtime:
            try:
                if any(port.dtype == "bfloat16" for port in (*self.source.inputs, *self.source.outputs)):
                    raise ModelError("ONNX Runtime cannot take or return bfloat16 arrays")
                return self._session(self._with_data().SerializeToString() if self._labels else os.fspath(self._path))
            except ModelError as error:
                warnings.warn(str(error), stacklevel=2)
                self.framework = f"onnx.reference {onnx.__version__}, since ONNX Runtime cannot run the model"
                self._runtime = None
        from onnx.reference import ReferenceEvaluator

        with self._failures():
            return ReferenceEvaluator(self._with_data())

    def _exposing_all(self, names: Sequence[str]) -> Any:
        """onnx.reference can return any value as it is."""
        return self._session(self._returning(names).SerializeToString()) if self._runtime else self._whole

    def _session(self, model: str | bytes) -> Any:
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        if isinstance(model, bytes):
            folder = os.fspath(self._path.absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        with self._failures():
            return self._runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _run(self, evaluator: Any, inputs: Arrays, names: Sequence[str]) -> list[Any]:
        with self._failures():
            results = evaluator.run(list(names), {name: to_native(array) for name, array in inputs.items()})
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    def _failures(self) -> AbstractContextManager[None]:
        """Neither library has a base class for its errors."""
        return running("ONNX Runtime" if self._runtime else "onnx.reference", self._path, Exception)

    def _with_data(self) -> onnx.ModelProto:
        """Our reader is used for the weights, because onnx's refuses the links of Hugging Face's cache."""
        proto, files = in_numbers(read_proto(self._path))[0], ExternalData(self._path)
        for tensor in proto.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = bytes(external_bytes(tensor, files))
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
