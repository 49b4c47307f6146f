"""Targets: each knows its hardware, has rules to schedule for it, and generates its code."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

from tilewright.errors import TargetError
from tilewright.plugins import load_plugins
from tilewright.runtime.host import resolve_threads
from tilewright.targets import intrinsics
from tilewright.targets.base import KernelSource, Target
from tilewright.targets.cpu import CpuTarget
from tilewright.targets.cuda import CudaTarget
from tilewright.targets.npu import NpuTarget

__all__ = ["KINDS", "CpuTarget", "KernelSource", "Target", "intrinsics", "parse_target", "register_target"]

T = TypeVar("T", bound=type[Target])

KINDS: dict[str, type[Target]] = {}


def register_target(kind: str) -> Callable[[T], T]:
    """A decorator that makes a subclass of `Target`, or of `CpuTarget`, the target that `kind[:item,...]` names."""
    if not (isinstance(kind, str) and re.fullmatch("[a-z][a-z0-9_-]*", kind)):
        raise TargetError(
            f'a target is registered by a name in lower case, as in @register_target("acme"), not {kind!r}'
        )

    def register(target: T) -> T:
        if not (isinstance(target, type) and issubclass(target, Target)) or target in KINDS.values():
            raise TargetError(f"the target {kind} must be a new subclass of tw.Target or tw.CpuTarget")
        if inspect.isabstract(target):
            raise TargetError(f"the target {kind} lacks {', '.join(sorted(target.__abstractmethods__))}")
        # A class may be defined again, as it is when a notebook's cell or an edited file is run twice.
        known = KINDS.get(kind)
        if known and (known.__qualname__ != target.__qualname__ or known.is_built_in()):
            raise TargetError(f"there is a target called {kind} already")
        target.kind, KINDS[kind] = kind, target
        return target

    return register


register_target("cpu")(CpuTarget)
register_target("cuda")(CudaTarget)
register_target("npu")(NpuTarget)


def parse_target(spec: str = "cpu", threads: int | None = None) -> Target:
    """The target that `kind[:item,...]` names."""
    load_plugins()
    kind, _, items = str(spec).strip().partition(":")
    if kind not in KINDS:
        hint = " (TVM's llvm is cpu here)" if kind.startswith("llvm") else ""
        raise TargetError(f"unknown target {spec!r}; the kinds of target are: {', '.join(KINDS)}{hint}")
    return KINDS[kind].parse([item.strip() for item in items.split(",") if item.strip()], resolve_threads(threads))
