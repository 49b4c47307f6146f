"""What `tw.quantize` returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from tilewright.driver.graphs import import_graph
from tilewright.errors import FileError
from tilewright.files import PathLike, current_job, job, write_atomically
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.text import SUFFIX, save_text


@dataclass(frozen=True)
class LayerError:
    """A row of the table. Each error is relative: the norm of a difference over that of the float model's tensor.

    With `weights=`, `own_error` is that of the weights, and `error` is None if there were no samples.
    Inside a branch or a loop, no error of a result is measured.
    """

    name: str
    operator: str
    dtype: str  # Of its activations: int8 or uint8, or float32 if it stays in float. With `weights=`, of its weights.
    error: float | None  # Of its result in the quantised model, with all that earlier layers have added.
    own_error: float | None  # Of its result in integers, given exact operands. None if `keep_float` names it.
    sensitivity: float | None  # Of the outputs if it alone is in integers. Measured only to choose among layers.


@dataclass(frozen=True, eq=False)
class QuantizeResult:
    model: onnx.ModelProto | Graph = field(repr=False)  # ONNX if the source was. `tw.compile` takes either.
    error: float | None  # Of the worst output. None if there were no samples.
    output_errors: Mapping[str, float]
    layers: tuple[LayerError, ...] = field(repr=False)
    batches: int  # Calls of the model that the calibration data made.
    _sources: Mapping[str, str] = field(default_factory=lambda: dict(current_job().inputs), init=False, repr=False)

    @property
    def graph(self) -> Graph:
        return self.model if isinstance(self.model, Graph) else import_graph(self.model)

    def save(self, path: PathLike) -> None:
        """Write the model as one file: ONNX if it is that, unless the name ends in .twir, and otherwise text IR."""
        check_destination(path, is_onnx=not isinstance(self.model, Graph))
        if isinstance(self.model, Graph) or os.fspath(path).lower().endswith(SUFFIX):
            with job(self._sources):
                return save_text(self.graph, path)
        try:
            content = self.model.SerializeToString()
        except (EncodeError, ValueError):
            content = None
        if content is None or len(content) > onnx.checker.MAXIMUM_PROTOBUF:
            raise FileError(
                f"cannot write {os.fspath(path)}: one ONNX file holds at most 2 GiB; "
                "use onnx.save(result.model, path, save_as_external_data=True)"
            )
        with job(self._sources), write_atomically(path) as file:
            file.write(content)


def check_destination(path: PathLike, *, is_onnx: bool) -> None:
    if not is_onnx and os.fspath(path).lower().endswith(".onnx"):
        raise FileError(
            f"cannot write {os.fspath(path)}: only an ONNX model is quantised to ONNX. "
            f"Name a {SUFFIX} file, which compiles like any model, or export the float model to ONNX first"
        )
