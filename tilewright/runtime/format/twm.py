"""The `.twm` file: a header, a JSON manifest, object code, and weights that are mapped rather than read.

docs/internals/twm-format.md specifies the format. Every byte is under a checksum, which is verified before any code is
linked.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import struct
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.errors import FileError, TilewrightError
from tilewright.files import PathLike, note_input, refuse_lfs_pointer, write_atomically
from tilewright.runtime.format.manifest import PAGE, from_manifest, to_manifest
from tilewright.runtime.mapping import MappedFile
from tilewright.runtime.program import Program, best_variant
from tilewright.version import VERSION as RELEASE

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 3  # The earlier ones lack control flow, and carry another runtime, which `vm/support.py` replaces.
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
    with write_atomically(path) as file, intact_weights(program):
        file.writelines(_parts(program))


def intact_weights(program: Program) -> AbstractContextManager[None]:
    """For a block that reads a program's weights. It raises if they lie in a file that has changed."""
    return program.file.unchanged() if program.file else nullcontext()


def _parts(program: Program) -> list[bytes | memoryview]:
    variants = program.variants
    weights = lay_out_weights(variants)
    first, *others = map(to_manifest, variants, weights.starts)
    text = json.dumps({"release": RELEASE, **first, "variants": others}).encode()
    programs = [program for each in variants for program in (each, each.general) if program]
    code = b"".join(part for each in programs for part in (each.support, *each.kernels.values()))
    crc = 0
    for part in weights.parts:
        crc = zlib.crc32(part, crc)
    header = _HEADER.pack(MAGIC, VERSION, crc, len(text), len(code), weights.nbytes)
    body = (text + code).ljust(_weights_start(len(text), len(code)) - _BODY, b"\0")
    return [header, hashlib.sha256(header + body).digest(), body, *weights.parts]


def read(path: PathLike) -> Program:
    """Of several variants, the best for this machine."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected the path of a .twm file, not a {type(path).__name__}")
    name = os.fspath(path)
    changed = (
        f"{name} has been overwritten since it was loaded, and the weights are gone; load it again.\n"
        "  To update a file that is in use, rename the new one over it, as `save` and `mv` do."
    )
    try:
        with open(path, "rb") as file:
            note_input(path, "the model")
            start = file.read(_BODY)
            if not start.startswith(MAGIC):
                refuse_lfs_pointer(start, ValueError)
                raise FileError(f"{name} is not a compiled Tilewright model{_describe(start)}")
            mapped = MappedFile(file, partial(FileError, changed))
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    with mapped.unchanged():
        program = _parse(name, start, mapped)
    return replace(program, file=mapped) if mapped.is_shared else program


def _parse(name: str, start: bytes, mapped: MappedFile) -> Program:
    contents = mapped.contents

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
    body = bytes(contents[_BODY:weights_start])
    digest = hashlib.sha256(start[: _HEADER.size])
    digest.update(body)
    if digest.digest() != start[_HEADER.size :] or manifest_size > MAX_MANIFEST_BYTES:
        raise damaged("the checksum of its manifest and code is wrong")
    weights = np.frombuffer(contents, np.uint8, weight_size, weights_start)
    if zlib.crc32(weights.data) != crc:
        raise damaged("the checksum of its weights is wrong")
    mapped.expect(weights_start, crc)
    try:
        manifest, code = json.loads(body[:manifest_size]), io.BytesIO(body[manifest_size:][:code_size])
        variants = [from_manifest(manifest, code, weights)]
        variants += [from_manifest(entry, code, weights) for entry in manifest.get("variants", ())]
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
    return ", or its start is damaged; `tilewright compile MODEL -o FILE.twm` makes one"
