"""Object code on disk, keyed by its source and its compiler. The cache is a convenience, so it never fails."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from functools import cache

from tilewright.errors import FileError
from tilewright.files import cache_folder, write_atomically
from tilewright.targets import KernelSource, Target
from tilewright.version import VERSION

_DIGEST_BYTES = 32


def compile_cached(source: KernelSource, target: Target) -> bytes:
    key = hashlib.sha256("\0".join([VERSION, target.compiler, source.text, *source.libraries]).encode()).digest()
    path = cache_folder() / "kernels" / f"{key.hex()}.o"
    with suppress(OSError):
        # An entry starts with a checksum of its key and its code, so a damaged or misplaced one is compiled anew.
        entry = path.read_bytes()
        if hashlib.sha256(key + entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    code = target.compile(source)
    with suppress(OSError, FileError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with write_atomically(path, durable=False) as file:
            file.write(hashlib.sha256(key + code).digest() + code)
    return code


@cache
def support_code(target: Target) -> bytes:
    return compile_cached(target.support(), target)
