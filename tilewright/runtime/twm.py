"""The `.twm` file: a header, a JSON manifest, object code, and weights that are mapped rather than read.

docs/twm-format.md specifies the format. Every byte is under a checksum, which is verified before any code is linked.
"""

from __future__ import annotations

import hashlib
import io
import json
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import FileError, TilewrightError
from tilewright.files import PathLike, write_atomically
from tilewright.runtime import abi
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Machine, Program, Step, best_variant
from tilewright.version import VERSION as RELEASE

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 1
PAGE = 1 << 16  # The weights start at a multiple of this, which is a page boundary on every system.
MAX_MANIFEST_BYTES = 256 << 20

# Magic, version, CRC-32 of the weights, and the sizes of manifest, code and weights. A SHA-256 follows.
_HEADER = struct.Struct("<8sIIQQQ")
_BODY = _HEADER.size + 32


class Weights(NamedTuple):
    """The weights of several variants, end to end."""

    starts: list[int]
    parts: list[bytes | memoryview]
    nbytes: int


def lay_out_weights(variants: Sequence[Program]) -> Weights:
    """Each block starts on a page. Variants that pack their weights alike share one."""
    starts: list[int] = []
    parts: list[bytes | memoryview] = []
    end = 0
    for program in variants:
        same = (start for start, other in zip(starts, variants) if np.array_equal(other.weights, program.weights))
        if (start := next(same, None)) is None:
            start = _whole_pages(end)
            parts += [bytes(start - end), program.weights.data]
            end = start + program.weights.nbytes
        starts.append(start)
    return Weights(starts, parts, end)


def write(program: Program, path: PathLike) -> None:
    variants = program.variants
    weights = lay_out_weights(variants)
    first, *others = map(_manifest, variants, weights.starts)
    text = json.dumps({"release": RELEASE, **first, "variants": others}).encode()
    code = b"".join(part for each in variants for part in (each.support, *each.kernels.values()))
    crc = 0
    for part in weights.parts:
        crc = zlib.crc32(part, crc)
    header = _HEADER.pack(MAGIC, VERSION, crc, len(text), len(code), weights.nbytes)
    body = (text + code).ljust(_weights_start(len(text), len(code)) - _BODY, b"\0")
    with write_atomically(path) as file:
        for part in (header, hashlib.sha256(header + body).digest(), body, *weights.parts):
            file.write(part)


def _manifest(program: Program, weights_start: int) -> dict[str, Any]:
    return {
        "machine": {**asdict(program.machine), "features": sorted(program.machine.features)},
        "inputs": [asdict(port) for port in program.inputs],
        "outputs": [asdict(port) for port in program.outputs],
        "support": len(program.support),
        "kernels": [[symbol, len(code)] for symbol, code in program.kernels.items()],
        "steps": [asdict(step) for step in program.steps],
        "weights": [weights_start, program.weights.nbytes],
        "arena_bytes": program.arena_bytes,
        "scratch_bytes": program.scratch_bytes,
        "thread_scratch_bytes": program.thread_scratch_bytes,
    }


def read(path: PathLike) -> Program:
    """Of several variants, the best for this machine."""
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
        manifest, code = json.loads(bytes(body[:manifest_size])), io.BytesIO(body[manifest_size:][:code_size])
        variants = [_program(manifest, code, weights)]
        variants += [_program(entry, code, weights) for entry in manifest.get("variants", ())]
        if code.read():
            raise ValueError("the steps do not fit the code")
        return best_variant(variants)
    except (TilewrightError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise damaged(f"its manifest makes no sense ({type(error).__name__}: {error})") from None


def _weights_start(manifest_size: int, code_size: int) -> int:
    return _whole_pages(_BODY + manifest_size + code_size)


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def _describe(start: bytes) -> str:
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer; fetch the file with `git lfs pull`"
    return ", or its start is damaged; `tilewright compile MODEL -o FILE.twm` makes one"


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _name(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"{value!r:.40} is not a name")
    return value


def _step(entry: Any) -> Step:
    arguments = tuple((_count(base), _count(at)) for base, at in entry["arguments"])
    counts = [entry.get(key) for key in ("flops", "nbytes", "weight_bytes")]
    flops, nbytes, weight_bytes = (None if count is None else _count(count) for count in counts)
    if (device := entry.get("device", "cpu")) not in ("cpu", "npu", "cuda"):
        raise ValueError(f"a step runs on the unknown device {device!r}")
    sizes = tuple(map(_count, entry.get("sizes", ())))
    if device == "cuda" and len(sizes) != len(arguments):
        raise ValueError("a GPU step lacks the sizes of its arguments")
    rest = flops, nbytes, weight_bytes, device, _name(entry.get("reason", "")), _count(entry.get("macs", 0)), sizes
    return Step(entry["kernel"], arguments, _name(entry["name"]), tuple(map(_name, entry["sources"])), *rest)


def _program(manifest: Any, code: io.BytesIO, weights: Array) -> Program:
    """Takes this variant's part from the front of `code`."""

    def ports(key: str) -> tuple[Port, ...]:
        return tuple(
            Port(_name(p["name"]), tuple(map(_count, p["shape"])), dtypes.dtype_name(_name(p["dtype"])))
            for p in manifest[key]
        )

    def take(size: int) -> bytes:
        if not 0 <= size <= code.getbuffer().nbytes - code.tell():
            raise ValueError("the steps do not fit the code")
        return code.read(size)

    support, kernels = take(manifest["support"]), {symbol: take(size) for symbol, size in manifest["kernels"]}
    start, size = manifest.get("weights", (0, weights.nbytes))
    if start % PAGE or not 0 <= start <= start + size <= weights.nbytes:
        raise ValueError("its weights lie outside the file")
    steps = tuple(map(_step, manifest["steps"]))
    machine, inputs, outputs = manifest["machine"], ports("inputs"), ports("outputs")
    bases = range(abi.FIRST_PORT + len(inputs) + len(outputs))
    if any(s.kernel not in kernels or any(b not in bases for b, _ in s.arguments) for s in steps):
        raise ValueError("the steps do not fit the code")
    return Program(
        Machine(_name(machine["name"]), _name(machine["triple"]), frozenset(map(_name, machine["features"]))),
        inputs,
        outputs,
        steps,
        kernels,
        support,
        weights[start : start + size],
        _count(manifest["arena_bytes"]),
        _count(manifest["scratch_bytes"]),
        _count(manifest["thread_scratch_bytes"]),
    )
