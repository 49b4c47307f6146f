"""The routines that an emulated kernel calls, as LLVM modules. Each is compiled once, when a kernel first needs it.

They are LLVM IR with three shorthands, which `expand` writes out:

- `$NAME` is a constant or a record type of `runtime/cuda/emulator_abi.py`.
- `%record->field` is the address of a field of such a record.
- `stop if %condition: outcome, details...` ends the launch, in the name of `%thread`.
"""

from __future__ import annotations

import itertools
import re
from importlib.resources import files
from string import Template

from tilewright.runtime.cuda import emulator_abi as abi

_RECORDS = {"BLOCK": abi.BLOCK, "THREAD": abi.THREAD, "COPY": abi.COPY}
_OFFSETS = {name: field[1] for record in _RECORDS.values() for name, field in (record.fields or {}).items()}
_CONSTANTS = {
    "POISON": abi.POISON,
    "STACK_BYTES": abi.STACK_BYTES,
    "EXCHANGE_BYTES": abi.EXCHANGE_BYTES,
    **{name: f"[{record.itemsize // 8} x i64]" for name, record in _RECORDS.items()},
    **{member.name: member.value for member in (*abi.Waiting, *abi.Outcome, *abi.Queue)},
}
_FIELD = re.compile(r"(%[\w.]+)->(\w+)")
_STOP = re.compile(r"\s*stop if (%\w+): (.*)")

SCHEDULER_DECLARATIONS = """
declare void @tw_stop(ptr, i64, i64, i64, i64) noreturn
declare void @tw_check_global(ptr, ptr, i64, i64, i64, i64)
declare void @tw_wait(ptr, i64, i64)
declare void @tw_defer(ptr, i64, ptr, ptr)
declare void @tw_commit(ptr, i64)
declare void @tw_land(ptr, i64, i64)
declare i32 @tw_round_to_tf32(float)
"""

# @switch saves the running coroutine in its second argument and goes on with its first, which is then in the register
# of a function's first argument. Since it names every other register as lost, LLVM saves those that matter.
_X86_SWITCH = (
    "leaq 1f(%rip), %rax; movq %rsp, (%rsi); movq %rax, 8(%rsi); movq %rbp, 16(%rsi);"
    "movq (%rdi), %rsp; movq 16(%rdi), %rbp; jmpq *8(%rdi); 1:"
)
_X86_LOST = ["rax", "rbx", "rcx", "rdx", *(f"r{n}" for n in range(8, 16)), *(f"xmm{n}" for n in range(32)), "flags"]
_ARM_SWITCH = (
    "mov x2, sp; adr x3, 1f; stp x2, x3, [x1]; str x29, [x1, #16];"
    "ldp x2, x3, [x0]; ldr x29, [x0, #16]; mov sp, x2; br x3; 1:"
)
_ARM_LOST = [*(f"x{n}" for n in range(2, 29)), "lr", *(f"q{n}" for n in range(32)), "cc"]


def scheduler_module(is_arm: bool) -> str:
    code, lost, (first, second) = (
        (_ARM_SWITCH, _ARM_LOST, ("x0", "x1")) if is_arm else (_X86_SWITCH, _X86_LOST, ("rdi", "rsi"))
    )
    code = code.replace(";", r"\0A")
    constraints = f"={{{first}}},={{{second}}},0,1," + ",".join(f"~{{{name}}}" for name in [*lost, "memory"])
    switch = f"""
define internal void @switch(ptr %to, ptr %from) alwaysinline nounwind {{
  call {{ptr, ptr}} asm sideeffect "{code}", "{constraints}"(ptr %to, ptr %from)
  ret void
}}
"""
    return expand(_source("scheduler.ll") + _source("routines.ll"), RETURN_ADDRESS_BYTES=0 if is_arm else 8) + switch


def shared_module(nbytes: int) -> str:
    return SCHEDULER_DECLARATIONS + expand(_source("shared.ll"), N=nbytes)


def warpgroup_module() -> str:
    return SCHEDULER_DECLARATIONS + expand(_source("warpgroups.ll"))


def shared_declarations(nbytes: int) -> str:
    return f"""
declare void @tw_read_shared_{nbytes}(ptr, ptr, i64)
declare void @tw_read_shared_together_{nbytes}(ptr, ptr)
declare void @tw_write_shared_{nbytes}(ptr, ptr, i64)
declare void @tw_copy_{nbytes}(ptr, ptr, ptr, i32, i64, i64)
"""


def expand(source: str, **constants: int) -> str:
    lines: list[str] = []
    numbers = itertools.count()

    def field_address(found: re.Match[str]) -> str:
        name = f"%emulator.field.{next(numbers)}"
        lines.append(f"  {name} = getelementptr i8, ptr {found[1]}, i64 {_OFFSETS[found[2]]}")
        return name

    for line in Template(source).substitute(_CONSTANTS, **constants).splitlines():
        if stop := _STOP.fullmatch(line):
            number = next(numbers)
            arguments = ", ".join(f"i64 {value}" for value in [*stop[2].split(", "), 0, 0, 0][:4])
            lines.append(f"  br i1 {stop[1]}, label %stop.{number}, label %pass.{number}\nstop.{number}:")
            lines.append(f"  call void @tw_stop(ptr %thread, {arguments})\n  unreachable\npass.{number}:")
        else:
            lines.append(_FIELD.sub(field_address, line))
    return "\n".join(lines) + "\n"


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
