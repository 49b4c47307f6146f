"""Telling PyTorch's objects and files from other sources, without importing torch."""

from __future__ import annotations

import importlib
import os
import sys
import zipfile
from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.files import PathLike

HOW_TO_EXPORT = (
    "  Build the module in Python, load its weights, and export it:\n"
    '    torch.export.save(torch.export.export(module.eval(), example_inputs), "model.pt2")\n'
    "  Or compile it there: tw.compile(module.eval(), example_inputs=example_inputs)"
)
_ZIP = b"PK\x03\x04"
_OLD_CHECKPOINT = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # The number that torch.save once pickled first.


def is_module(source: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(source, torch.nn.Module)


def is_program(source: Any) -> bool:
    return (export := sys.modules.get("torch.export")) is not None and isinstance(source, export.ExportedProgram)


def is_archive(path: PathLike, start: bytes) -> bool:
    """Whether the file, which begins with `start`, is what `torch.export.save` writes. A checkpoint is refused."""
    name, entries = os.fspath(path), set()
    if start.startswith(_ZIP):
        try:
            with zipfile.ZipFile(path) as archive:
                entries = {entry.partition("/")[2] or entry for entry in archive.namelist()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise ModelError(f"{name} begins as a zip archive, as .pt2 files do, but is damaged: {error}") from None
    if "archive_format" in entries:
        return True
    if "serialized_exported_program.json" in entries:
        raise ModelError(f"{name} has the pickled format of PyTorch 2.7 and older; export it with a newer PyTorch")
    if "data.pkl" in entries or _OLD_CHECKPOINT in start[:32]:
        kind = "a TorchScript archive" if "constants.pkl" in entries else "a checkpoint from torch.save"
        raise ModelError(f"{name} is {kind}. It is a pickle, which can run code, and is never loaded.\n{HOW_TO_EXPORT}")
    return False


def require_torch(name: str) -> None:
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise UnsupportedError(
            f"{name} is a PyTorch program, and torch cannot be imported ({error}). Install it with: pip install torch"
        ) from None
