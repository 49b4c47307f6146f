"""From the loop IR to an LLVM module for the NVPTX back end, with an entry for each launch.

Expressions, loops and branches are written as for the CPU. What differs is memory: a buffer that outlives a launch
lies in scratch memory, a shared one in the block's one dynamic array, and any other is the thread's own.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from tilewright import dtypes
from tilewright.errors import ScheduleError, UnsupportedError
from tilewright.runtime import abi
from tilewright.runtime.cuda.kernels import ALIGNMENT, Launch, Size
from tilewright.runtime.libraries import MARKERS
from tilewright.schedule.libraries import read_call
from tilewright.targets.base import KernelSource
from tilewright.targets.cuda import instructions, mathematics, swizzles, warpgroup_instructions
from tilewright.targets.cuda.barriers import accesses, insert_barriers
from tilewright.targets.cuda.expand import GpuExpander
from tilewright.targets.cuda.fragments import use_tensor_cores
from tilewright.targets.cuda.hardware import REGISTER_FILE, VECTOR_BYTES, Gpu
from tilewright.targets.cuda.launches import (
    Grid,
    allocated,
    is_scheduled,
    split_launches,
    spread,
    tensor_core_sums,
    to_grid,
    with_single_writers,
)
from tilewright.targets.cuda.pipelines import pipeline
from tilewright.targets.cuda.recurrences import accumulate_in_place, peel_first_steps
from tilewright.targets.cuda.virtual_threads import interleave
from tilewright.targets.libraries import is_library_call
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal
from tilewright.targets.llvm_ir.expressions import REPORT, Binding, ExpressionWriter
from tilewright.targets.llvm_ir.statements import StatementWriter
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Atom, Compound, Index, as_index, ceil_div, maximum, number_of, product
from tilewright.te.loops import Allocate, Block, Buffer, For, Function, Native, Prefetch, Stmt, Store
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Storage

MAX_PRIVATE_BYTES = 4096  # A thread's larger buffers lie in scratch memory.
MAX_SCRATCH_BYTES = 4 << 30  # Of those, for all threads of a launch.
MAX_TENSORS = 4093  # With the status and the scratch memory, they fill the 32,764 bytes of an entry's parameters.
MODEST_REGISTERS = 128
_SYMBOL = "tw_kernel"


def generate(function: Function, gpu: Gpu) -> KernelSource:
    if (count := len(function.params) + len(function.sizes)) > MAX_TENSORS:
        raise UnsupportedError(f"one kernel takes {count:,} tensors, and the limit on a GPU is {MAX_TENSORS:,}")
    temporaries: list[Buffer] = []
    statements = list(split_launches(function.body, temporaries))
    offsets, declarations, entries, launches = {}, dict[str, str](), [], []
    fixed = peak = ZERO
    for buffer in temporaries:
        offsets[buffer], fixed = fixed, fixed + _whole_lines(buffer.nbytes)
    for number, stmt in enumerate(statements):
        if is_library_call(stmt):
            launches.append(_library_launch(stmt, f"{_SYMBOL}_{number}", function, offsets))
            continue
        grid = _to_threads(stmt, gpu)
        writer = _EntryWriter(grid, gpu, declarations, fixed, "int64" if function.sizes else _index_dtype(grid.body))
        entries.append(writer.define(f"{_SYMBOL}_{number}", number, function, offsets))
        x, y, z = (_formula(extent, function.sizes) for extent in grid.blocks)
        launches.append(Launch(f"{_SYMBOL}_{number}", (x, y, z), grid.block, writer.shared_bytes))
        peak = maximum(peak, writer.scratch_bytes)
    shared = "@shared = external addrspace(3) global [0 x i8], align 1024"
    text, scratch = "\n\n".join([shared, *entries, "\n".join(declarations.values())]), maximum(peak, fixed)
    nbytes = tuple(_formula(each, function.sizes) for each in (scratch, *(x.nbytes for x in function.params)))
    symbol = "tw_" + hashlib.sha256(repr([text, launches, nbytes]).encode()).hexdigest()[:24]
    named = tuple(launch._replace(entry=launch.entry.replace(_SYMBOL, symbol)) for launch in launches)
    return KernelSource(symbol, text.replace(_SYMBOL, symbol), scratch=scratch, launches=named, nbytes=nbytes)


def _library_launch(call: Native, name: str, function: Function, temporaries: Mapping[Any, Index]) -> Launch:
    starts, sizes = read_call(call)
    places: list[Index] = []
    for start in starts:
        offset = loops.offset(start) * dtypes.itemsize(start.dtype)
        if start.source in temporaries:
            places += as_index(1), temporaries[start.source] + offset
        else:
            places += as_index(2 + list[Storage](function.params).index(start.source)), offset
    x, y, z, *rest = (_formula(each, function.sizes) for each in (*sizes[:3], *places, *sizes[3:]))
    return Launch(f"{name}_{MARKERS['cublas']}", (x, y, z), (1, 1, 1), 0, (starts[0].dtype, starts[1].dtype, *rest))


def _whole_lines(nbytes: Index) -> Index:
    return ceil_div(maximum(nbytes, ZERO), abi.ALIGNMENT) * abi.ALIGNMENT


def _formula(size: Index, sizes: Sequence[Atom]) -> Size:
    """As the launcher evaluates it."""

    def atom(each: Atom) -> Size:
        if isinstance(each, Compound):
            return [each.op, _formula(each.left, sizes), _formula(each.right, sizes)]
        return ["size", sizes.index(each)]

    def chain(op: str, operands: list[Size]) -> Size:
        return reduce(lambda left, right: [op, left, right], operands)

    terms = [chain("*", [*map(atom, term), *[scale] * (scale != 1)]) for term, scale in size.sorted_terms()]
    return chain("+", terms + [size.const] * (size.const != 0) or [0])


def _to_threads(stmt: Stmt, gpu: Gpu) -> Grid:
    """The passes, in order."""
    if is_scheduled(stmt):
        grid = to_grid(stmt)
        body = interleave(grid.body)
        if tensor_core_sums(body):
            body = accumulate_in_place(
                peel_first_steps(body), frozenset(x for x in allocated(body) if x.scope != "shared")
            )
        grid = insert_barriers(pipeline(with_single_writers(use_tensor_cores(replace(grid, body=body), gpu))))
    else:
        grid = spread(stmt)
    grid = swizzles.cut_into_panels(grid)
    return replace(grid, body=GpuExpander().expand(grid.body))


def _index_dtype(block: Block) -> str:
    """32 bits, which a GPU computes with much faster, unless some index may need more."""
    for node in nodes.walk(node for stmt in loops.statements(block) for node in loops.expressions(stmt)):
        own = node.indices if isinstance(node, Load) else [node.index] if isinstance(node, Holds | IndexValue) else ()
        compounds = [atom for index in own for atom in index.atoms() if isinstance(atom, Compound)]
        indices = [*own, *(side for atom in compounds for side in (atom.left, atom.right))]
        if any(max(-index.lo, index.hi, abs(index.const)) >= 1 << 30 for index in indices):
            return "int64"
    return "int32"


class _GpuExpressions(ExpressionWriter):
    failed = "void"

    def apply(self, op: str, args: Sequence[Value], dtype: str) -> Value:
        return (
            instructions.shuffle(self.asm, *args) if op == "shuffle" else mathematics.apply(self.asm, op, args, dtype)
        )

    def address(self, buffer: Storage, offset: Index) -> Value:
        if not (panel := swizzles.panel_of(buffer)):
            return super().address(buffer, offset)
        # The pattern repeats, so whole periods are added afterwards. What is left is the same in most iterations.
        period = swizzles.ROWS * panel
        rest = Index({term: scale for term, scale in offset.terms.items() if scale % period}, offset.const % period)
        base = self.bindings[buffer].value

        def start() -> Value:
            return self.advance(buffer, base, swizzles.swizzled(self.asm, buffer, self.index(rest)))

        pointer = (
            start() if rest.opaque else self.asm.hoisted(self.depth_of(rest), ("swizzled", buffer, base, rest), start)
        )
        periods = offset - rest
        for part in (periods - periods.const, as_index(periods.const)):
            pointer = pointer if part == 0 else self.advance(buffer, pointer, self.index(part))
        return pointer

    def alignment(self, buffer: Storage, offset: Index) -> int:
        return math.gcd(math.gcd(offset.step, offset.const) * dtypes.itemsize(buffer.dtype), ALIGNMENT)


class _EntryWriter(StatementWriter):
    def __init__(self, grid: Grid, gpu: Gpu, declarations: dict[str, str], scratch_bytes: Index, integer: str) -> None:
        super().__init__(_GpuExpressions(Assembler(declarations), integer))
        self.grid, self.gpu, self.scratch_bytes, self.shared_bytes = grid, gpu, scratch_bytes, 0
        self._shared: dict[Buffer, int] = {}
        self._warpgroup_products = [
            x for x in loops.statements(grid.body) if isinstance(x, Native) and x.function == "wgmma"
        ]

    def define(self, name: str, number: int, function: Function, temporaries: dict[Buffer, Index]) -> str:
        asm, bindings, params = self.asm, self.exprs.bindings, function.params
        written = {buffer for stmt in self.grid.body for buffer in accesses(stmt).written}
        header = ["ptr addrspace(1) %status", "ptr addrspace(1) %scratch"]
        bindings[REPORT] = Binding(Value("%status", "global"))
        for position, buffer in enumerate(params):
            # What is known to be read only goes through the GPU's faster cache for that.
            header.append(f"ptr addrspace(1) {'noalias readonly ' * (buffer not in written)}%a{position}")
            bindings[buffer] = Binding(Value(f"%a{position}", "global"))
        for position, size in enumerate(function.sizes):
            header.append(f"i64 %s{position}")
            bindings[size] = Binding(Value(f"%s{position}", "int64"))
        for buffer, offset in temporaries.items():
            bindings[buffer] = Binding(self._in_scratch(self._wide(offset)))
        for tag, var in self.grid.indices.items():
            if var.hi > 0:
                bindings[var] = Binding(asm.convert("zext", instructions.index_of(asm, tag), self.exprs.integer))
        if self.gpu.overlaps_launches:
            instructions.follow_the_launch_before(asm, bindings[params[-1]].value)
        self.block(self.grid.body)
        threads = ",".join(map(str, self.grid.block))
        tiled = f' "nvvm.minctasm"="{self._resident_blocks()}"' if self.shared_bytes else ""
        return (
            f"define ptx_kernel void @{name}({', '.join(header)}) #{number} {{\n{asm.text()}\n  ret void\n}}\n"
            f'attributes #{number} = {{ nounwind "nvvm.maxntid"="{threads}"{tiled} }}'
        )

    def _resident_blocks(self) -> int:
        """That ptxas must leave registers for. Left alone, it may spill a tile's accumulators to fit one more.

        But `wgmma` needs few registers beside its sums, and a second block works while the first is at a barrier.
        """
        sums = {x.addresses[0].source: x.values[0].as_index().const // 2 for x in self._warpgroup_products}
        if not 0 < sum(sums.values()) <= MODEST_REGISTERS - 32:
            return 1
        by_registers = REGISTER_FILE // (MODEST_REGISTERS * math.prod(self.grid.block))
        return max(min(by_registers, self.gpu.shared_bytes // (self.shared_bytes + 1024)), 1)

    def block(self, block: Block) -> None:
        for stmt in block:
            if not self._copy_async(stmt):
                super().block((stmt,))

    def other(self, stmt: Stmt) -> None:
        asm, exprs = self.asm, self.exprs
        match stmt:
            case Allocate(buffers, body):
                for buffer in buffers:
                    exprs.bindings[buffer] = Binding(self._allocate(buffer), private=buffer.scope != "shared")
                    exprs.written(buffer)
                self.block(body)
            case Native(function, "") if function.startswith("wgmma"):
                warpgroup_instructions.write(exprs, stmt)
                exprs.forget()
            case Native(function, "", addresses, values):
                pointers = [exprs.address(address.source, *address.indices) for address in addresses]
                if function == "barrier":
                    if self._warpgroup_products:
                        warpgroup_instructions.publish_shared_memory(asm)
                    instructions.barrier(asm)
                elif function == "copies.commit" and self.gpu.has_async_copies:
                    instructions.commit_copies(asm)
                elif function == "copies.wait" and self.gpu.has_async_copies:
                    instructions.wait_for_copies(asm, exprs.value(values[0]))
                elif function == "mma":
                    instructions.multiply(asm, self.gpu, (addresses[1].dtype, addresses[2].dtype), *pointers)
                elif function.startswith("ldmatrix"):
                    instructions.load_matrices(asm, function, *pointers)
                elif function == "transpose_in_quad":
                    instructions.transpose_in_quad(asm, *pointers)
                exprs.forget()
            case Prefetch():
                pass
            case _:
                raise ScheduleError("a GPU cannot run an intrinsic of the CPU; its own is tw.intrinsics.mma")

    def _allocate(self, buffer: Buffer) -> Value:
        asm, most = self.asm, buffer.nbytes.hi
        nbytes = abi.aligned(int(min(most, 1 << 62)))
        if buffer.scope == "scratchpad":
            raise ScheduleError(f'{buffer.name} has the scope "scratchpad", which a GPU calls "shared"')
        if buffer.scope == "shared":
            if most == math.inf:
                raise ScheduleError(f"{buffer.name} has {buffer.nbytes} bytes, and shared memory needs a fixed number")
            if buffer not in self._shared:
                start = self.shared_bytes + -self.shared_bytes % (swizzles.ALIGNMENT if buffer.swizzled else 1)
                self._shared[buffer], self.shared_bytes = start, start + nbytes
            if self.shared_bytes > self.gpu.shared_bytes:
                raise ScheduleError(
                    f"with {buffer.name}, a block needs {self.shared_bytes:,} bytes of shared memory, and the limit of "
                    f"{self.gpu.spelling} is {self.gpu.shared_bytes:,}.\n"
                    "  Compute it at an inner loop, or make the tiles smaller."
                )
            at = f"getelementptr i8, ptr addrspace(3) @shared, i32 {self._shared[buffer]}"
            return asm.hoisted(0, buffer, lambda: asm.emit(at, "shared"))
        if nbytes <= MAX_PRIVATE_BYTES:
            return asm.stack_slot(int(most))
        return asm.hoisted(0, buffer, lambda: self._of_thread(buffer))

    def _of_thread(self, buffer: Buffer) -> Value:
        if not all(var.is_size for var in buffer.nbytes.free):
            raise ScheduleError(f"{buffer.name} has {buffer.nbytes} bytes, which are not known when the launch starts")
        asm, indices, nbytes = self.asm, list(self.grid.indices.values()), _whole_lines(buffer.nbytes)
        extents = [var.extent or ZERO for var in indices]
        thread, start = number_of([as_index(var) for var in indices], extents), self.scratch_bytes
        self.scratch_bytes += product(extents) * nbytes
        if (self.scratch_bytes - start).lo > MAX_SCRATCH_BYTES:
            raise ScheduleError(f"each of {product(extents).lo:,} threads needs {nbytes.lo:,} bytes for {buffer.name}")
        own = asm.binary("mul", self._wide(thread), self._wide(nbytes))
        return self._in_scratch(asm.binary("add", own, self._wide(start)))

    def _wide(self, index: Index) -> Value:
        if index.value is not None:
            return literal(index.value, "int64")
        return self.asm.convert("zext", self.exprs.index(index), "int64")

    def _in_scratch(self, offset: Value) -> Value:
        return self.asm.emit(f"getelementptr i8, ptr addrspace(1) %scratch, {offset}", "global")

    def _copy_async(self, stmt: Stmt) -> bool:
        """Write a store into a double buffer as `cp.async`, if it is an aligned copy from global memory or zeros."""
        lane = stmt.var if isinstance(stmt, For) and stmt.kind == "vectorized" else None
        match stmt.body if isinstance(stmt, For) and lane else (stmt,):
            case (Store((Load(buffer, (to,)),), (value,)),) if (
                buffer in self.grid.pipelined and self.gpu.has_async_copies
            ):
                exists, source = _zero_or(value)
            case _:
                return False
        exprs, nbytes = self.exprs, dtypes.itemsize(buffer.dtype) * (int(lane.hi) + 1 if lane else 1)
        if source is None or exprs.lane or exprs.bindings[source.source].value.dtype != "global" or lane in exists.free:
            return False
        places = [(buffer, to), (source.source, source.indices[0])]
        if lane and any(offset.stride(lane) != 1 for _, offset in places):
            return False
        places = [(each, offset - lane if lane else offset) for each, offset in places]
        if not 4 <= nbytes <= VECTOR_BYTES or any(exprs.alignment(*place) < nbytes for place in places):
            return False
        test = exprs.value(exists)
        target, origin = (exprs.address(*place) for place in places)
        # Even a copy of nothing is given an address that exists.
        origin = origin if exists is nodes.TRUE else self.asm.select(test, origin, exprs.bindings[source.source].value)
        instructions.copy_async(self.asm, target, origin, nbytes, test)
        return True


def _zero_or(value: Node) -> tuple[Node, Load | None]:
    """If `value` is a plain load where some condition holds, and all zero bits elsewhere: both of those."""
    match value:
        case Load() if not value.children and value.dtype != "bool":
            return nodes.TRUE, value
        case Call("select", (condition, inner, Const() as zero)) if zero is nodes.const(0, zero.dtype):
            exists, source = _zero_or(inner)
            return nodes.call("and", condition, exists), source
    return nodes.TRUE, None
