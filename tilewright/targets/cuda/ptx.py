"""From LLVM IR to PTX, through llvmlite's NVPTX back end. The driver compiles that for its device."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

TRIPLE = "nvptx64-nvidia-cuda"
PTX_VERSION = 78  # The first that knows sm_90. Drivers since CUDA 11.8 read it.
WARPGROUP_PTX_VERSION = 80  # The first that knows sm_90a. It needs the driver of CUDA 12.0.
# The first in which an entry may take more than 512 pointers. It needs the driver of CUDA 12.1.
WIDE_PTX_VERSION, MAX_NARROW_PARAMETERS = 81, 512


def to_ptx(text: str, architecture: int) -> str:
    module = llvm.parse_assembly(text, llvm.create_context())
    is_wide = any(len(list(function.arguments)) > MAX_NARROW_PARAMETERS for function in module.functions)
    has_warpgroups = "wgmma.mma_async" in text  # Any other kernel can stay fit for later architectures.
    version = WIDE_PTX_VERSION if is_wide else WARPGROUP_PTX_VERSION if has_warpgroups else PTX_VERSION
    machine = _machine(f"sm_{architecture}{'a' * has_warpgroups}", version)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return str(machine.emit_assembly(module))


@cache
def _machine(architecture: str, version: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(architecture, f"+ptx{version}", opt=2, codemodel="default")
