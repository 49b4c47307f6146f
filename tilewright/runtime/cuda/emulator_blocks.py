"""Running the blocks of one emulated launch on one host thread, and putting what went wrong into words."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import ExecutionError
from tilewright.runtime.cuda import emulator_abi as abi
from tilewright.runtime.cuda.emulator_abi import Outcome, Waiting
from tilewright.runtime.cuda.kernels import Call, Dim3
from tilewright.runtime.linking import Library
from tilewright.runtime.memory import address

MOST_SHARED_BYTES = 227 << 10  # On sm_90, which has the most.
_COPIES = 1 << 20  # That a block can have under way. Its threads get equal parts.
_RACES = {
    Outcome.READ_AFTER_WRITE: ("reads", "wrote"),
    Outcome.WRITE_AFTER_READ: ("writes", "read"),
    Outcome.WRITE_AFTER_WRITE: ("writes", "wrote"),
}


class Function(NamedTuple):
    library: Library  # Keeps the code loaded.
    run_blocks: Callable[[int], None]
    entry: int
    parameters: int
    architecture: int


def indices(numbers: Array, extents: Dim3) -> Array:
    """The x, y and z of each block or thread. x varies fastest."""
    return np.stack(np.unravel_index(numbers, extents, order="F"), axis=1).astype(np.int32)


class BlockRunner:
    def __init__(self) -> None:
        self._block = np.zeros(1, abi.BLOCK)
        self._threads = np.zeros(abi.MOST_THREADS, abi.THREAD)
        # Stacks are handed out from the top. Those to spare are for the scheduler, and for an overflow to land in.
        self._stacks = _reserve((abi.MOST_THREADS + 16) * abi.STACK_BYTES)
        self._copies = _reserve(_COPIES * abi.COPY.itemsize)
        self._exchange = _reserve(abi.MOST_THREADS // abi.WARP_LANES * 2 * abi.EXCHANGE_BYTES)
        self._shared = _reserve(MOST_SHARED_BYTES)
        self._writers, self._readers = _reserve(2 * MOST_SHARED_BYTES), _reserve(2 * MOST_SHARED_BYTES)

    def run(self, call: Call, blocks: Array, seed: int) -> None:
        """`blocks` are the numbers of those to run, in order."""
        function, launch = call.function, call.launch
        ctaids = indices(blocks, launch.grid)
        arguments = np.array([*zip(call.pointers, call.sizes)], np.int64)
        self._prepare_threads(launch.block)
        block = self._block[0]
        block["kernel"], block["architecture"] = function.entry, function.architecture
        block["arguments"], block["random"] = address(arguments), seed
        block["ctaid"], block["blocks_left"] = address(ctaids), len(blocks)
        block["threads"], block["thread_count"] = address(self._threads), math.prod(launch.block)
        block["free_stack"] = address(self._stacks) + self._stacks.size
        block["shared"], block["shared_bytes"] = address(self._shared), launch.shared_bytes
        block["writers"], block["readers"] = address(self._writers), address(self._readers)
        function.run_blocks(address(self._block))
        if block["outcome"] not in (Outcome.FINISHED, Outcome.BAD_INDEX):
            where = tuple(ctaids[-block["blocks_left"]].tolist())
            culprit = self._name(block["culprit"])
            raise ExecutionError(
                f"GPU emulator: in {launch.entry}, block {where}, {culprit} {self._fault(call, block)}"
            )

    def _prepare_threads(self, extents: Dim3) -> None:
        numbers = np.arange(math.prod(extents))
        threads = self._threads[: numbers.size]
        threads["block"], threads["number"], threads["waiting"] = address(self._block), numbers, Waiting.EXITED
        threads["tid"][:, :3] = indices(numbers, extents)
        threads["exchange"] = address(self._exchange) + numbers // abi.WARP_LANES * 2 * abi.EXCHANGE_BYTES
        part = (_COPIES // numbers.size - 3) * abi.COPY.itemsize  # Not a power of two, for the cache's sake.
        threads["first_copy"] = address(self._copies) + numbers * part
        threads["copy_limit"] = threads["first_copy"] + part

    def _name(self, thread: int) -> str:
        return f"thread {tuple(self._threads['tid'][thread, :3].tolist())}"

    def _state(self, thread: int) -> str:
        waiting, line = self._threads[thread][["waiting", "line"]].tolist()
        if waiting == Waiting.EXITED:
            return "has exited"
        return f"waits at the {'barrier' if waiting == Waiting.AT_BARRIER else 'warp operation'} on line {line}"

    def _fault(self, call: Call, block: Any) -> str:
        first, second, third = block["details"].tolist()
        match outcome := Outcome(block["outcome"]):
            case Outcome.GLOBAL_RANGE:
                access = f"touches {second} bytes of global memory at {first:#x}, which is out of bounds"
                if third < 0:
                    return f"{access} of every parameter"
                offset = first - call.pointers[third]
                return f"{access}: offset {offset} in parameter {third}, which has {call.sizes[third]} bytes"
            case Outcome.SHARED_RANGE:
                limit = f"the launch has {call.launch.shared_bytes} bytes"
                return f"touches {second} bytes of shared memory at offset {first}, which is out of bounds: {limit}"
            case Outcome.GLOBAL_ALIGNMENT:
                return f"makes a misaligned access to global memory: {first:#x} is not a multiple of {second}"
            case Outcome.SHARED_ALIGNMENT:
                return f"makes a misaligned access to shared memory: offset {first} is not a multiple of {second}"
            case Outcome.READ_AFTER_WRITE | Outcome.WRITE_AFTER_READ | Outcome.WRITE_AFTER_WRITE:
                does, did = _RACES[outcome]
                other = "other threads" if third < 0 else self._name(third - 1)
                access = f"{does} {second} bytes of shared memory at offset {first}"
                return f"{access}, which {other} {did} with no barrier between: a race"
            case Outcome.DIVERGENCE:
                pair = [block["culprit"], first]
                kind = "warp operation" if Waiting.IN_WARP in self._threads["waiting"][pair] else "barrier"
                return f"{self._state(pair[0])}, but {self._name(first)} {self._state(first)}: a divergent {kind}"
            case Outcome.PARTIAL_WARP:
                return f"is in a partial warp, but the warp operation on line {first} needs all 32 lanes"
            case Outcome.COPY_SOURCE:
                return f"gives {first} source bytes to an asynchronous copy of {second}"
            case Outcome.TOO_MANY_COPIES:
                return "starts more asynchronous copies without a wait than the emulator can hold"
            case _:
                return f"needs more than the emulator's {abi.STACK_BYTES >> 10} KiB of private memory"


def _reserve(nbytes: int) -> Array:
    """Aligned to a page. Only the pages that get touched take up memory."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # A system without huge pages refuses the advice.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)
