"""Compiled kernels on disk, keyed by all that they were made from. The cache is a convenience, so it never fails."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilewright.errors import FileError
from tilewright.files import cache_folder, write_atomically
from tilewright.targets import KernelSource, Target
from tilewright.targets.lowered import Lowered
from tilewright.version import VERSION

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Compiled:
    symbol: str
    scratch: int
    thread_scratch: int
    code: bytes


def compile_kernel(kernel: Lowered) -> Compiled:
    """A kernel that is found by its expression and its trace needs no code generation either."""
    if kernel.has_user_intrinsics:  # The trace has only their names.
        return _cached([kernel.source.text, *kernel.source.libraries], kernel.target, lambda: kernel.source)
    return _cached([kernel.task.text, kernel.schedule.trace, _own_code()], kernel.target, lambda: kernel.source)


@cache
def support_code(target: Target) -> bytes:
    source = target.support()
    return _cached([source.text], target, lambda: source).code


def _cached(ingredients: list[str], target: Target, generate: Callable[[], KernelSource]) -> Compiled:
    key = hashlib.sha256(json.dumps([VERSION, target.compiler, *ingredients]).encode()).digest()
    path = cache_folder() / "kernels" / key.hex()
    with suppress(OSError):
        # An entry starts with a checksum of its key and its contents, so a damaged or misplaced one is compiled anew.
        entry = path.read_bytes()
        if hashlib.sha256(key + entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            header, _, code = entry[_DIGEST_BYTES:].partition(b"\n")
            return Compiled(**json.loads(header), code=code)
    source = generate()
    code = target.compile(source)
    facts = {"symbol": source.symbol, "scratch": source.scratch.const, "thread_scratch": source.thread_scratch.const}
    contents = json.dumps(facts).encode() + b"\n" + code
    with suppress(OSError, FileError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with write_atomically(path, durable=False) as file:
            file.write(hashlib.sha256(key + contents).digest() + contents)
    return Compiled(source.symbol, source.scratch.const, source.thread_scratch.const, code)


@cache
def _own_code() -> str:
    """A digest of the code that turns a schedule into a kernel. Between releases the version does not follow it."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("runtime", "te", "schedule", "targets"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
