"""The native half of the runtime as an LLVM module: `support.ll`, completed for one architecture."""

from __future__ import annotations

from importlib.resources import files

from tilewright.targets.cpu.hardware import Cpu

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


def support_module(cpu: Cpu) -> str:
    common = files(__package__).joinpath("support.ll").read_text(encoding="utf-8")
    monotonic_clock = "6" if "apple" in cpu.triple else "1"
    return common.replace("$MONOTONIC", monotonic_clock) + (_ARM if cpu.is_arm else _X86)
