"""The CPU target."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import TargetError
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.assign_layouts import ImageKernel, Layout
from tilewright.relay_like.types import TensorType
from tilewright.runtime.libraries import blas_sgemm
from tilewright.runtime.program import Machine
from tilewright.runtime.vm.support import INTERPRET, support_module
from tilewright.schedule import Schedule
from tilewright.targets.base import KernelSource, Target
from tilewright.targets.cpu import codegen, features, hardware, layouts, llvm, rules
from tilewright.targets.cpu.hardware import KNOWN_CPUS, Cpu
from tilewright.targets.libraries import split_library
from tilewright.te.loops import Function


@dataclass(frozen=True)
class CpuTarget(Target):
    cpu: Cpu
    threads: int
    library: str = ""
    kind = "cpu"
    rule = rules.VERSION
    takes_sizes = has_variants = True

    @classmethod
    def parse(cls, items: Sequence[str], threads: int) -> CpuTarget:
        items, library = split_library(items, "blas")
        if not items:
            return cls(hardware.host(), threads, library)
        if len(items) > 1 or items[0] not in KNOWN_CPUS:
            known = ", ".join(f"cpu:{name}" for name in KNOWN_CPUS)
            raise TargetError(f"unknown CPU {','.join(items)!r}; use cpu for this machine, or one of {known}")
        return cls(KNOWN_CPUS[items[0]], threads, library)

    @property
    def machine(self) -> Machine:
        return Machine(self.cpu.name, self.cpu.triple, self.cpu.features)

    @property
    def key(self) -> str:
        features = hashlib.sha256(",".join(sorted(self.cpu.features)).encode()).hexdigest()[:8]
        return (
            f"{self.kind}:{self.cpu.name},features={features},threads={self.threads}{',libs=blas' * bool(self.library)}"
        )

    def is_like(self, key: str) -> bool:
        """A named chip takes what was tuned on one as `cpu`, where the key has all of that machine's features."""
        pattern = f"{self.kind}:{re.escape(self.cpu.name)},features=[0-9a-f]+,threads={self.threads}"
        is_chips = self.cpu in KNOWN_CPUS.values() and re.fullmatch(pattern + "(,libs=blas)?" * bool(self.library), key)
        return bool(is_chips) or key == self.key.removesuffix(",libs=blas")

    @property
    def compiler(self) -> str:
        return f"LLVM {llvm.VERSION} for {self.cpu.triple} {self.cpu.name} {sorted(self.cpu.features)}"

    @property
    def cache_bytes(self) -> int:
        return 2 * (self.cpu.l3 + self.threads * self.cpu.l2)

    def check_measurable(self) -> None:
        self.machine.check_host()
        if self.library:
            blas_sgemm()
        # A level such as x86-64-v3 stands for any chip that has it. A named chip stands for itself.
        host = hardware.host()
        same = host.name == self.cpu.name and (self.cpu in KNOWN_CPUS.values() or host.features == self.cpu.features)
        if not (same or self.cpu.name.startswith("x86-64-v")):
            raise TargetError(f"the target is {self.key}, but this machine is {CpuTarget(host, self.threads).key}")

    def pipeline(self, graph: Graph, opt_level: int) -> tuple[str, ...]:
        names = super().pipeline(graph, opt_level)
        if opt_level < 2:
            return names
        before = {
            "merge_projections": ["shrink_weights"],
            "fuse_operators": ["regroup_norms", "separate_pools", "skip_masked_keys"],
        }
        return tuple(each for name in names for each in (*before.get(name, ()), name))

    @property
    def widened_halves(self) -> Sequence[str]:
        return ["bfloat16"] + ["float16"] * (self.cpu.is_arm or "f16c" in self.cpu.features)

    @property
    def precisions(self) -> Sequence[str]:
        return [dtype for dtype in ("int16", "bfloat16", "int8") if self.cpu.speed_of(dtype) > 1]

    def speed_of(self, arithmetic: str) -> float:
        return max(self.cpu.speed_of(arithmetic), 2 * (arithmetic == "int8"))  # As much with 7 bits.

    def features(self, schedule: Schedule) -> tuple[float, ...]:
        return features.describe(schedule, self.cpu, self.threads)

    def layouts(self, image: TensorType) -> Sequence[Layout]:
        return layouts.candidates(image, self.cpu)

    def layout_cost(self, kernel: ImageKernel) -> float:
        return layouts.cycles(kernel, self.cpu)

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // 4

    @property
    def panel_width(self) -> int:
        return self.cpu.panel_width

    @property
    def dot_depth(self) -> int:
        return self.cpu.dot_depth

    def byte_operand(self, dtype: str, *, channelwise: bool) -> str | None:
        # Without an instruction for bytes they are widened to 16 bits, and then centring costs nothing.
        if channelwise or self.cpu.dot_depth < 4:
            return None
        return "int8" if self.cpu.is_arm else "uint8"

    def schedule(self, schedule: Schedule) -> None:
        rules.apply_rules(schedule, self.cpu, self.threads, bool(self.library))

    def generate(self, function: Function) -> KernelSource:
        return codegen.generate(function, self.cpu, bool(self.library))

    def support(self) -> KernelSource:
        return KernelSource(INTERPRET, support_module(self.cpu.triple))

    def compile(self, source: KernelSource) -> bytes:
        return llvm.to_object(source.text, source.libraries, self.cpu)

    def assembly(self, source: KernelSource) -> str:
        return llvm.to_assembly(source.text, source.libraries, self.cpu)
