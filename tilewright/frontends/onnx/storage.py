"""The files of a model: the protobuf, and the external data beside it."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tilewright.errors import ModelError
from tilewright.files import current_job, note_input
from tilewright.runtime.mapping import MappedFile

SMALLEST_MAPPED = 1 << 20  # Bytes. A smaller tensor is read.
MAX_MAPPED_FILES = 128  # Each holds two file descriptors. Further files are read.


def read_proto(path: Path) -> onnx.ModelProto:
    """Parse a file that `recognize` takes for a model, and leave its external data unread."""
    proto = onnx.ModelProto()
    try:
        # The parser copies what it reads, so mapping the file saves holding the weights twice.
        with open(path, "rb") as file:
            mapped = MappedFile(file, partial(ModelError, "the file was overwritten while it was being read"))
        with mapped.unchanged():
            proto.ParseFromString(mapped.contents)  # type: ignore[arg-type, unused-ignore]
    except OSError as error:
        raise ModelError(f"the file cannot be read: {error.strerror or error}") from None
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(
            "the file is truncated, damaged, nested too deeply or not an ONNX model: it is not a valid protobuf"
        ) from None
    return proto


class ExternalData:
    """The files beside a model. Large tensors are mapped, so they take memory only while the system has it to spare."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._mapped: dict[Path, MappedFile] = {}

    def read(self, tensor: onnx.TensorProto, size: int) -> bytes | memoryview:
        """The `size` bytes that `tensor` keeps in another file."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location")
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError("its data is external, but has no valid location")
        if self._model_path is None:
            raise ModelError(f"its data is in {location!r}, which a ModelProto cannot locate; pass the model's path")
        offset = _count("offset", entries.get("offset", "0"))
        length = _count("length", entries.get("length", str(size)))
        if length != size:
            raise ModelError(f"its external data is {length} bytes long, and its shape needs {size}")
        try:
            path = _locate(location, self._model_path)
            if not path.is_file():
                why = "that is not a regular file" if path.exists() else "there is no such file"
                raise ModelError(f"its data is in {location!r}, but {why}")
            note_input(path, "the model's external weights")
            available = path.stat().st_size
            if offset + size > available:
                raise ModelError(
                    f"its data ends at byte {offset + size} of {location!r}, which has only {available}; "
                    "that file may be truncated, or a Git LFS pointer"
                )
            return self._bytes(path, offset, size)
        except OSError as error:
            raise ModelError(f"its data in {location!r} cannot be read: {error.strerror or error}") from None

    def check_unchanged(self) -> None:
        """A model that compiles as it runs reads its weights again. Deleting or replacing the file does no harm."""
        for mapped in self._mapped.values():
            mapped.check()

    def _bytes(self, path: Path, offset: int, size: int) -> bytes | memoryview:
        with open(path, "rb") as file:
            if size < SMALLEST_MAPPED or (path not in self._mapped and len(self._mapped) == MAX_MAPPED_FILES):
                file.seek(offset)
                return file.read(size)
            if path not in self._mapped:
                changed = f"the weights in {path} have been overwritten since the model was opened; compile it anew"
                self._mapped[path] = MappedFile(file, partial(ModelError, changed))
                current_job().checks.append(self._mapped[path].check)
        return self._mapped[path].contents[offset : offset + size]


def _locate(location: str, model_path: Path) -> Path:
    """The file at `location`. A model may not name any other file on the machine and have it read as weights."""
    relative = Path(location)
    if not relative.is_absolute() and ".." not in relative.parts:
        folder = Path(os.path.realpath(model_path.parent))
        target = Path(os.path.realpath(folder / relative))
        # In Hugging Face's cache the model and its data are both links, to files that lie side by side elsewhere.
        if target.is_relative_to(folder) or target.parent == Path(os.path.realpath(model_path)).parent:
            return target
    raise ModelError(f"its data is in {location!r}, which is outside the model's folder")


def _count(key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise ModelError(f"the {key} of its external data is {text!r}, not a number of bytes")
    return int(text)
