"""The compiled files of the ONNX models that sessions have opened, so that a second start compiles nothing."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

import tilewright
from tilewright.errors import ModelError, TilewrightError
from tilewright.files import cache_folder, current_job, default_log, job
from tilewright.files.disk_store import DiskStore, configured_limit
from tilewright.runtime.host import resolve_threads
from tilewright.runtime.model import Model, load

if TYPE_CHECKING:
    import onnx

TIMES_THE_KERNELS = 10  # The limit, over that of the code cache.


class CachedModel:
    """An entry is two files: the model, and a description with the other files that it was made from."""

    def __init__(self, source: Path | bytes, target: str, threads: int | None) -> None:
        self._source = source.absolute() if isinstance(source, Path) else source
        self._target, self._threads = target, resolve_threads(threads)

    def open(self) -> tuple[Model, dict[str, Any]]:
        store = DiskStore(cache_folder() / "models", TIMES_THE_KERNELS * configured_limit())
        if self._target != "cpu" or not store.limit or _has_users_converters():
            return self.compile(), _described(self._proto())
        key, about = (hashlib.sha256(json.dumps([part, self._identity()]).encode()).digest() for part in (0, 1))
        with suppress(TilewrightError, OSError):
            described = json.loads(store.get(about) or "null")
            if described and all(_stamp(Path(path)) == stamp for path, stamp in described["files"].items()):
                return load(store.path(key), self._threads), described
        with job():
            model, described = self.compile(), _described(self._proto())
            described["files"] = {str(path): _stamp(path) for path in self._other_files(current_job().inputs)}
        if not _has_users_converters():
            # A model that is compiled as it runs has no file.
            with suppress(TilewrightError), warnings.catch_warnings(action="ignore"):
                store.put_file(key, model.save)
                store.put(about, json.dumps(described).encode())
        return model, described

    def compile(self) -> Model:
        source = self._source if isinstance(self._source, Path) else self._proto()
        return tilewright.compile(source, self._target, threads=self._threads)

    def _other_files(self, read: Collection[str]) -> list[Path]:
        """With the links that lead to them, which may come to lead elsewhere."""
        if not isinstance(self._source, Path):
            return []
        others = set(read) - {os.path.realpath(self._source)}
        links = [x for x in self._source.parent.iterdir() if os.path.realpath(x) in others] if others else []
        return [*map(Path, others), *links]

    def _proto(self) -> onnx.ModelProto:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from onnx import load_from_string

        from tilewright.frontends.onnx.storage import read_proto

        try:
            return read_proto(self._source) if isinstance(self._source, Path) else load_from_string(self._source)
        except DecodeError:
            raise ModelError("the bytes are not an ONNX model: they are not a valid protobuf") from None

    def _identity(self) -> list[Any]:
        """All that decides the compiled file. External weights lie beside the model, so its folder counts too."""
        if isinstance(self._source, Path):
            with self._source.open("rb") as file:
                model = [hashlib.file_digest(file, "sha256").hexdigest(), str(self._source.parent)]
        else:
            model = [hashlib.sha256(self._source).hexdigest()]
        log, code = default_log(), sorted(Path(tilewright.__file__).parent.rglob("*.py"))
        stamps = list(map(_stamp, (log, log.with_name(f"{log.name}-wal"), *code)))
        return [model, self._threads, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), stamps]


def _stamp(path: Path) -> list[int] | None:
    """It changes when the file does. An empty file is as good as none."""
    with suppress(OSError):
        if (status := path.stat()).st_size:
            return [status.st_size, status.st_mtime_ns, status.st_ino]
    return None


def _has_users_converters() -> bool:
    """Nothing would show that their code has changed."""
    converters = getattr(sys.modules.get("tilewright.frontends.onnx.table"), "CONVERTERS", {})
    functions = (getattr(each.function, "func", each.function) for each in converters.values())
    return not all(getattr(each, "__module__", "").startswith("tilewright.") for each in functions)


def _described(proto: onnx.ModelProto) -> dict[str, Any]:
    """As the model declares itself, in ONNX Runtime's words."""
    from onnx import TensorProto

    from tilewright.frontends.onnx.ordering import weight_names

    def spelled(kind: Any) -> str:
        if kind.HasField("sequence_type"):
            return f"seq({spelled(kind.sequence_type.elem_type)})"
        if kind.HasField("map_type"):
            return (
                f"map({TensorProto.DataType.Name(kind.map_type.key_type).lower()},{spelled(kind.map_type.value_type)})"
            )
        return f"tensor({TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"

    def port(value: onnx.ValueInfoProto) -> list[Any]:
        dims = value.type.tensor_type.shape.dim
        shape = [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in dims]
        return [value.name, spelled(value.type), shape]

    weights, graph = set(weight_names(proto.graph)), proto.graph
    metadata = {
        "producer_name": proto.producer_name,
        "graph_name": graph.name,
        "domain": proto.domain,
        "description": proto.doc_string,
        "graph_description": graph.doc_string,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        **({"version": proto.model_version} if proto.HasField("model_version") else {}),
    }
    inputs = [port(value) for value in graph.input if value.name not in weights]
    return {"inputs": inputs, "outputs": list(map(port, graph.output)), "metadata": metadata}
