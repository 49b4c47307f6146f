"""Reading a .pt2 file without running anything that is in it.

`torch.export.load` unpickles the sample inputs and any weight that asks for it, and loads compiled libraries. Here
only the program's JSON and the raw bytes of its tensors are read, and the JSON is screened before PyTorch sees it.
"""

from __future__ import annotations

import json
import zipfile
from typing import Any

import torch

from tilewright.errors import ModelError, UnsupportedError
from tilewright.files import PathLike
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.frontends.pytorch.screening import check_path, screened

MAX_EXPANSION = 200  # PyTorch compresses nothing. An entry that inflates more than this is there to exhaust memory.


def read_archive(path: PathLike) -> Any:
    from torch._export.serde import schema, serialize

    with torch_failures("the archive cannot be read"), zipfile.ZipFile(path) as file:
        archive = _Archive(file)
        name = archive.program_name()
        description = screened(json.loads(archive.read(f"models/{name}.json")))
        weights, constants = (archive.tensors(kind, name) for kind in ("weights", "constants"))
        program = serialize._bytes_to_dataclass(schema.ExportedProgram, json.dumps(description).encode())
        return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants)


class _Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        # All entries lie in one folder, whose name is that of the file when it was written.
        self._entries = {entry.filename.partition("/")[2]: entry for entry in file.infolist()}
        self._storages: dict[str, Any] = {}

    def read(self, name: str) -> bytes:
        if (entry := self._entries.get(name)) is None:
            raise ModelError(f"the archive has no {name}")
        if entry.file_size > MAX_EXPANSION * entry.compress_size + (1 << 20):
            raise ModelError(f"its entry {name} would inflate from {entry.compress_size} to {entry.file_size} bytes")
        return self._file.read(entry)

    def program_name(self) -> str:
        names = [
            x[len("models/") : -len(".json")] for x in self._entries if x.startswith("models/") and x.endswith(".json")
        ]
        if len(names) != 1 and "model" not in names:
            raise ModelError(f"the archive holds {len(names)} exported programs; write one with torch.export.save")
        if self._entries.get("byteorder") and self.read("byteorder") != b"little":
            raise UnsupportedError("the archive was written on a big-endian machine")
        return "model" if "model" in names else names[0]

    def tensors(self, kind: str, program: str) -> dict[str, Any]:
        if f"data/{kind}/{program}.pt" in self._entries:
            raise ModelError(f"its {kind} are one pickle, which is never loaded; export it with a newer PyTorch")
        tensors = {}
        for name, entry in json.loads(self.read(f"data/{kind}/{program}_{kind}_config.json"))["config"].items():
            check_path(name)
            if entry["use_pickle"] or entry["tensor_meta"] is None:
                raise ModelError(
                    f'"{name}" is stored as a pickle, which can run code, and is never loaded.\n'
                    "  PyTorch stores tensor subclasses and custom objects so. Export the model with plain tensors."
                )
            tensor = self._tensor(f"data/{kind}/{entry['path_name']}", entry["tensor_meta"])
            tensors[name] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
        return tensors

    def _tensor(self, entry: str, meta: Any) -> Any:
        from torch._export.serde.serialize import deserialize_scalar_type

        dtype = deserialize_scalar_type(meta["dtype"])
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        if entry not in self._storages:
            if not (data := bytearray(self.read(entry))):
                raise ModelError(f"its entry {entry} is empty; the model was exported without its weights")
            self._storages[entry] = torch.frombuffer(data, dtype=torch.uint8)
        # PyTorch checks that the view lies within the bytes.
        return self._storages[entry].view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])
