"""A signature of a SavedModel that has been converted to ONNX, under the names that TensorFlow gives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.function import Function
from tilewright.frontends.onnx import OnnxModel
from tilewright.frontends.problems import blame
from tilewright.frontends.symbolic.integers import assume, is_exact
from tilewright.frontends.tensorflow import converters as converters
from tilewright.frontends.tensorflow import stopping as stopping
from tilewright.frontends.tensorflow.child import call_in_child
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port


@dataclass(frozen=True)
class Converted:
    """The proto keeps the tensors' own names, since in ONNX an input and an output cannot share one."""

    proto: onnx.ModelProto
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    fed: Mapping[str, str]  # The tensor that each input is.
    fetched: Mapping[str, str]  # The tensor that each output is.


@dataclass(frozen=True, eq=False)
class TensorflowModel:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _converted: Function = field(repr=False)
    _fed: Mapping[str, str] = field(repr=False)
    _fetched: Mapping[str, str] = field(repr=False)

    @classmethod
    def load(cls, file: Path, signature: str | None = None) -> TensorflowModel:
        """`file` is the saved_model.pb, with the variables beside it."""
        converted: Converted = call_in_child("conversion", "convert", file, signature)
        with blame(str(file.parent)):
            model = replace(OnnxModel.load(converted.proto), name=str(file.parent))
        return cls(converted.inputs, converted.outputs, model.function, converted.fed, converted.fetched)

    @property
    def function(self) -> Function:
        return Function(self.inputs, self._build, tuple(port.name for port in self.outputs))

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        given = {self._fed[port.name]: value for port, value in zip(self.inputs, inputs)}
        results = self._converted.build(b, [given[port.name] for port in self._converted.inputs])
        computed = dict(zip(self._converted.output_names, results))
        return [_as_declared(computed[self._fetched[port.name]], port) for port in self.outputs]


def _as_declared(x: Value, port: Port) -> Value:
    """A size that is not TensorFlow's shows that the conversion went wrong."""
    if port.shape is None:
        return x
    fixed = [(ours, size) for ours, size in zip(shape_of(x), port.shape) if isinstance(size, int)]
    complaint = f"after conversion by tf2onnx an output does not have the shape of {port}"
    checked = (assume(ours == size, complaint) for ours, size in fixed if isinstance(ours, int) or is_exact(ours))
    if x.type.rank != len(port.shape) or not all(checked):
        raise UnsupportedError(
            f'after conversion by tf2onnx the output "{port.name}" is {x.type}, but the signature has {port}'
        )
    return x
