"""Targets: each knows its hardware, has rules to schedule for it, and generates its code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.errors import TargetError
from tilewright.runtime.host import resolve_threads
from tilewright.targets import intrinsics
from tilewright.targets.base import KernelSource, Target
from tilewright.targets.cpu import CpuTarget
from tilewright.targets.cuda import CudaTarget
from tilewright.targets.npu import NpuTarget

__all__ = ["KINDS", "KernelSource", "Target", "intrinsics", "parse_target"]

KINDS: dict[str, Callable[[Sequence[str], int], Target]] = {
    "cpu": CpuTarget.parse,
    "cuda": CudaTarget.parse,
    "npu": NpuTarget.parse,
}


def parse_target(spec: str = "cpu", threads: int | None = None) -> Target:
    """The target that `kind[:item,...]` names."""
    kind, _, items = str(spec).strip().partition(":")
    if kind not in KINDS:
        hint = " (TVM's llvm is cpu here)" if kind.startswith("llvm") else ""
        raise TargetError(f"unknown target {spec!r}; the kinds of target are: {', '.join(KINDS)}{hint}")
    return KINDS[kind]([item.strip() for item in items.split(",") if item.strip()], resolve_threads(threads))
