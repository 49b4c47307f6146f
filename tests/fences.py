"""Ways to make a stray access show: guard pages, poison, and a check on every index in the loop IR."""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from tilewright import dtypes
from tilewright.driver import kernel
from tilewright.runtime import abi
from tilewright.runtime.vm.bytecode import THREADS
from tilewright.runtime.vm.lone import LoneFrame
from tilewright.te import loops, nodes
from tilewright.te.index import Var, as_index

POISON = 0x7B  # As every byte of a number, it makes a huge one.
_PROT_NONE = 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, dtype, *, at_end):
    """A poisoned array between two pages that fault, and flush against one of them."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    raw = np.frombuffer(pages, np.uint8)
    raw[mmap.PAGESIZE : mmap.PAGESIZE + room] = POISON
    for offset in (0, mmap.PAGESIZE + room):
        if _libc.mprotect(raw.ctypes.data + offset, mmap.PAGESIZE, _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return np.ndarray(shape, dtype, pages, mmap.PAGESIZE + (room - nbytes) * at_end)


def fenced_copy(array, *, at_end):
    copy = fenced(array.shape, array.dtype, at_end=at_end)
    copy[...] = array
    return copy


@contextmanager
def fenced_scratch(*, at_end):
    """Kernels get poisoned, fenced scratch memory in place of their frame's own."""

    class Fenced(LoneFrame):
        def perform(self, routine):
            super().perform(routine)
            if routine == "size":
                registers = self.registers
                shared = registers[abi.THREAD_SCRATCH] - registers[abi.SCRATCH]
                self.scratch = fenced(
                    [shared + registers[THREADS] * registers[abi.THREAD_STRIDE]], np.uint8, at_end=at_end
                )
                registers[abi.SCRATCH] = self.scratch.ctypes.data
                registers[abi.THREAD_SCRATCH] = registers[abi.SCRATCH] + shared

    with mock.patch.object(kernel, "LoneFrame", Fenced):
        yield


def with_checks(function):
    """`function`, but it poisons each buffer that it allocates, and stops at any index outside its dimension.

    Its loops are not unrolled or vectorised, which would multiply the checks and the time to compile them.
    """

    def inside(access):
        if len(access.indices) == len(access.source.dims):
            return nodes.in_bounds(access)
        [offset] = access.indices
        return nodes.all_of([nodes.holds(offset), nodes.holds(access.source.size - 1 - offset)])

    def check(node):
        internal = isinstance(node, nodes.Load) and node.source not in function.params
        return nodes.call("require", inside(node), node) if internal else node

    def visit(stmt):
        match stmt:
            case loops.Store(targets, values):
                first, *others = nodes.rewrite(values, check)
                first = nodes.call("require", nodes.all_of(map(inside, targets)), first)
                return (loops.Store(targets, (first, *others)),)
            case loops.Allocate(buffers, body):
                return (replace(stmt, body=loops.join(map(_poison, buffers)) + block(body)),)
            case loops.For(kind="unrolled" | "vectorized"):
                stmt = replace(stmt, kind="serial")
        return loops.map_blocks(stmt, block)

    def block(statements):
        return loops.join(map(visit, statements))

    return replace(function, body=block(function.body))


def _poison(buffer):
    variables = [Var("p", dim) for dim in buffer.dims]
    value = np.full(8, POISON, np.uint8).view(dtypes.to_numpy(buffer.dtype))[0].item()
    block = (loops.store(nodes.load(buffer, map(as_index, variables)), nodes.const(value, buffer.dtype)),)
    for var in reversed(variables):
        block = loops.loop(var, block)
    return block
