"""Compiled kernels on disk, keyed by all that they were made from."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.files import cache_folder
from tilewright.files.disk_store import DiskStore, configured_limit
from tilewright.targets import KernelSource, Target
from tilewright.targets.lowered import Lowered
from tilewright.te.index import OPERATIONS, Atom, Compound, Index, Var, as_index, product, total
from tilewright.version import VERSION

SWITCH_SECONDS = 2e-4
_ENTRY_FORMAT = 2


_Stored: TypeAlias = list[Any]  # A size as JSON: its constant, and then each term as its scale and its atoms.


@dataclass(frozen=True)
class Compiled:
    symbol: str
    scratch: _Stored
    thread_scratch: _Stored
    code: bytes

    def memory(self, sizes: Sequence[Var]) -> tuple[Index, Index]:
        """The bytes of scratch memory, and of each thread's, where the task's symbols stand for `sizes`."""
        return _restored(self.scratch, sizes), _restored(self.thread_scratch, sizes)


def compile_kernel(kernel: Lowered) -> Compiled:
    return _prepared(kernel)()


def compile_kernels(kernels: Iterable[Lowered]) -> list[Compiled]:
    """LLVM releases the GIL, so it compiles one kernel while Python generates the next."""
    backend, interval = ThreadPoolExecutor(1), sys.getswitchinterval()
    # After each of its many calls, that thread would wait for the GIL as long as the interval, which is 5 ms.
    if is_ours := interval > 2 * SWITCH_SECONDS:
        sys.setswitchinterval(SWITCH_SECONDS)
    try:
        return [job.result() for job in [backend.submit(_prepared(kernel)) for kernel in kernels]]
    finally:
        backend.shutdown(cancel_futures=True)
        if is_ours:
            sys.setswitchinterval(interval)


def _prepared(kernel: Lowered) -> Callable[[], Compiled]:
    """A kernel that is found by its expression and its trace needs no code generation either."""
    # The trace has only the names of intrinsics, and a plugin's target may have a code generator of its own.
    if kernel.has_user_intrinsics or not kernel.target.is_built_in():
        ingredients = [kernel.task.text, kernel.source.text, *kernel.source.libraries]
    else:
        ingredients = [kernel.task.text, kernel.schedule.trace, _own_code()]
    return _cached(ingredients, kernel.target, lambda: kernel.source, kernel.task.symbols)


@cache
def support_code(target: Target) -> bytes:
    source = target.support()
    return _cached([source.text], target, lambda: source)().code


def kernel_store() -> DiskStore:
    return DiskStore(cache_folder() / "kernels", configured_limit())


def _cached(
    ingredients: list[str], target: Target, generate: Callable[[], KernelSource], symbols: Sequence[Var] = ()
) -> Callable[[], Compiled]:
    """The source is generated now if need be. The function that is returned compiles it."""
    key = hashlib.sha256(json.dumps([VERSION, _ENTRY_FORMAT, target.compiler, *ingredients]).encode()).digest()
    store = kernel_store()
    if (entry := store.get(key)) is not None:
        header, _, code = entry.partition(b"\n")
        return partial(Compiled, *json.loads(header), code=code)  # type: ignore[misc]
    source = generate()
    facts = source.symbol, _stored(source.scratch, symbols), _stored(source.thread_scratch, symbols)

    def finish() -> Compiled:
        code = target.compile(source)
        store.put(key, json.dumps(facts).encode() + b"\n" + code)
        return Compiled(*facts, code)

    return finish


def _stored(size: Index, symbols: Sequence[Atom]) -> _Stored:
    def atom(each: Atom) -> Any:
        if isinstance(each, Compound):
            return [each.op, _stored(each.left, symbols), _stored(each.right, symbols)]
        return symbols.index(each)

    return [size.const, *([scale, *map(atom, term)] for term, scale in size.sorted_terms())]


def _restored(stored: _Stored, symbols: Sequence[Var]) -> Index:
    def atom(each: Any) -> Index:
        if isinstance(each, int):
            return as_index(symbols[each])
        return OPERATIONS[each[0]](_restored(each[1], symbols), _restored(each[2], symbols))

    return total([as_index(stored[0]), *(product(map(atom, atoms)) * scale for scale, *atoms in stored[1:])])


@cache
def _own_code() -> str:
    """A digest of the code that turns a schedule into a kernel. Between releases the version does not follow it."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for folder in ("runtime", "te", "schedule", "targets"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
