"""A call into a library, as one more candidate for a product. Only the tuner chooses it, if it measures it faster."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TypeGuard

from tilewright.errors import ScheduleError, TargetError
from tilewright.schedule.gemm import find_gemm
from tilewright.schedule.libraries import GEMM, factor_dtype
from tilewright.targets.context import StageContext, volume
from tilewright.te import nodes
from tilewright.te.loops import Function, Native, Stmt, statements

LIBRARY = "library"  # The name of the decision.
MIN_WORK = 1 << 12  # Multiply-adds.
MAX_COPIED = 1 << 26  # Elements of a factor, which may have to be written out.


def split_library(items: Sequence[str], known: str) -> tuple[list[str], str]:
    """The other items of a target's name, and its library, if it names one."""
    named = {item: found[1] for item in items if (found := re.fullmatch(r"libs\s*=\s*(.*)", item.lower()))}
    if unknown := set(named.values()) - {known}:
        raise TargetError(f"the library of this target is {known}, not {min(unknown)!r}")
    return [item for item in items if item not in named], known * bool(named)


def offer_library(c: StageContext, dtypes: Collection[str]) -> None:
    """`dtypes` are those that the target's library multiplies. There are none if it has no library."""
    if not (dtypes and c.op.reduction) or c.is_added or c.has_data_range or factor_dtype(c.stage) not in dtypes:
        return
    found = find_gemm(c.stage)
    assert found is not None
    batch, rows, columns, steps = map(volume, found[1])
    is_plain = not any(read.children for read in nodes.loads([found[0].left, found[0].right]))
    fits = batch * rows * columns * steps >= MIN_WORK and batch * max(rows, columns) * steps <= MAX_COPIED
    if is_plain and fits and columns > 1 and c.choose(LIBRARY, (False, True), False):
        c.schedule.library_gemm(c.op.outputs[0])


def is_library_call(stmt: Stmt) -> TypeGuard[Native]:
    return isinstance(stmt, Native) and (stmt.function, stmt.source) == (GEMM, "")


def check_library(function: Function, dtypes: Collection[str], target: str) -> None:
    for call in filter(is_library_call, statements(function.body)):
        if (dtype := call.addresses[1].dtype) not in dtypes:
            lack = f"that of {target} multiplies no {dtype}" if dtypes else f"the target must be such as {target}"
            raise ScheduleError(f"{call.addresses[0].source.name} is computed by a library, and {lack}")
