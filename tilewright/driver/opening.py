"""From what the user gave, a path or an object, to the source that compiles it.

Each frontend is imported when it is first needed, since most depend on a package that may not be installed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.driver.sources import ExpressionSource, ImportedSource, IrSource, Source
from tilewright.errors import ModelError, OptionError
from tilewright.extras import require_extra
from tilewright.frontends.formats import Format, recognize
from tilewright.plugins import load_plugins
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.text import load_text
from tilewright.runtime.format import twm
from tilewright.runtime.ports import Port

_CLASSES = {
    ("onnx", "ModelProto"): Format.ONNX,
    ("torch.nn", "Module"): Format.PYTORCH,
    ("torch.export", "ExportedProgram"): Format.PYTORCH,
    ("jax.export", "Exported"): Format.STABLEHLO,
}


def open_source(
    source: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    signature: str | None = None,
    entry: str | None = None,
) -> Source:
    load_plugins()
    if (example_inputs is not None or example_kwargs is not None) and not _is_a(source, "torch.nn", "Module"):
        raise OptionError(f"example inputs are for tracing a torch.nn.Module, and this is a {type(source).__name__}")
    is_path = isinstance(source, str | os.PathLike)
    kind, source = recognize(source) if is_path else (_format_of_object(source), source)
    it_is = f"{source if is_path else 'the source'} is {kind.value}"
    if signature is not None and kind not in (Format.TFLITE, Format.SAVED_MODEL):
        raise OptionError(f"a signature chooses among the graphs of a TFLite file or a SavedModel, but {it_is}")
    if entry is not None and kind is not Format.STABLEHLO:
        raise OptionError(f"an entry chooses among the functions of a StableHLO module, but {it_is}")
    match kind:
        case Format.ONNX:
            from tilewright.frontends.onnx import OnnxModel

            return _imported(OnnxModel.load(source))
        case Format.PYTORCH:
            require_extra("torch", it_is)
            from tilewright.frontends.pytorch.model import TorchModel

            return _imported(TorchModel.load(source, example_inputs, example_kwargs))
        case Format.STABLEHLO:
            require_extra("jax", it_is)
            from tilewright.frontends.stablehlo.model import StablehloModel

            return _imported(StablehloModel.load(source, entry))
        case Format.SAVED_MODEL:
            from tilewright.frontends.tensorflow.model import TensorflowModel

            return _imported(TensorflowModel.load(source, signature))
        case Format.TFLITE:
            require_extra("tflite", it_is)
            return TfliteSource(source, signature)
        case Format.GRAPH if isinstance(source, list | tuple):
            return ExpressionSource(source)
        case Format.GRAPH:
            return IrSource(load_text(source) if is_path else source)
        case Format.COMPILED:
            twm.read(source)  # A damaged file is reported as one.
            raise ModelError(f"{source} is compiled already; load it with tw.load or `tilewright run`")


class TfliteSource(ImportedSource):
    def __init__(self, path: Path, signature: str | None) -> None:
        from tilewright.frontends.tflite.model import TfliteModel

        self.model = TfliteModel.load(path, signature)
        super().__init__(self.model.function, self.model.outputs)

    def with_shapes(self, shapes: Mapping[str, Any] | None) -> tuple[Port, ...]:
        if isinstance(shapes, Mapping | None):
            shapes = {**self.model.default_shapes, **(shapes or {})}
        return super().with_shapes(shapes)


def _imported(model: Any) -> Source:
    """A model has a `call` if its framework passes arguments in trees or by keyword."""
    return ImportedSource(model.function, model.outputs, getattr(model, "call", None))


def _format_of_object(source: Any) -> Format:
    if isinstance(source, Graph | list | tuple):
        return Format.GRAPH
    for (module, name), kind in _CLASSES.items():
        if _is_a(source, module, name):
            return kind
    if _is_a(source, "keras", "Model") or _is_a(source, "tensorflow", "Module"):
        raise ModelError(
            "a Keras or TensorFlow model is compiled from its SavedModel folder; "
            "write that with model.export(folder) or tf.saved_model.save"
        )
    raise ModelError(
        f"cannot compile a {type(source).__name__}; give the path of an ONNX, TFLite, .pt2, StableHLO or .twir file or "
        "of a SavedModel folder, an onnx.ModelProto, a torch.nn.Module or ExportedProgram, a jax.export.Exported, "
        "a relay_like graph, or a list of tensor expressions"
    )


def _is_a(source: Any, module: str, name: str) -> bool:
    """An object cannot be of a class whose module nobody has imported."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))
