"""Compiles the very module that becomes PTX for the host instead, to be run by `runtime/cuda/emulator.py`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ExecutionError
from tilewright.runtime.cuda.emulator_abi import HostCode
from tilewright.runtime.cuda.kernels import Launch
from tilewright.runtime.program import Machine
from tilewright.targets.cpu.hardware import host
from tilewright.targets.cpu.llvm import machine_for
from tilewright.targets.cuda.emulation.rewrite import rewrite
from tilewright.targets.cuda.emulation.support import scheduler_module, shared_module, warpgroup_module
from tilewright.targets.cuda.emulation.warps import warp_module


def compile_for_host(text: str, launches: Sequence[Launch], *, notes: bool = False) -> bytes:
    """With `notes`, it keeps the log of `notes.py`."""
    _check_launches(text, launches)
    module = rewrite(text, notes=notes)
    routines = [
        scheduler_module(host().is_arm),
        *map(shared_module, sorted(module.shared_sizes)),
        *map(warp_module, sorted(module.warp_operations)),
        *([warpgroup_module()] if module.has_warpgroups else []),
    ]
    objects = *map(_routine_object, routines), _kernel_object(module.text)
    return HostCode(module.parameters, Machine(host().name, host().triple, host().features), objects, text).to_bytes()


def _check_launches(text: str, launches: Sequence[Launch]) -> None:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()  # LLVM knows the intrinsics' signatures, and the routines that replace them rely on those.
    entries = {function.name: function for function in module.functions if not function.is_declaration}
    for launch in (each for each in launches if not each.product):
        if launch.entry not in entries:
            raise ExecutionError(f"the kernel has no entry named {launch.entry}")
        bound = re.search(rb'"nvvm.maxntid"="([\d,]+)"', b" ".join(entries[launch.entry].attributes))
        if bound and math.prod(launch.block) > (most := math.prod(map(int, bound[1].split(b",")))):
            raise ExecutionError(f"{launch.entry} is compiled for {most} threads, but its block is {launch.block}")


def _parse(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = host().triple, str(machine.target_data)
    return module


@cache
def _routine_object(text: str) -> bytes:
    machine = machine_for(host())
    module = _parse(text, machine)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def _kernel_object(text: str) -> bytes:
    """Most of a kernel's time goes to the routines, so optimising it would only make it slower to compile."""
    machine = machine_for(host(), opt_level=1)
    module = _parse(text, machine)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, builder)
    return bytes(machine.emit_object(module))
