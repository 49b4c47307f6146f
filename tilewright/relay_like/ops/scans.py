"""Operators that carry something along an axis, from each element to the next."""

from __future__ import annotations

from tilewright import te
from tilewright.errors import ModelError
from tilewright.relay_like.ops.checks import check_choice, check_dtypes, check_flag, to_axis
from tilewright.relay_like.ops.looping import Variable
from tilewright.relay_like.ops.stages import replaced, running_dtype, stage
from tilewright.relay_like.registry import operator
from tilewright.te.builder import View


@operator
def cumulative(
    x: te.Tensor, *, axis: int, kind: str = "sum", exclusive: bool = False, reverse: bool = False
) -> te.Tensor:
    """The running sum or product along `axis`. Floats accumulate in float64.

    If `exclusive`, each result leaves out its own element. With `reverse`, it runs from the last to the first.
    """
    check_dtypes("numbers", x)
    check_choice("kind", kind, ("sum", "prod"))
    check_flag("exclusive", exclusive)
    check_flag("reverse", reverse)
    axis = to_axis(axis, x.ndim)
    length, others = x.dims[axis], replaced(x.dims, axis)
    identity = te.const(int(kind == "prod"), running_dtype(x.dtype))
    # Step t has the total of the first t elements.
    totals = te.placeholder((length + 1, *others), identity.dtype, "totals")

    def turned(position: te.Expr) -> te.Expr:
        return -position + length - 1 if reverse else position

    def step(t: te.Expr, *i: te.Expr) -> te.Expr:
        total, value = totals[t - 1, *i], x[*i[:axis], turned(t - 1), *i[axis:]].astype(identity.dtype)
        return te.const(total + value if kind == "sum" else total * value)

    running = te.scan(stage("none", (1, *others), lambda *_: identity), stage("step", totals.dims, step), totals)
    return stage(
        "cumulative",
        x.dims,
        lambda *i: running[turned(i[axis]) + int(not exclusive), *replaced(i, axis)].astype(x.dtype),
    )


@operator
def true_positions(mask: te.Tensor) -> tuple[te.Tensor, ...]:
    """Where a vector is true, padded with zeros to the vector's length, and how often it is. Both are int64."""
    check_dtypes("bools", mask)
    if mask.ndim != 1:
        raise ModelError(f"it takes a vector, not a tensor of {mask.ndim} dimensions")

    def collect(builder: te.LoopBuilder, ins: list[View], outs: list[View]) -> None:
        [source], (positions, total) = ins, outs
        count = Variable(builder, 0, "count")
        # Writing at every step is faster than a branch that cannot be predicted.
        with builder.for_range(0, mask.dims[0]) as at:
            found = builder.let(source[at].astype("int64"), "found")
            positions[count.now] = found * at
            count.set(count.now + found)
        total[()] = count.now

    return tuple(te.extern([mask.dims, ()], [mask], collect, "true_positions", "int64"))
