"""From LLVM IR to object code or assembly, through llvmlite."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ExpressionError, TargetError
from tilewright.targets.cpu.hardware import Cpu, host

VERSION = ".".join(map(str, llvm.llvm_version_info))
_INLINE_ASSEMBLY = re.compile(r'(?m)^[^;\n]*\basm\s+(?:[a-z]+\s+)*"[^"]')


def to_object(text: str, libraries: Sequence[str], cpu: Cpu) -> bytes:
    return bytes(machine_for(cpu).emit_object(_module(text, libraries, cpu)))


def to_assembly(text: str, libraries: Sequence[str], cpu: Cpu) -> str:
    return str(machine_for(cpu).emit_assembly(_module(text, libraries, cpu)))


@cache
def machine_for(cpu: Cpu, opt_level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = [f"+{name}" for name in sorted(cpu.features)] + [f"-{name}" for name in sorted(cpu.missing)]
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.name, ",".join(features), opt=opt_level, reloc="pic", codemodel="small")


def _module(text: str, libraries: Sequence[str], cpu: Cpu) -> Any:
    """The vectors and the unrolling are explicit already. What is left for LLVM is to put accumulators in registers."""
    machine, context = machine_for(cpu), llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    if libraries:
        _check_inline_assembly(libraries, cpu)
        _link(module, libraries, context)
        passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module


def _check_inline_assembly(libraries: Sequence[str], cpu: Cpu) -> None:
    """llvmlite has an assembler for this machine's architecture only, and ends the process when it needs another."""
    if cpu.is_arm != host().is_arm and any(_INLINE_ASSEMBLY.search(source) for source in libraries):
        raise TargetError(
            f"an intrinsic holds inline assembly, which cannot be compiled for {cpu.name} on {host().triple}.\n"
            "  Compile on a machine of the target's architecture, or write the intrinsic with LLVM's own intrinsics."
        )


def _link(module: Any, libraries: Sequence[str], context: Any) -> None:
    """Link in the LLVM IR of tensor intrinsics, which users may have written, to be inlined."""
    wanted = {f.name: str(f.global_value_type) for f in module.functions if f.is_declaration}
    for source in libraries:
        try:
            library = llvm.parse_assembly(source, context)
            library.verify()
            defined = {f.name: str(f.global_value_type) for f in library.functions if not f.is_declaration}
            if wanted.keys().isdisjoint(defined):
                raise RuntimeError(f"it defines {', '.join(defined) or 'nothing'}, but another name is called")
            for name in wanted.keys() & defined.keys():
                if wanted[name] != defined[name]:
                    raise RuntimeError(f"{name} is defined as {defined[name]}, but called as {wanted[name]}")
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
        except RuntimeError as error:
            raise ExpressionError(f"the LLVM IR given to call_llvm cannot be used: {error}") from None
        for name in wanted.keys() & defined.keys():
            module.get_function(name).add_function_attribute("alwaysinline")
            module.get_function(name).linkage = "internal"
