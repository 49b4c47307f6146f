"""The LLVM IR of `@read_features`, which asks the CPU for the words of `runtime/instruction_sets.py`."""

from __future__ import annotations

from tilewright.runtime.instruction_sets import CPUID_WORDS, HWCAP_KEYS, XCR0

# llvmlite can assemble only for the machine that it runs on, so these two functions are given as machine code.
_X86 = r"""
; push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store eax, ebx, ecx and edx at r8; pop rbx; ret
define internal void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked noinline nounwind
    prologue [27 x i8] c"\53\49\89\D0\89\F8\89\F1\0F\A2\41\89\00\41\89\58\04\41\89\48\08\41\89\50\0C\5B\C3" {
  unreachable
}

; xor ecx, ecx; xgetbv; ret
define internal i32 @xgetbv() naked noinline nounwind prologue [6 x i8] c"\31\C9\0F\01\D0\C3" {
  unreachable
}

; A leaf past the last of its range gives another leaf's values, so it counts as zeros.
define internal void @read_leaf(i32 %leaf, i32 %subleaf, i64 %register, ptr %word) nounwind {
  %registers = alloca [4 x i32]
  %range = and i32 %leaf, u0x80000000
  call void @cpuid(i32 %range, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  call void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %at = getelementptr i32, ptr %registers, i64 %register
  %value = load i32, ptr %at
  %exists = icmp ule i32 %leaf, %last
  %bits = select i1 %exists, i32 %value, i32 0
  store i32 %bits, ptr %word
  ret void
}

; Bit 27 of leaf 1's ECX says that the system allows xgetbv.
define internal void @read_saved_registers(ptr %word) nounwind {
entry:
  %ecx.at = alloca i32
  call void @read_leaf(i32 1, i32 0, i64 2, ptr %ecx.at)
  %ecx = load i32, ptr %ecx.at
  %shifted = lshr i32 %ecx, 27
  %allowed = trunc i32 %shifted to i1
  br i1 %allowed, label %read, label %done
read:
  %bits = call i32 @xgetbv()
  store i32 %bits, ptr %word
  br label %done
done:
  ret void
}
"""


def read_features(architecture: str) -> str:
    if architecture == "aarch64":
        helpers = "declare i64 @getauxval(i64)\n"
        lines = [
            f"%bits{n} = call i64 @getauxval(i64 {key})\n  store i64 %bits{n}, ptr %word{n}"
            for n, key in enumerate(HWCAP_KEYS)
        ]
    else:
        helpers = _X86
        lines = [
            f"call void @read_leaf(i32 u{leaf:#010x}, i32 {subleaf}, i64 {register}, ptr %word{n})"
            for n, (leaf, subleaf, register) in enumerate(CPUID_WORDS)
        ]
        lines.append(f"call void @read_saved_registers(ptr %word{XCR0})")
    body = "".join(f"  %word{n} = getelementptr i64, ptr %words, i64 {n}\n  {line}\n" for n, line in enumerate(lines))
    return f"{helpers}\ndefine internal void @read_features(ptr %words) nounwind {{\n{body}  ret void\n}}\n"
