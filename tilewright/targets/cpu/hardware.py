"""What the compiler knows about a CPU. Schedule rules take every size from here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilewright.runtime.host import host_cpu

KIB = 1024


@dataclass(frozen=True)
class Cpu:
    name: str  # LLVM's name for the chip.
    triple: str
    features: frozenset[str]
    missing: frozenset[str] = (
        frozenset()
    )  # Features that the name implies, but a virtual machine may have switched off.
    l1: int = 32 * KIB  # Bytes of data cache: two levels for each core, and one that they share.
    l2: int = 512 * KIB
    l3: int = 8192 * KIB
    fma_ports: int = 2  # Multiply-adds of full vectors that a core starts in a cycle.
    fma_latency: int = 4  # Cycles until one can use the sum of another.
    load_ports: int = 2  # Loads of full vectors in a cycle.
    memory_bytes_per_cycle: int = 4  # What main memory gives each core while all of them read.

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def integer_lanes(self) -> int:
        """Of 32 bits. Integer instructions reached each width an extension later than those for floats."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def dot_depth(self) -> int:
        """The most products of bytes that one instruction sums exactly into a lane: the `depth` of `int8_dot`."""
        vnni = "avx512vnni" if "avx512f" in self.features else "avxvnni"
        return 4 if {"dotprod", vnni} & self.features else 2

    @property
    def has_vnni(self) -> bool:
        return self.dot_depth == 4 and not self.is_arm

    def speed_of(self, dtype: str) -> float:
        """Of products of this narrow dtype, over those of float32. It is 1 where no instruction gains anything."""
        if dtype == "bfloat16":
            return 2 if {"avx512bf16", "bf16"} & self.features else 1
        if self.integer_lanes != self.vector_bytes // 4:
            return 1
        if dtype == "int8" and self.dot_depth == 4:
            return 4
        return 2 if self.has_vnni else 1.5 if self.integer_lanes > 4 else 1

    @property
    def panel_width(self) -> int:
        """The columns of float32 weights that lie together where one packing must suit tiles of any height."""
        return self.vector_bytes // 4 * self.registers // 8

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.is_arm or "avx512f" in self.features else 16


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The levels of the x86-64 psABI.
_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_N1 = frozenset({"neon", "dotprod", "lse", "rcpc", "rdm", "fullfp16"})

# LLVM uses whatever a name implies, and a machine is checked only for what is listed, so the lists must be whole.
KNOWN_CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("x86-64-v2", _X86, _V2, l2=256 * KIB),
        Cpu("x86-64-v3", _X86, _V3, l2=256 * KIB),
        Cpu("x86-64-v4", _X86, _V4, l2=1024 * KIB),
        Cpu("alderlake", _X86, _V3 | {"avxvnni", "gfni"}, l1=48 * KIB, l2=1280 * KIB),
        Cpu("cascadelake", _X86, _V4 | {"avx512vnni"}, l2=1024 * KIB),
        Cpu("neoverse-n1", _ARM, _N1, l1=64 * KIB, l2=1024 * KIB),
    )
}


@cache
def host() -> Cpu:
    found = host_cpu()
    return Cpu(found.name, found.triple, found.features, found.missing, **_cache_sizes())


def _cache_sizes() -> dict[str, int]:
    """The sizes that Linux reports. Elsewhere, and in some virtual machines, the defaults stand."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and int(size.removesuffix("K")) > 0:
                sizes[f"l{level}"] = int(size.removesuffix("K")) * KIB
        except (OSError, ValueError):
            continue
    return sizes
