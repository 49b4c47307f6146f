"""From the loop IR to an LLVM module.

A kernel is `i32 kernel(ptr context, ptr arguments)`. The arguments are 8 bytes each: its buffers, then its sizes.
It returns 0, or 1 if a check failed, which it reports as `abi` says. The body of a parallel loop becomes a task,
`i32 task(ptr closure, i64 begin, i64 end, ptr scratch)`, which the context's thread pool runs. Small buffers lie on
the stack, and others in scratch memory that the caller provides, so a kernel never allocates.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import reduce
from importlib.resources import files

from tilewright.errors import ScheduleError, TargetError, UnsupportedError
from tilewright.runtime import abi
from tilewright.schedule.libraries import GEMM, read_call
from tilewright.targets.base import KernelSource
from tilewright.targets.cpu.expand import expand
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.libraries import check_library
from tilewright.targets.llvm_ir.assembler import Assembler, Value, literal
from tilewright.targets.llvm_ir.expressions import REPORT, Binding, ExpressionWriter
from tilewright.targets.llvm_ir.statements import StatementWriter
from tilewright.te.index import ZERO, Index, Var, ceil_div, maximum
from tilewright.te.loops import (
    GPU_THREADS,
    Allocate,
    Buffer,
    For,
    Function,
    Native,
    Prefetch,
    Stmt,
    has_checks,
    statements,
    take_turns,
)
from tilewright.te.nodes import Storage

MAX_REGISTER_BYTES = 32 * 64
MAX_STACK_BUFFER = 4096
MAX_STACK_FRAME = 64 * 1024
_SYMBOL = "@tw_kernel"


def generate(function: Function, cpu: Cpu, has_library: bool = False) -> KernelSource:
    check_library(function, ["float32"] * has_library, "cpu:libs=blas")
    if bound := [each for each in statements(function.body) if isinstance(each, For) and each.kind in GPU_THREADS]:
        raise ScheduleError(f'{bound[0].var.name} is bound to {bound[0].kind}, which a CPU lacks; build for "cuda"')
    module = _Module(frozenset(function.params) - function.outputs, cpu.features)
    main = _FunctionWriter(module, is_task=False)
    main.unpack(Value("%arguments", "pointer"), [*function.params, *function.sizes])
    if has_checks(function.body):
        main.open_report()
    main.block(expand(function.body, cpu.vector_bytes))
    module.functions.append(main.define(f"define i32 {_SYMBOL}(ptr %context, ptr %arguments)"))
    # Without the last two, LLVM splits 512-bit vectors in half.
    width = cpu.vector_bytes * 8
    attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'
    text = "\n\n".join([*module.functions, "\n".join(module.declarations.values()), attributes])
    if not cpu.is_arm and "f16c" not in cpu.features and " half" in text:
        raise UnsupportedError(f"float16 needs the F16C instructions, which {cpu.name} lacks")
    for line in re.findall(r"(?m)^\s*; requires:(.*)$", "\n".join(module.libraries)):
        if lacking := sorted(set(line.replace(",", " ").split()) - cpu.features):
            raise TargetError(f"an intrinsic requires {', '.join(lacking)}, which {cpu.name} lacks")
    # Naming a kernel by its content lets any set of kernels link together, and equal ones be shared.
    symbol = "tw_" + hashlib.sha256("\0".join([text, *module.libraries]).encode()).hexdigest()[:24]
    text = text.replace(_SYMBOL, f"@{symbol}")
    return KernelSource(
        symbol, text, tuple(module.libraries), main.scratch_peak, module.thread_scratch, module.tasks > 0
    )


class _Module:
    def __init__(self, inputs: frozenset[Buffer], features: frozenset[str]) -> None:
        self.inputs, self.features = inputs, features
        self.functions: list[str] = []
        self.declarations: dict[str, str] = {}
        self.libraries: dict[str, None] = {}
        self.tasks = 0
        self.thread_scratch = ZERO


class _FunctionWriter(StatementWriter):
    def __init__(self, module: _Module, *, is_task: bool) -> None:
        self.module, self.is_task = module, is_task
        super().__init__(ExpressionWriter(Assembler(module.declarations, module.features)))
        self.stack_used = 0
        self.scratch_used = self.scratch_peak = ZERO
        self.scratch = Buffer("scratch", "uint8", ())
        pointer = Value("%scratch", "pointer") if is_task else self._field(Value("%context", "pointer"), abi.SCRATCH)
        self.exprs.bindings[self.scratch] = Binding(pointer)

    def define(self, header: str) -> str:
        return f"{header} #0 {{\n{self.asm.text()}\n  ret i32 0\n}}"

    def unpack(self, record: Value, things: Sequence[Var | Storage]) -> None:
        for position, thing in enumerate(things):
            value = self._field(record, position, "int64" if isinstance(thing, Var) else "pointer")
            self.exprs.bindings[thing] = Binding(value, steady=thing in self.module.inputs)

    def open_report(self) -> None:
        self.exprs.bindings[REPORT] = start = self.exprs.bindings[self.scratch]
        self.asm.line(f"store i64 0, {start.value}, align 8")
        self.scratch_used = self.scratch_peak = ZERO + abi.aligned(abi.REPORT_BYTES)

    def _slot(self, record: Value, position: int) -> Value:
        return self.asm.emit(f"getelementptr i64, {record}, i64 {position}", "pointer")

    def _field(self, record: Value, position: int, dtype: str = "pointer") -> Value:
        return self.asm.emit(f"load {Value('', dtype).type}, {self._slot(record, position)}", dtype)

    def other(self, stmt: Stmt) -> None:
        asm, exprs = self.asm, self.exprs
        match stmt:
            case For() if self.is_task:
                self.loop(stmt.var, exprs.index(stmt.start), exprs.index(stmt.stop), stmt.body)
            case For():
                self.parallel(stmt)
            case Allocate(buffers, body):
                before = self.scratch_used
                for group in take_turns(stmt):
                    large = [buffer for buffer in group if not self.on_stack(buffer)]
                    if large:
                        start = self.in_scratch(reduce(maximum, (buffer.nbytes for buffer in large)))
                        exprs.bindings |= dict.fromkeys(large, Binding(start, private=True))
                for buffer in buffers:
                    exprs.written(buffer)
                self.block(body)
                self.scratch_used = before
                for buffer in buffers:
                    del exprs.bindings[buffer]
            case Prefetch(target):
                read, keep_close, data = (literal(number, "int32") for number in (0, 3, 1))
                asm.call(
                    "llvm.prefetch.p0", None, exprs.address(target.source, *target.indices), read, keep_close, data
                )
            case Native(function, "") if function == GEMM:
                self.module.libraries[files(__package__).joinpath("blas.ll").read_text(encoding="utf-8")] = None
                starts, sizes = read_call(stmt)
                pointers = [exprs.address(start.source, *start.indices) for start in starts]
                asm.call("tw_gemm", None, *pointers, *map(exprs.index, sizes))
                exprs.forget()
            case Native(function, source, addresses, values):
                self.module.libraries[source] = None
                pointers = [exprs.address(address.source, *address.indices) for address in addresses]
                asm.call(function, None, *pointers, *map(exprs.value, values))
                exprs.forget()

    def on_stack(self, buffer: Buffer) -> bool:
        """Puts it there, if it is small enough."""
        if (nbytes := buffer.nbytes.value) is None:
            return False
        if (
            buffer.scope != "local" or nbytes > MAX_REGISTER_BYTES
        ):  # Accumulators end up in registers, and take no room.
            if nbytes > min(MAX_STACK_BUFFER, MAX_STACK_FRAME - self.stack_used):
                return False
            self.stack_used += nbytes
        self.exprs.bindings[buffer] = Binding(self.asm.stack_slot(nbytes), private=True)
        return True

    def in_scratch(self, nbytes: Index) -> Value:
        start = self.scratch_used
        self.scratch_used += ceil_div(maximum(nbytes, ZERO), abi.ALIGNMENT) * abi.ALIGNMENT
        self.scratch_peak = maximum(self.scratch_peak, self.scratch_used)
        return self.asm.hoisted(0, (self.scratch, start), lambda: self.exprs.address(self.scratch, start))

    def parallel(self, loop: For) -> None:
        asm, exprs, module = self.asm, self.exprs, self.module
        captured = [thing for thing in exprs.bindings if thing is not self.scratch]
        task = _FunctionWriter(module, is_task=True)
        task.unpack(Value("%closure", "pointer"), captured)
        task.loop(loop.var, Value("%begin", "int64"), Value("%end", "int64"), loop.body)
        module.tasks += 1
        name = f"{_SYMBOL}.task{module.tasks}"
        module.functions.append(
            task.define(f"define internal i32 {name}(ptr %closure, i64 %begin, i64 %end, ptr %scratch)")
        )
        module.thread_scratch = maximum(module.thread_scratch, task.scratch_peak)

        closure = asm.stack_slot(8 * len(captured))
        for position, thing in enumerate(captured):
            asm.line(f"store {exprs.bindings[thing].value}, {self._slot(closure, position)}")
        run = self._field(Value("%context", "pointer"), abi.PARALLEL_FOR)
        start, stop = exprs.index(loop.start), exprs.index(loop.stop)
        status = asm.emit(f"call i32 {run.text}(ptr %context, ptr {name}, {closure}, {start}, {stop})", "int32")
        asm.return_if(asm.binary("icmp ne", status, 0), status)
        exprs.forget()
