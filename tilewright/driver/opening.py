"""From what the user gave, a path or an object, to the source that compiles it."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from tilewright.driver import torch_sources
from tilewright.driver.sources import ExpressionSource, ImportedSource, IrSource, Source
from tilewright.errors import ModelError, OptionError, UnsupportedError
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.text import SUFFIX, is_text_ir, load_text
from tilewright.runtime import twm
from tilewright.runtime.ports import Port


def open_source(
    source: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    signature: str | None = None,
    entry: str | None = None,
) -> Source:
    is_tflite = isinstance(source, str | os.PathLike) and _is_tflite(source)
    if signature is not None and not is_tflite:
        raise OptionError("a signature chooses among the graphs of a TFLite file, and this is none")
    if entry is not None:
        raise OptionError("an entry chooses among the functions of a StableHLO module, and this is none")
    if torch_sources.is_module(source):
        return _open_torch(source, example_inputs, example_kwargs)
    if example_inputs is not None or example_kwargs is not None:
        raise OptionError(f"example inputs are for tracing a torch.nn.Module, and this is a {type(source).__name__}")
    if is_tflite:
        return TfliteSource(source, signature)
    if torch_sources.is_program(source):
        return _open_torch(source)
    if isinstance(source, Graph):
        return IrSource(source)
    if isinstance(source, list | tuple):
        return ExpressionSource(source)
    if isinstance(source, str | os.PathLike):
        start = _first_bytes(source)
        if start.startswith(twm.MAGIC):
            raise ModelError(f"{os.fspath(source)} is compiled already; load it with tw.load or `tilewright run`")
        if is_text_ir(start) or (start and os.fspath(source).lower().endswith(SUFFIX)):
            return IrSource(load_text(source))
        return _open_torch(source) if torch_sources.is_archive(source, start) else _open_onnx(source)
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        return _open_onnx(source)
    raise ModelError(
        f"cannot compile a {type(source).__name__}; give the path of an ONNX, TFLite, .pt2 or {SUFFIX} file, "
        "an onnx.ModelProto, a torch.nn.Module or ExportedProgram, a relay_like graph, or a list of tensor expressions"
    )


def _open_onnx(source: Any) -> Source:
    from tilewright.frontends.onnx import OnnxModel

    model = OnnxModel.load(source)
    return ImportedSource(model.function, model.outputs)


def _open_torch(source: Any, example_inputs: Any = None, example_kwargs: Any = None) -> Source:
    torch_sources.require_torch(os.fspath(source) if isinstance(source, str | os.PathLike) else "the source")
    from tilewright.frontends.pytorch.model import TorchModel

    model = TorchModel.load(source, example_inputs, example_kwargs)
    return ImportedSource(model.function, model.outputs, model.call)


class TfliteSource(ImportedSource):
    def __init__(self, path: str | os.PathLike[str], signature: str | None) -> None:
        try:
            importlib.import_module("tflite")
        except ImportError as error:
            raise UnsupportedError(
                f"{os.fspath(path)} is a TFLite model, and the package that reads those cannot be imported ({error}). "
                "Install it with: pip install tflite"
            ) from None
        from tilewright.frontends.tflite.model import TfliteModel

        self.model = TfliteModel.load(path, signature)
        super().__init__(self.model.function, self.model.outputs)

    def with_shapes(self, shapes: Mapping[str, Any] | None) -> tuple[Port, ...]:
        if isinstance(shapes, Mapping | None):
            shapes = {**self.model.default_shapes, **(shapes or {})}
        return super().with_shapes(shapes)


def _is_tflite(path: str | os.PathLike[str]) -> bool:
    """The suffix counts too, so that a damaged file is reported as one."""
    start = _first_bytes(path)
    damaged = os.fspath(path).lower().endswith(".tflite") and not start.startswith(twm.MAGIC)
    return start[4:8] == b"TFL3" or damaged


def _first_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 16)
    except (OSError, ValueError):
        return b""  # The importer says what is wrong with the path.
