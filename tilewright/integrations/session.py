"""`tw.InferenceSession`, which stands in for ONNX Runtime's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import InputError, ModelError, OptionError, TargetError, UnsupportedError
from tilewright.integrations.session_cache import CachedModel
from tilewright.runtime.format import twm
from tilewright.runtime.model import Model, load
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import UnmetRequirement

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = (1 << 63) - 1  # As ONNX Runtime says that there is none.
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """Compiles an ONNX model, given as a path or as bytes, or loads a `.twm` file. `model` is the `tw.Model`.

    `sess_options` is ONNX Runtime's `SessionOptions`, or any object with some of its attributes.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise OptionError(f"a session takes a path or bytes, not a {type(path_or_bytes).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._options, threads = sess_options, _threads(sess_options)
        self._cached: CachedModel | None = None
        if isinstance(source, Path) and _is_compiled(source):
            self.model = load(source, threads)
            self._providers, described = [CPU], _of_ports(self.model)
        else:
            self._providers = _usable(providers or [])
            self._cached = CachedModel(source, "cuda" if self._providers[0] == CUDA else "cpu", threads)
            self.model, described = self._cached.open()
        self._inputs, self._outputs = ([NodeArg(*each) for each in described[side]] for side in ("inputs", "outputs"))
        self._metadata = ModelMetadata(**described["metadata"])
        self._positions = {port.name: n for n, port in enumerate(self.model.outputs)}
        self._dtypes = {port.name: dtypes.to_numpy(port.dtype) for port in self.model.inputs}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """All outputs are computed, whichever are asked for."""
        if unknown := [name for name in output_names or () if name not in self._positions]:
            raise InputError(f"the model has no output {unknown[0]!r}; it has {', '.join(map(repr, self._positions))}")
        feeds = {k: np.array(x, self._dtypes.get(k)) if isinstance(x, list) else x for k, x in input_feed.items()}
        try:
            outputs = self.model.run(feeds)
        except UnmetRequirement:
            if not (self._cached and self.model.report is None):
                raise
            self.model = self._cached.compile()  # Only a model that has its source can be compiled for such a call.
            outputs = self.model.run(feeds)
        return [outputs[self._positions[name]] for name in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._providers}

    def get_session_options(self) -> Any:
        return self._options


def _is_compiled(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(twm.MAGIC)) == twm.MAGIC
    except OSError as error:
        raise ModelError(f"{path}: the file cannot be read: {error.strerror or error}") from None


def _threads(options: Any) -> int | None:
    """The other options tune ONNX Runtime's own workings, but for those that are refused here."""
    flushes = False
    with suppress(AttributeError, RuntimeError):  # It raises for an entry that is not set.
        flushes = options.get_session_config_entry("session.set_denormal_as_zero") == "1"
    if flushes:
        raise UnsupportedError("session.set_denormal_as_zero would change results, and denormals are never flushed")
    for name in ("optimized_model_filepath", "enable_profiling"):
        if getattr(options, name, None):
            warnings.warn(f"{name} has no effect: see `tilewright compile` and `tilewright profile`", stacklevel=3)
    return getattr(options, "intra_op_num_threads", 0) or None


def _usable(providers: Sequence[Any]) -> list[str]:
    """As in ONNX Runtime, one that is not available is passed over, and the CPU comes last."""
    for name in (each if isinstance(each, str) else each[0] for each in providers):
        if name == CPU:
            break
        if name == CUDA:
            from tilewright.targets import parse_target

            with suppress(TargetError, UnsupportedError):
                parse_target("cuda")
                return [CUDA, CPU]
        warnings.warn(f"the provider {name} is not available, and is passed over", stacklevel=3)
    return [CPU]


def _of_ports(model: Model) -> dict[str, Any]:
    def described(port: Port) -> tuple[str, str, list[Any]]:
        kind = f"tensor({_TYPE_NAMES.get(port.dtype, port.dtype)})"
        if port.labels and port.labels.are_keys:
            return port.name, f"seq(map({'string' if isinstance(port.labels.names[0], str) else 'int64'},{kind}))", []
        return port.name, "tensor(string)" if port.labels else kind, list(port.shape or ())

    return {
        "inputs": list(map(described, model.inputs)),
        "outputs": list(map(described, model.outputs)),
        "metadata": {},
    }
