"""Loading one signature of a SavedModel, and running it. This file and `conversion.py` run in the child process."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message, text_format  # type: ignore[import-untyped, unused-ignore]
from tensorflow.core.protobuf import saved_model_pb2

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, TilewrightError, UnsupportedError
from tilewright.files.text import decode_text
from tilewright.frontends.problems import blame, choose_signature
from tilewright.runtime.ports import Port

DEFAULT = "serving_default"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    function: Any  # Takes and returns tensors by name.
    owner: Any  # The function's variables live only as long as this does.


def run(file: Path, name: str | None, inputs: Mapping[str, Array]) -> tuple[str, list[Array]]:
    """TensorFlow's version, and what it computes."""
    signature = load_signature(file, name)
    with blame(str(file.parent)), failures("TensorFlow cannot run it"):
        results = signature.function(**{key: tf.constant(array) for key, array in inputs.items()})
    return tf.__version__, [np.asarray(results[port.name]) for port in signature.outputs]


def load_signature(file: Path, name: str | None) -> Signature:
    with blame(str(file.parent)):
        saved = _parse(file)
        graph = _serving_graph(saved)
        name = _choose([key for key in graph.signature_def if not key.startswith("__")], name, file.parent)
        declared = graph.signature_def[name]
        inputs, outputs = _ports("input", declared.inputs), _ports("output", declared.outputs)
        if not outputs:
            raise ModelError(f"the signature {name!r} has no outputs")
        _allow_inlining(graph.graph_def)
        # TensorFlow insists on its own name for the file, and reads a path as a URL or a pattern where it can.
        with tempfile.TemporaryDirectory() as folder, failures("TensorFlow cannot load it", hidden=f"{folder}/"):
            Path(folder, "saved_model.pb").write_bytes(saved.SerializeToString())
            for entry in sorted(file.parent.absolute().iterdir()):
                if entry.name.lower() in ("assets", "variables"):
                    Path(folder, entry.name.lower()).symlink_to(entry)
            owner = tf.saved_model.load(folder, tags=list(graph.meta_info_def.tags))
            return Signature(inputs, outputs, owner.signatures[name], owner)


@contextmanager
def failures(what: str, kind: type[TilewrightError] = ModelError, hidden: str = "") -> Iterator[None]:
    """Neither TensorFlow nor tf2onnx has a base class for its errors. After their first line comes a stack."""
    try:
        yield
    except TilewrightError:
        raise
    except Exception as error:
        cause = str(getattr(error, "message", error)).replace(hidden, "").strip().partition("\n")[0]
        raise kind(f"{what}: {cause or type(error).__name__}") from None


def _parse(file: Path) -> Any:
    with failures(f"{file.name} cannot be read"):
        content = file.read_bytes()
    try:
        return saved_model_pb2.SavedModel.FromString(content)
    except message.DecodeError:
        with failures(f"{file.name} is truncated, damaged or not a SavedModel, since it is no protobuf, nor its text"):
            return text_format.Parse(decode_text(content), saved_model_pb2.SavedModel())


def _serving_graph(saved: Any) -> Any:
    """TensorFlow 1 could save several graphs, each under a set of tags."""
    graphs = list(saved.meta_graphs)
    serving = [graph for graph in graphs if list(graph.meta_info_def.tags) == [tf.saved_model.SERVING]]
    if not serving and len(graphs) != 1:
        raise ModelError(f'it holds {len(graphs)} graphs, and none has just the tag "{tf.saved_model.SERVING}"')
    return (serving or graphs)[0]


def _allow_inlining(graph: Any) -> None:
    """A function that is marked for XLA, as Keras's grouped convolutions are, would stay a call."""
    for function in graph.library.function:
        for marked in (function, *function.node_def):
            for mark in ("_XlaMustCompile", "_noinline"):
                marked.attr.pop(mark, None)


def _choose(names: Collection[str], wanted: str | None, folder: Path) -> str | None:
    if not names:
        raise ModelError("it has no signature; save it with tf.saved_model.save(module, folder, signatures=function)")
    if wanted is None and set(names) == {"serve", DEFAULT}:  # Keras writes its one function under both.
        return DEFAULT
    return choose_signature(sorted(names), wanted, folder)


def _ports(role: str, tensors: Mapping[str, Any]) -> tuple[Port, ...]:
    """A signature has no order, so that of the names is taken, with output_2 before output_10."""

    def order(name: str) -> tuple[str, str]:
        return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name

    return tuple(_port(role, name, tensors[name]) for name in sorted(tensors, key=order))


def _port(role: str, name: str, tensor: Any) -> Port:
    if tensor.WhichOneof("encoding") != "name":
        raise UnsupportedError(f'the {role} "{name}" is sparse or ragged, and only dense tensors are supported')
    with failures(f'the {role} "{name}" is damaged'):
        dtype, shape = tf.as_dtype(tensor.dtype).name, tf.TensorShape(tensor.tensor_shape)
    if dtype not in dtypes.BITS:
        raise UnsupportedError(f'the {role} "{name}" is of type {dtype}, which is not supported')
    if shape.rank is None:
        return Port(name, None, dtype)
    # An output may share its name with an input, and must not then share its sizes.
    prefix = name if role == "input" else f"{name}_out"
    return Port(name, tuple(f"{prefix}_{axis}" if size is None else size for axis, size in enumerate(shape)), dtype)
