"""The files of a model: the protobuf, and the external data beside it."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tilewright.errors import ModelError

_LOOKALIKES = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`",
    b"PK\x03\x04": "this is a zip archive, such as a PyTorch checkpoint, not an ONNX model; unpack or export it",
    b"\x80\x02": "this is a pickle, which is never loaded; export the model with torch.onnx.export",
}


def read_proto(path: Path) -> onnx.ModelProto:
    """Parse a model, and leave its external data unread."""
    proto = onnx.ModelProto()
    try:
        if not path.is_file():
            raise ModelError("this is a directory, not a model file" if path.is_dir() else _why_no_file(path))
        if path.stat().st_size == 0:
            raise ModelError("the file is empty")
        # The parser copies what it reads, so mapping the file saves holding the weights twice.
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for signature, message in _LOOKALIKES.items():
                if content[: len(signature)] == signature:
                    raise ModelError(message)
            with memoryview(content) as view:
                proto.ParseFromString(view)  # type: ignore[arg-type, unused-ignore]
    except OSError as error:
        raise ModelError(f"the file cannot be read: {error.strerror or error}") from None
    except (DecodeError, UnicodeDecodeError):
        raise ModelError("the file is truncated, damaged or not an ONNX model: it is not a valid protobuf") from None
    return proto


def read_external_data(tensor: onnx.TensorProto, size: int, model_path: Path | None) -> bytes:
    """The `size` bytes that `tensor` keeps in another file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    if not location or not isinstance(location, str) or "\0" in location:
        raise ModelError("its data is external, but has no valid location")
    if model_path is None:
        raise ModelError(f"its data is in {location!r}, which a ModelProto cannot locate; pass the model's path")
    offset = _count("offset", entries.get("offset", "0"))
    length = _count("length", entries.get("length", str(size)))
    if length != size:
        raise ModelError(f"its external data is {length} bytes long, and its shape needs {size}")
    try:
        path = _locate(location, model_path)
        if not path.is_file():
            raise ModelError(f"its data is in {location!r}, but {_why_no_file(path)}")
        available = path.stat().st_size
        if offset + size > available:
            raise ModelError(
                f"its data ends at byte {offset + size} of {location!r}, which has only {available}; "
                "that file may be truncated, or a Git LFS pointer"
            )
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise ModelError(f"its data in {location!r} cannot be read: {error.strerror or error}") from None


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


def _why_no_file(path: Path) -> str:
    return "that is not a regular file" if path.exists() else "there is no such file"
