"""The CUDA target."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from tilewright.errors import TargetError
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.planning.kernels import Task
from tilewright.runtime.cuda.kernels import ALIGNMENT, GpuKernel
from tilewright.runtime.host import host_cpu
from tilewright.runtime.program import Machine
from tilewright.schedule import Schedule
from tilewright.targets.base import KernelSource, Target
from tilewright.targets.cuda import codegen, features, ptx, rules
from tilewright.targets.cuda.hardware import KNOWN_GPUS, Gpu
from tilewright.targets.libraries import check_library, split_library
from tilewright.te.loops import Function

EMULATED_ARCHITECTURE = "sm_80"  # Unless another is asked for.


@dataclass(frozen=True)
class CudaTarget(Target):
    gpu: Gpu
    emulate: bool
    tf32: bool  # Products in float32 may round their factors to 10 bits, for the tensor cores.
    threads: int
    library: str = ""
    rule = rules.VERSION
    device = "cuda"
    alignment = ALIGNMENT
    takes_sizes, stops_at_once = True, False

    @classmethod
    def parse(cls, items: Sequence[str], threads: int) -> CudaTarget:
        architectures: list[str] = []
        flags = {"emulate": False, "tf32": False}
        items, library = split_library(items, "cublas")
        for item in items:
            if item in KNOWN_GPUS and not architectures:
                architectures.append(item)
            elif found := re.fullmatch(r"(emulate|tf32)\s*=\s*(true|false)", item.lower()):
                flags[found[1]] = found[2] == "true"
            else:
                known = ", ".join(KNOWN_GPUS)
                raise TargetError(
                    f"cuda takes one of {known}, and emulate=true, tf32=true and libs=cublas; not {item!r}"
                )
        if architectures or flags["emulate"]:
            return cls(
                KNOWN_GPUS[(*architectures, EMULATED_ARCHITECTURE)[0]],
                flags["emulate"],
                flags["tf32"],
                threads,
                library,
            )
        return cls(_this_gpu(), False, flags["tf32"], threads, library)

    @property
    def machine(self) -> Machine:
        host = host_cpu()
        return (
            Machine(host.name, host.triple, host.features)
            if self.emulate
            else Machine(self.gpu.spelling, ptx.TRIPLE, frozenset())
        )

    @property
    def key(self) -> str:
        device = f",device={self.gpu.name},multiprocessors={self.gpu.multiprocessors}" * bool(self.gpu.name)
        flags = ",tf32=true" * self.tf32 + ",emulate=true" * self.emulate + ",libs=cublas" * bool(self.library)
        return f"cuda:{self.gpu.spelling}{device}{flags}"

    def is_like(self, key: str) -> bool:
        return key == self.key.removesuffix(",libs=cublas")

    @property
    def _library_dtypes(self) -> Sequence[str]:
        return ["float32", "float16", *["bfloat16"] * (self.gpu.architecture >= 80)] * bool(self.library)

    @property
    def compiler(self) -> str:
        return f"LLVM {llvm.llvm_version_info} for {self.key} on {self.machine.name} {sorted(self.machine.features)}"

    @property
    def cache_bytes(self) -> int:
        return 128 << 20

    def check_measurable(self) -> None:
        if self.emulate:
            raise TargetError("the emulator's timings say nothing of a GPU's, so it cannot be tuned on")
        if (here := _this_gpu()).architecture != self.gpu.architecture:
            raise TargetError(
                f"the target is {self.gpu.spelling}, but this machine's {here.name} is sm_{here.architecture}"
            )

    def pipeline(self, graph: Graph, opt_level: int) -> tuple[str, ...]:
        # To trim attention, the host would have to wait for the length of the mask.
        names = tuple(name for name in super().pipeline(graph, opt_level) if name != "trim_attention")
        if opt_level < 2:
            return names
        at = names.index("fuse_operators")
        return (*names[:at], "hide_masked_keys", *names[at:])

    @property
    def multiplies_halves(self) -> bool:
        return True

    @property
    def precisions(self) -> Sequence[str]:
        return ["bfloat16"] * (self.gpu.architecture >= 80)

    def rounds_to(self, task: Task, code: bytes) -> Collection[str]:
        """Tensor cores round their operands, and TF32 has the precision of float16."""
        used = {tensor.dtype for tensor in task.inputs} | ({"float16"} if b".tf32" in code else set())
        return used & {"float16", "bfloat16"}

    def features(self, schedule: Schedule) -> tuple[float, ...]:
        return features.describe(schedule, self.gpu)

    def byte_operand(self, dtype: str, *, channelwise: bool) -> str | None:
        return None if channelwise else dtype

    def schedule(self, schedule: Schedule) -> None:
        rules.apply_rules(schedule, self.gpu, self.tf32, self._library_dtypes)

    def generate(self, function: Function) -> KernelSource:
        check_library(function, self._library_dtypes, "cuda:libs=cublas")
        return codegen.generate(function, self.gpu)

    def support(self) -> KernelSource:
        return KernelSource("", "")

    def compile(self, source: KernelSource) -> bytes:
        if not source.text:
            return b""
        if self.emulate:
            from tilewright.targets.cuda.emulation import compile_for_host

            code = compile_for_host(source.text, source.launches)
        else:
            code = self.assembly(source).encode()
        return GpuKernel(self.gpu.architecture, self.emulate, source.launches, code, source.nbytes).to_bytes()

    def assembly(self, source: KernelSource) -> str:
        return ptx.to_ptx(source.text, self.gpu.architecture)


def _this_gpu() -> Gpu:
    """A device that is newer than all that are known runs the PTX of the newest."""
    from tilewright.runtime.cuda.bindings import describe_device

    found = describe_device()
    older = [gpu for gpu in KNOWN_GPUS.values() if gpu.architecture <= found.architecture and not gpu.has_warpgroups]
    if not older:
        raise TargetError(
            f"this machine's {found.name} is sm_{found.architecture}; the oldest that works is {min(KNOWN_GPUS)}"
        )
    return replace(
        older[-1], name=found.name, multiprocessors=found.multiprocessors, shared_bytes=found.shared_bytes_per_block
    )
