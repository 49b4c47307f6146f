"""Telling a model's format from its content, without importing the framework that wrote it.

The suffix counts only where the content says nothing, so that a damaged file is reported as a damaged one of its kind.
"""

from __future__ import annotations

import io
import os
import pickletools
import re
import struct
import zipfile
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import ModelError
from tilewright.files import PathLike, note_input, refuse_lfs_pointer
from tilewright.files.text import decode_text
from tilewright.runtime.format import twm
from tilewright.runtime.mapping import MappedFile


class Format(Enum):
    """The values are what messages call each."""

    ONNX = "an ONNX model"
    TFLITE = "a TFLite model"
    PYTORCH = "a PyTorch program"
    STABLEHLO = "a StableHLO module"
    SAVED_MODEL = "a TensorFlow SavedModel"
    GRAPH = "a graph of Tilewright's own"
    COMPILED = "a compiled model"


_SUFFIXES = {
    ".tflite": Format.TFLITE,
    ".pt2": Format.PYTORCH,
    ".mlir": Format.STABLEHLO,
    ".mlirbc": Format.STABLEHLO,
    ".twir": Format.GRAPH,
    ".twm": Format.COMPILED,
}
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_PARTS = ("fingerprint.pb", "keras_metadata.pb", "variables/variables*", "assets*/**/*")
_SNIFFED = 1 << 20  # Bytes. Comments may come before a text's first word.

_ZIP, _HDF5, _MLIR_BYTECODE = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"ML\xefR"
_OLD_CHECKPOINT = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # The number that torch.save once pickled first.
_JAX_MODULE_FIELD = 13  # `mlir_module_serialized`, in the flatbuffer that jax.export writes.

# An alias such as `#loc1 = ...`, a block of resources, or an operation that can stand at the top of a file.
_MLIR_TEXT = re.compile(r'(?:\s|//.*)*+(?:[#!][\w$.-]+\s*=|\{-#|"?(?:(?:builtin\.)?module\b|func\.func\b|vhlo\.))')
_FIRST_WORD = re.compile(r"(?:\s|#.*)*+(\w+)")

_KERAS = (
    "a Keras model, which only Keras reads. Write it as a SavedModel:\n"
    '  keras.saving.load_model(path).export("saved_model")\n'
    "  If it holds only weights, build the model and call its load_weights(path) before export."
)
_FROZEN = (
    "a frozen TensorFlow GraphDef, which does not say what its inputs and outputs are. Name them, and convert it:\n"
    "  python -m tf2onnx.convert --graphdef FILE --inputs x:0 --outputs y:0 --output model.onnx"
)
_HLO = "XLA's HLO, not StableHLO. In JAX, write jax.jit(f).lower(*arguments).as_text() to a file instead"
_PICKLED = (
    "It is a pickle, which can run code, and is never loaded.\n"
    "  Build the module in Python, load its weights, and export it:\n"
    '    torch.export.save(torch.export.export(module.eval(), example_inputs), "model.pt2")\n'
    "  Or compile it there: tw.compile(module.eval(), example_inputs=example_inputs)"
)


def recognize(path: PathLike) -> tuple[Format, Path]:
    """The format, and the file that holds the model, which is `path` unless that is a folder.

    What is a model but cannot be compiled as it stands is refused, with the way to convert it.
    """
    file = Path(path)
    try:
        if file.is_dir():
            kind, file = Format.SAVED_MODEL, _saved_model_in(file)
        elif file.is_file():
            with open(file, "rb") as stream:
                start = stream.read(_SNIFFED)
                kind = _by_content(start, stream) or _by_name(file, start)
        else:
            raise ModelError("that is not a regular file" if file.exists() else "there is no such file")
        note_input(file, "the model")
        for pattern in _SAVED_MODEL_PARTS if kind is Format.SAVED_MODEL else ():
            for part in file.parent.glob(pattern):
                note_input(part, "part of the model")
        return kind, file
    except OSError as error:
        raise ModelError(f"{os.fspath(path)}: the file cannot be read: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"{os.fspath(path)}: {error}") from None


def _by_name(file: Path, start: bytes) -> Format:
    if file.name.lower() in _SAVED_MODEL_FILES:
        return Format.SAVED_MODEL
    if file.suffix.lower() in (".keras", ".h5"):
        raise ModelError(f"this is damaged, if it is {_KERAS}")
    if kind := _SUFFIXES.get(file.suffix.lower()):
        return kind
    if start.startswith(_ZIP):
        raise ModelError("this is a zip archive, but of no model that can be read; if it holds one, unpack it")
    if _is_pickle(start):
        raise ModelError(f"this is not an ONNX model. {_PICKLED}")
    return Format.ONNX


def _is_pickle(start: bytes) -> bool:
    """Protocols 0 and 1 have no signature, so the opcodes are listed, which executes none of them."""
    stream = io.BytesIO(start)
    try:
        return len(list(pickletools.genops(stream))) > 1
    except (ValueError, OverflowError):
        return start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) or stream.tell() == _SNIFFED


def _by_content(start: bytes, stream: BinaryIO) -> Format | None:
    if not start:
        raise ModelError("the file is empty")
    if start.startswith(twm.MAGIC):
        return Format.COMPILED
    if start[4:8] == b"TFL3":
        return Format.TFLITE
    if start.startswith(_ZIP):
        return _by_entries(stream)
    if start.startswith(_MLIR_BYTECODE) or _is_jax_export(stream):
        return Format.STABLEHLO
    if start.startswith(_HDF5):
        raise ModelError(f"this is an HDF5 file, presumably {_KERAS}")
    if _OLD_CHECKPOINT in start[:32]:
        raise ModelError(f"this is a checkpoint from torch.save. {_PICKLED}")
    refuse_lfs_pointer(start, ModelError)
    return _by_text(start) or _by_fields(stream)


def _by_text(start: bytes) -> Format | None:
    from tilewright.relay_like.text import is_text_ir  # Not at the top, since running a .twm imports no compiler.

    if is_text_ir(start):
        return Format.GRAPH
    text = decode_text(start, errors="replace").replace("\r", "\n")
    if _MLIR_TEXT.match(text):
        return Format.STABLEHLO
    match (first := _FIRST_WORD.match(text)) and first[1]:
        case "saved_model_schema_version":
            return Format.SAVED_MODEL
        case "node":
            raise ModelError(f"this is the text of {_FROZEN}")
        case "HloModule":
            raise ModelError(f"this is {_HLO}")
    return None


def _by_fields(stream: BinaryIO) -> Format | None:
    """A protobuf has no magic number, so it is parsed. TensorFlow's schemas are not at hand, and need not be."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    mapped = MappedFile(stream, partial(ModelError, "the file was overwritten while it was being read"))
    with mapped.unchanged(), suppress(DecodeError, UnicodeDecodeError):
        if onnx.ModelProto.FromString(mapped.contents).HasField("graph"):  # type: ignore[arg-type, unused-ignore]
            return Format.ONNX
        match _fields(mapped.contents):
            case {1: 1, 2: bytes(meta_graph)} if 1 in _fields(meta_graph):  # Schema version 1, and a graph with tags.
                return Format.SAVED_MODEL
            case {1: bytes(node)} if [type(_fields(node).get(n)) for n in (1, 2)] == [bytes, bytes]:  # A name, an op.
                raise ModelError(f"this is {_FROZEN}")
    return None


def _fields(message: bytes | memoryview) -> dict[int, object]:
    """The last value of each field, by its number."""
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped, unused-ignore]

    return {
        each.field_number: each.data for each in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    }


def _by_entries(stream: BinaryIO) -> Format | None:
    try:
        with zipfile.ZipFile(stream) as archive:
            names = {entry.rpartition("/")[2] for entry in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise ModelError(f"it begins as a zip archive, as .pt2 and .keras files do, but is damaged: {error}") from None
    if "archive_format" in names:
        return Format.PYTORCH
    if "serialized_exported_program.json" in names:
        raise ModelError("this has the pickled format of PyTorch 2.7 and older; export it with a newer PyTorch")
    if "data.pkl" in names:
        kind = "a TorchScript archive" if "constants.pkl" in names else "a checkpoint from torch.save"
        raise ModelError(f"this is {kind}. {_PICKLED}")
    if names.intersection(_SAVED_MODEL_FILES):
        raise ModelError("this is a zip archive of a SavedModel; unpack it, and give the folder")
    _refuse_keras(names)
    return None


def _is_jax_export(stream: BinaryIO) -> bool:
    """That flatbuffer has no identifier, so the offsets are followed to where its module would be."""

    def number(layout: str, position: int) -> int:
        stream.seek(position)
        return int(struct.unpack(layout, stream.read(struct.calcsize(layout)))[0])

    try:
        table = number("<I", 0)
        offsets = table - number("<i", table)
        field = table + number("<H", max(offsets, 0) + 4 + 2 * _JAX_MODULE_FIELD)
        stream.seek(field + number("<I", field) + 4)  # The module's length comes first.
    except struct.error:
        return False
    return stream.read(len(_MLIR_BYTECODE)) == _MLIR_BYTECODE


def _saved_model_in(folder: Path) -> Path:
    entries = {entry.name.lower(): entry for entry in sorted(folder.iterdir())}
    for name in _SAVED_MODEL_FILES:
        if name in entries:
            return entries[name]
    _refuse_keras(set(entries))
    # TensorFlow Serving keeps each version of a model in a numbered folder.
    inside = [os.fspath(entry) for entry in entries.values() if os.path.isfile(entry / _SAVED_MODEL_FILES[0])]
    hint = f"; give a folder that has one: {', '.join(inside[:5])}" if inside else ""
    raise ModelError(f"this is a directory, but no SavedModel, since it has no {_SAVED_MODEL_FILES[0]}{hint}")


def _refuse_keras(names: set[str]) -> None:
    """A .keras file is a zip archive, which may also be left unpacked."""
    if "config.json" in names and any(name.startswith("model.weights.") for name in names):
        raise ModelError(f"this is {_KERAS}")
