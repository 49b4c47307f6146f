"""The `.twm` file: a header, a JSON manifest, object code, and weights that are mapped rather than read.

docs/models.md specifies the format. Every byte is under a checksum, which is verified before any code is linked.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import struct
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import FileError, TilewrightError
from tilewright.files import PathLike, write_atomically
from tilewright.runtime import abi
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Machine, Program, Step
from tilewright.version import VERSION as RELEASE

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 1
PAGE = 1 << 16  # The weights start at a multiple of this, which is a page boundary on every system.
MAX_MANIFEST_BYTES = 256 << 20

# Magic, version, CRC-32 of the weights, and the sizes of manifest, code and weights. A SHA-256 follows.
_HEADER = struct.Struct("<8sIIQQQ")
_BODY = _HEADER.size + 32


def write(program: Program, path: PathLike) -> None:
    objects = [program.support, *program.kernels.values()]
    manifest = {
        "release": RELEASE,
        "machine": {**asdict(program.machine), "features": sorted(program.machine.features)},
        "inputs": [asdict(port) for port in program.inputs],
        "outputs": [asdict(port) for port in program.outputs],
        "support": len(program.support),
        "kernels": [[symbol, len(code)] for symbol, code in program.kernels.items()],
        "steps": [asdict(step) for step in program.steps],
        "arena_bytes": program.arena_bytes,
        "scratch_bytes": program.scratch_bytes,
        "thread_scratch_bytes": program.thread_scratch_bytes,
    }
    text, code, weights = json.dumps(manifest).encode(), b"".join(objects), program.weights.data
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(weights), len(text), len(code), weights.nbytes)
    body = (text + code).ljust(_weights_start(len(text), len(code)) - _BODY, b"\0")
    with write_atomically(path) as file:
        for part in (header, hashlib.sha256(header + body).digest(), body, weights):
            file.write(part)


def read(path: PathLike) -> Program:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected the path of a .twm file, not a {type(path).__name__}")
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            start = file.read(_BODY)
            if not start.startswith(MAGIC):
                raise FileError(f"{name} is not a compiled Tilewright model{_describe(start)}")
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None

    def damaged(why: str) -> FileError:
        return FileError(f"{name} is damaged: {why}")

    if len(start) < _BODY:
        raise damaged(f"it is truncated, at {len(start)} bytes")
    _, version, crc, manifest_size, code_size, weight_size = _HEADER.unpack_from(start)
    if version > VERSION:
        raise FileError(f"{name} has format version {version}, from a newer release; this one reads up to {VERSION}")
    weights_start = _weights_start(manifest_size, code_size)
    if len(contents) != (expected := weights_start + weight_size):
        truncated = "it is truncated: " * (len(contents) < expected)
        raise damaged(f"{truncated}it has {len(contents):,} bytes, but its header says {expected:,}")
    body = memoryview(contents)[_BODY:weights_start]
    digest = hashlib.sha256(start[: _HEADER.size])
    digest.update(body)
    if digest.digest() != start[_HEADER.size :] or manifest_size > MAX_MANIFEST_BYTES:
        raise damaged("the checksum of its manifest and code is wrong")
    weights = np.frombuffer(contents, np.uint8, weight_size, weights_start)
    if zlib.crc32(weights.data) != crc:
        raise damaged("the checksum of its weights is wrong")
    try:
        return _program(json.loads(bytes(body[:manifest_size])), body[manifest_size:][:code_size], weights)
    except (TilewrightError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise damaged(f"its manifest makes no sense ({type(error).__name__}: {error})") from None


def _weights_start(manifest_size: int, code_size: int) -> int:
    return -(-(_BODY + manifest_size + code_size) // PAGE) * PAGE


def _describe(start: bytes) -> str:
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer; fetch the file with `git lfs pull`"
    return ", or its start is damaged; `tilewright compile MODEL -o FILE.twm` makes one"


def _step(entry: Any) -> Step:
    arguments = tuple((int(base), int(at)) for base, at in entry["arguments"])
    flops, nbytes, weight_bytes = counts = [entry.get(key) for key in ("flops", "nbytes", "weight_bytes")]
    if any(count is not None and (type(count) is not int or count < 0) for count in counts):
        raise ValueError("a step's flops and bytes are not whole numbers from 0")
    if (device := entry.get("device", "cpu")) not in ("cpu", "npu", "cuda"):
        raise ValueError(f"a step runs on the unknown device {device!r}")
    sizes = tuple(map(int, entry.get("sizes", ())))
    if device == "cuda" and len(sizes) != len(arguments):
        raise ValueError("a GPU step lacks the sizes of its arguments")
    rest = flops, nbytes, weight_bytes, device, str(entry.get("reason", "")), int(entry.get("macs", 0)), sizes
    return Step(entry["kernel"], arguments, entry["name"], tuple(entry["sources"]), *rest)


def _program(manifest: Any, code: memoryview, weights: Array) -> Program:
    def ports(key: str) -> tuple[Port, ...]:
        return tuple(Port(p["name"], tuple(map(int, p["shape"])), dtypes.dtype_name(p["dtype"])) for p in manifest[key])

    position, kernels = manifest["support"], {}
    for symbol, size in manifest["kernels"]:
        kernels[symbol], position = bytes(code[position : position + size]), position + size
    steps = tuple(map(_step, manifest["steps"]))
    machine, inputs, outputs = manifest["machine"], ports("inputs"), ports("outputs")
    bases = range(abi.FIRST_PORT + len(inputs) + len(outputs))
    if position != len(code) or any(
        s.kernel not in kernels or any(b not in bases for b, _ in s.arguments) for s in steps
    ):
        raise ValueError("the steps do not fit the code")
    return Program(
        Machine(str(machine["name"]), str(machine["triple"]), frozenset(machine["features"])),
        inputs,
        outputs,
        steps,
        kernels,
        bytes(code[: manifest["support"]]),
        weights,
        *(int(manifest[key]) for key in ("arena_bytes", "scratch_bytes", "thread_scratch_bytes")),
    )
