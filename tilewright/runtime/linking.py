"""Linking object code into this process."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ExecutionError
from tilewright.runtime import libraries

# A linker keeps about 10 KB for each library that it has unloaded, and a new one takes a millisecond and 150 KB.
LIBRARIES_PER_LINKER = 32

_library_numbers = itertools.count()


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """Linked object code. It is unloaded when this is dropped."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in (objects := list(objects)):
            builder.add_object_img(code)
        if "blas" in libraries.needed_by(objects):
            builder.import_symbol(libraries.MARKERS["blas"], libraries.blas_sgemm())
        for symbol in symbols:
            builder.export_symbol(symbol)
        number = next(_library_numbers)
        linker = _linker(number // LIBRARIES_PER_LINKER)
        try:
            self._tracker = builder.link(linker, f"tilewright{number}")
        except RuntimeError as error:
            raise ExecutionError(f"cannot link the compiled code: {error}") from None
        # The linker must outlive its code. As plain attributes, the garbage collector would free them in any order.
        self._tracker.linker = linker
        weakref.finalize(self, self._tracker.close).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])
