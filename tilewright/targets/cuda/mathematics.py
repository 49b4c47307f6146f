"""The functions for which a CPU calls its C library. A GPU's would come with the toolkit, which users need not have."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.targets.llvm_ir import arithmetic
from tilewright.targets.llvm_ir.assembler import Assembler, Value


def apply(asm: Assembler, op: str, args: Sequence[Value], dtype: str) -> Value:
    return arithmetic.apply(asm, op, args, dtype)
