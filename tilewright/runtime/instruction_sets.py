"""The CPU features that generated code can use, and the bits by which a CPU says that it has them.

The bits lie in a few words: on x86-64 those of `cpuid` and `xgetbv`, and on AArch64 those that Linux gives a process.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection

from tilewright.errors import TargetError

# The starts of their names in LLVM. A host has many more features, for cryptography or for its operating system.
_USED = (
    *("sse", "ssse", "avx", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni", "xop", "tbm", "egpr", "ndd"),
    *("neon", "dotprod", "lse", "rcpc", "fullfp16", "fp16fml", "bf16", "i8mm", "sve", "rdm", "sha3"),
)

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {  # By leaf, subleaf and register.
    (1, 0, _EDX): {"sse": 25, "sse2": 26},
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512vp2intersect": 8, "avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.1": 19, "egpr": 21, "ndd": 21},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE0, "egpr": 1 << 19}  # The system must also save them, as XCR0 says.
_HWCAP = {  # By the key of `getauxval`: AT_HWCAP and AT_HWCAP2.
    16: {"neon": 1, "lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22}
    | {"fp16fml": 23, "rcpc-immo": 26},
    26: {"sve2": 1, "sve-aes": 2, "sve-bitperm": 4, "sve-sha3": 5, "sve-sm4": 6, "i8mm": 13, "bf16": 14},
}

CPUID_WORDS, HWCAP_KEYS = tuple(_CPUID), tuple(_HWCAP)
XCR0 = len(_CPUID)  # The word after those of `cpuid`.


def used(features: Collection[str]) -> list[str]:
    return sorted(name for name in features if name.startswith(_USED))


def needed_words(architecture: str, features: Collection[str]) -> list[int]:
    """The bits that a CPU with these features has set."""
    tables = (_HWCAP if architecture == "aarch64" else _CPUID).values()
    if unknown := [name for name in used(features) if not any(name in table for table in tables)]:
        raise TargetError(
            f"exported code cannot test a CPU for {', '.join(unknown)}; compile for a named CPU, such as "
            + ("cpu:neoverse-n1" if architecture == "aarch64" else "cpu:x86-64-v4")
        )
    words = [sum({1 << bit for name, bit in table.items() if name in features}) for table in tables]
    if architecture != "aarch64":
        words.append(sum(bits for name, bits in _SAVED_REGISTERS.items() if name in features))
    return words


def arm_features() -> dict[str, bool]:
    """Whether this AArch64 Linux machine has each. LLVM reports only a few, but uses all that a chip's name implies."""
    return {name: bool(_getauxval(key) >> bit & 1) for key, table in _HWCAP.items() for name, bit in table.items()}


def _getauxval(key: int) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(key))
