"""Tensor expressions: say what each element of a tensor is, and leave the loops to a schedule."""

from typing import TYPE_CHECKING

from tilewright.te.builder import LoopBuilder as LoopBuilder
from tilewright.te.builder import extern
from tilewright.te.expr import Axis as Axis
from tilewright.te.expr import Expr, const, reduce_axis, var
from tilewright.te.functions import absolute as abs
from tilewright.te.functions import all_of as all
from tilewright.te.functions import any_of as any
from tilewright.te.functions import (
    cast,
    ceil,
    cos,
    div,
    erf,
    exp,
    floor,
    floordiv,
    floormod,
    if_then_else,
    isinf,
    isnan,
    log,
    max_value,
    min_value,
    power,
    reinterpret,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilewright.te.functions import if_then_else as select
from tilewright.te.functions import round_half_even as round
from tilewright.te.intrinsic import decl_tensor_intrin
from tilewright.te.recurrence import scan
from tilewright.te.reducers import comm_reducer
from tilewright.te.reducers import largest as max
from tilewright.te.reducers import product as prod
from tilewright.te.reducers import smallest as min
from tilewright.te.reducers import total as sum
from tilewright.te.tensor import Tensor, compute, placeholder
from tilewright.te.threads import thread_axis

__all__ = [
    "Expr",
    "Tensor",
    "abs",
    "all",
    "any",
    "cast",
    "ceil",
    "comm_reducer",
    "compute",
    "const",
    "cos",
    "decl_tensor_intrin",
    "div",
    "erf",
    "exp",
    "extern",
    "floor",
    "floordiv",
    "floormod",
    "if_then_else",
    "isinf",
    "isnan",
    "log",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "power",
    "prod",
    "reduce_axis",
    "reinterpret",
    "round",
    "rsqrt",
    "scan",
    "select",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "thread_axis",
    "trunc",
    "truncdiv",
    "truncmod",
    "var",
]

_FROM_TVM = {
    "create_schedule": "tw.create_schedule",
    "size_var": "te.var",
    "indexdiv": "//",
    "indexmod": "%",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> None:
        hint = f"; where TVM has te.{name}, use {_FROM_TVM[name]}" if name in _FROM_TVM else ""
        raise AttributeError(f"module 'tilewright.te' has no attribute {name!r}{hint}")
