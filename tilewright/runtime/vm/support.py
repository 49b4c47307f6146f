"""The native half of the runtime as an LLVM module: the interpreter and the thread pool, for one architecture.

A file carries it as object code, so that loading needs no compiler. The interpreter's name has a digest of its text.
If a file lacks that name it comes from another release, and the module is compiled when the file is used.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path
from string import Template

import llvmlite.binding as llvm

from tilewright.runtime.host import host_cpu
from tilewright.runtime.sizing import MAX_VALUE
from tilewright.runtime.vm import bytecode

# The mode is MXCSR.
_X86 = """
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @get_mode() nounwind {
  %cell = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %mode = load i32, ptr %cell
  %wide = zext i32 %mode to i64
  ret i64 %wide
}

define internal void @set_mode(i64 %wide) nounwind {
  %cell = alloca i32
  %mode = trunc i64 %wide to i32
  store i32 %mode, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}
"""

# The mode is FPCR. Hint 1 is YIELD.
_ARM = """
declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define internal void @pause() nounwind {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}

define internal i64 @get_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
"""


def _portable_text() -> str:
    parts = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("interpreter.ll", "threads.ll")]
    numbers = vars(bytecode) | {op.name: op.value for op in bytecode.Op}
    return Template(re.sub(r" *;.*", "", "".join(parts))).safe_substitute(numbers, MAX_VALUE=MAX_VALUE)


_TEXT = _portable_text()
INTERPRET = f"tw_interpret_{hashlib.sha256((_TEXT + _X86 + _ARM).encode()).hexdigest()[:16]}"
SYMBOLS = (INTERPRET, "tw_parallel_for", "tw_pool_start", "tw_pool_stop")


def support_module(triple: str) -> str:
    clock, flags = (6, 0x1002) if "apple" in triple else (1, 0x22)
    common = Template(_TEXT).substitute(INTERPRET=INTERPRET, MONOTONIC=clock, PRIVATE_AND_ANONYMOUS=flags)
    return common + (_X86 if triple.startswith("x86_64") else _ARM)


def support_for(carried: bytes, triple: str = "") -> bytes:
    """What a program carries, if that is current. Otherwise it is compiled: for the triple, or for this machine."""
    return carried if INTERPRET.encode() in carried else _compiled(triple or host_cpu().triple)


@cache
def _compiled(triple: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(opt=1, reloc="pic", codemodel="small")
    module = llvm.parse_assembly(support_module(triple), llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    return bytes(machine.emit_object(module))
