"""Compiled kernels on disk, keyed by all that they were made from."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilewright.driver.disk_store import DiskStore
from tilewright.errors import OptionError
from tilewright.files import cache_folder
from tilewright.targets import KernelSource, Target
from tilewright.targets.lowered import Lowered
from tilewright.version import VERSION

LIMIT_VARIABLE = "TILEWRIGHT_CACHE_MB"
DEFAULT_LIMIT_MB = 500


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


def kernel_store() -> DiskStore:
    megabytes = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch("[0-9]{1,12}", megabytes):
        raise OptionError(f"{LIMIT_VARIABLE} is a whole number of megabytes, or 0 for no cache; not {megabytes!r}")
    return DiskStore(cache_folder() / "kernels", int(megabytes) * 10**6)


def _cached(ingredients: list[str], target: Target, generate: Callable[[], KernelSource]) -> Compiled:
    key = hashlib.sha256(json.dumps([VERSION, target.compiler, *ingredients]).encode()).digest()
    store = kernel_store()
    if (entry := store.get(key)) is not None:
        header, _, code = entry.partition(b"\n")
        return Compiled(**json.loads(header), code=code)
    source = generate()
    code = target.compile(source)
    facts = {"symbol": source.symbol, "scratch": source.scratch.const, "thread_scratch": source.thread_scratch.const}
    store.put(key, json.dumps(facts).encode() + b"\n" + code)
    return Compiled(source.symbol, source.scratch.const, source.thread_scratch.const, code)


@cache
def _own_code() -> str:
    """A digest of the code that turns a schedule into a kernel. Between releases the version does not follow it."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("runtime", "te", "schedule", "targets"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
