"""A GPU on the host, for checking kernels without one. Its times say nothing of a GPU's.

It is as awkward as the PTX manual allows: fresh memory is poison, blocks and threads run in a random order, and an
asynchronous copy lands as late as it may. What the manual leaves undefined is an `ExecutionError`.
"""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, TargetError
from tilewright.runtime import memory
from tilewright.runtime.cuda.device import CudaDevice
from tilewright.runtime.cuda.emulator_abi import MOST_THREADS, POISON, HostCode, entry_symbol
from tilewright.runtime.cuda.emulator_blocks import MOST_SHARED_BYTES, BlockRunner, Function
from tilewright.runtime.cuda.kernels import Call, GpuKernel, Launch
from tilewright.runtime.cuda.segments import Stopwatch
from tilewright.runtime.device import EMULATED
from tilewright.runtime.linking import Library

_ALIGNMENT = 256
_LARGEST_BLOCK = 1024, 1024, 64
_LARGEST_GRID = 2**31 - 1, 65535, 65535
_MOST_BLOCKS = 2**26  # The emulator's own limit, since it lists them.
_WORTH_A_HOST_THREAD = 2048  # GPU threads.


class Emulator(CudaDevice):
    clock = EMULATED

    def __init__(self, threads: int = 1, seed: int = 0) -> None:
        """With one host thread, the same seed and the same calls give the same order of execution."""
        self._threads = threads
        self._random = np.random.default_rng(seed)
        self._allocations: dict[int, Array] = {}

    def allocate(self, nbytes: int) -> int:
        block = memory.allocate(nbytes + _ALIGNMENT)
        block.fill(POISON)
        start = -memory.address(block) % _ALIGNMENT
        address = memory.address(block) + start
        self._allocations[address] = block[start : start + nbytes]
        return address

    def free(self, address: int) -> None:
        if self._allocations.pop(address, None) is None:
            raise ExecutionError(f"GPU emulator: {address:#x} is freed, but no allocation starts there")

    def copy(self, target: int, source: int, nbytes: int) -> None:
        blocks = self._allocations.copy().items()
        ours = [end for end in (target, source) if any(0 <= end - start < block.size for start, block in blocks)]
        for end in ours or [target]:
            self._bytes_at(end, nbytes, "a copy")
        ctypes.memmove(target, source, nbytes)

    def functions(self, kernel: GpuKernel) -> Sequence[Function | None]:
        if not kernel.emulated:
            raise TargetError("this kernel is PTX, which the emulator cannot run. Compile it with emulate=true.")
        code = HostCode.from_bytes(kernel.code)
        code.machine.check_host()
        symbols = {entry: entry_symbol(position) for position, entry in enumerate(code.parameters)}
        library = Library(code.objects, ["tw_run_blocks", *symbols.values()])
        run_blocks = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["tw_run_blocks"])
        return [
            None
            if product
            else Function(library, run_blocks, library[symbols[entry]], code.parameters[entry], kernel.architecture)
            for entry, *_, product in kernel.launches
        ]

    def record(self, calls: Sequence[Call]) -> Sequence[Call]:
        return tuple(calls)

    def replay(self, graph: Sequence[Call]) -> None:
        for call in graph:
            self._multiply(call) if call.launch.product else self._launch(call)

    def stopwatch(self, groups: Sequence[Sequence[Call]]) -> Stopwatch:
        def seconds(calls: Sequence[Call]) -> float:
            start = time.perf_counter()
            self.replay(calls)
            return time.perf_counter() - start

        return lambda: list(map(seconds, groups))

    def _multiply(self, call: Call) -> None:
        """NumPy stands in for cuBLAS."""
        (result, left, right), (summed, factors), p = call.matrices()

        def matrices(address: int, dtype: str, down: int, across: int, flag: int, line: int, matrix: int) -> Array:
            shape, strides = (p.batch, down, across), (matrix, *((1, line) if flag else (line, 1)))
            size, last = dtypes.itemsize(dtype), sum((count - 1) * stride for count, stride in zip(shape, strides))
            held = self._bytes_at(address, (last + 1) * size * all(shape), "a call of cuBLAS")
            return np.ndarray(
                shape, dtypes.to_numpy(dtype), held, 0, [stride * size * all(shape) for stride in strides]
            )

        a = matrices(left, factors, p.rows, p.steps, p.left_is_transposed, p.left_line, p.left_matrix)
        b = matrices(right, factors, p.steps, p.columns, p.right_is_transposed, p.right_line, p.right_matrix)
        sums = matrices(result, summed, p.rows, p.columns, 0, p.result_line, p.result_matrix)
        with np.errstate(all="ignore"):
            sums[...] = a.astype(np.float32) @ b.astype(np.float32)

    def _launch(self, call: Call) -> None:
        launch = call.launch
        _check_limits(launch)
        if not len(call.pointers) == len(call.sizes) == call.function.parameters:
            given = f"{len(call.pointers)} pointers and {len(call.sizes)} sizes"
            raise ExecutionError(f"GPU emulator: {launch.entry} takes {call.function.parameters} pointers, not {given}")
        # The status is read whenever a thread exits. Holding on to the memory keeps it from being freed under a kernel.
        held = [self._bytes_at(call.pointers[0], 4, f"the status of {launch.entry}")]
        for position, (pointer, size) in enumerate(zip(call.pointers, call.sizes)):
            held.append(self._bytes_at(pointer, size, f"parameter {position} of {launch.entry}"))

        blocks = self._random.permutation(math.prod(launch.grid))
        worth = blocks.size * math.prod(launch.block) // _WORTH_A_HOST_THREAD
        workers = max(min(self._threads, blocks.size, worth), 1)
        first, *others = [(call, blocks[n::workers], int(self._random.integers(2**63))) for n in range(workers)]
        with ThreadPoolExecutor(workers) as pool:
            futures = [pool.submit(BlockRunner().run, *share) for share in others]
            BlockRunner().run(*first)
            for future in futures:
                future.result()

    def _bytes_at(self, address: int, nbytes: int, user: str) -> Array:
        if not nbytes:
            return np.empty(0, np.uint8)
        for start, block in self._allocations.copy().items():  # A finalizer may free one at any time.
            if start <= address <= start + block.size - nbytes:
                return block[address - start : address - start + nbytes]
        raise ExecutionError(f"GPU emulator: {user} has {nbytes} bytes at {address:#x}, which lie in no allocation")


def _check_limits(launch: Launch) -> None:
    if not all(1 <= extent <= most for extent, most in zip(launch.grid, _LARGEST_GRID)):
        problem = f"its grid is {launch.grid}, and must lie between (1, 1, 1) and {_LARGEST_GRID}"
    elif math.prod(launch.grid) > _MOST_BLOCKS:
        problem = f"it has {math.prod(launch.grid):,} blocks, and the emulator runs at most {_MOST_BLOCKS:,}"
    elif not all(1 <= extent <= most for extent, most in zip(launch.block, _LARGEST_BLOCK)):
        problem = f"its block is {launch.block}, and must lie between (1, 1, 1) and {_LARGEST_BLOCK}"
    elif math.prod(launch.block) > MOST_THREADS:
        problem = f"its block has {math.prod(launch.block)} threads, and the limit is {MOST_THREADS}"
    elif not 0 <= launch.shared_bytes <= MOST_SHARED_BYTES:
        problem = f"it has {launch.shared_bytes} bytes of shared memory, and the limit is {MOST_SHARED_BYTES}"
    else:
        return
    raise ExecutionError(f"GPU emulator: cannot launch {launch.entry}: {problem}")
