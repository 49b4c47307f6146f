"""Products in the narrower arithmetic that a kernel is allowed: where that pays, and where its factors are rounded."""

from __future__ import annotations

from dataclasses import replace

from tilewright import dtypes
from tilewright.relay_like.planning.precision import EXACT, allowed_precision
from tilewright.schedule import Stage
from tilewright.schedule.narrowing import find_narrowable
from tilewright.targets.context import volume
from tilewright.targets.cpu.rules import rows as row_rule
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.te.expr import Axis
from tilewright.te.nodes import loads
from tilewright.te.tensor import Tensor

# In cycles: to round a vector of A, to round and pack one of B, to scale a vector of results, and to find a scale.
ROUNDING, PACKING, SCALING, ROW = 5.0, 32.0, 1.5, 20.0


def offer(c: Context, gemm: GemmView, m: int, n: int) -> tuple[GemmView, list[Stage]]:
    """The view after the decision, and the new stages that make A, last first. The result is m by n."""
    dtype = arithmetic(c)
    if dtype == EXACT or c.stage.scan or c.stage.in_loops()[1] or not (found := find_narrowable(c.op)):
        return gemm, []
    if len(gemm.a_reads) > 1 or not dtypes.is_float(gemm.b.tensor.dtype):
        return gemm, []
    if c.choose("arithmetic", (EXACT, dtype), dtype if _pays(c, gemm, dtype, m, n) else EXACT) == EXACT:
        return gemm, []
    side = 0 if gemm.b.original in loads([found.right]) else 1  # Of A, which VNNI wants in unsigned bytes.
    # With one loop for all rows, any run of them is a region that a task can round for itself.
    rows, before = [row] if (row := c.fuse(gemm.rows)) is not None else [], set(c.schedule.stages)
    c.order(*gemm.batch, *rows, *gemm.columns, *gemm.steps(c))
    both = c.schedule.narrow(c.op.outputs[0], dtype, side if dtype == "int8" and c.cpu.has_vnni else None)
    a, b = both[side], both[1 - side]
    [a_read], [b_read] = (c.accesses(x for x in c.op.reads if x.source is each.values) for each in (a, b))
    made = [x for x in reversed(c.schedule.stages) if x not in before and x.name.startswith(a.values.name)]
    if not gemm.has_weights:
        return replace(gemm, a_reads=[a_read], b=b_read, b_scales=[], rows=rows, rounds_b=True), made
    return replace(gemm, a_reads=[a_read], b=b_read, b_scales=[], rows=rows), made


def arithmetic(c: Context) -> str:
    """That which is allowed, if this CPU gains by it. int16 is more exact than the others, and so may stand in."""
    dtype = allowed_precision(c.schedule.notes)
    # A stage that a primitive has added may be Winograd's, whose errors are magnified.
    if dtype != EXACT and (c.is_added or (dtype == "int8" and c.cpu.dot_depth < 4)):
        dtype = "int16"
    return dtype if dtype != EXACT and c.cpu.speed_of(dtype) > 1 else EXACT


def _pays(c: Context, gemm: GemmView, dtype: str, m: int, n: int) -> bool:
    k, [last], across = volume(c.reducing), gemm.steps(c)[-1:], -(-n // c.lanes)
    run = volume([last])
    vectors = k / run * -(-run // c.lanes) * (1 + (run < c.lanes)) if gemm.a.stride(last) == 1 else k
    plain = m * k * across / c.cpu.fma_ports
    narrow, extra = plain / c.cpu.speed_of(dtype), m * (vectors * ROUNDING + across * SCALING + ROW)
    if not gemm.has_weights:
        extra += n * (k / c.lanes * PACKING + ROW)
    return narrow + extra < 0.95 * plain


def round_in_packing(c: Context, gemm: GemmView, packed: Tensor) -> None:
    """Vectors run along the columns, and take with them the steps that lie together for the instruction."""
    c.schedule[gemm.b.tensor].compute_inline()
    *_, columns, steps = c.schedule[packed].leaves
    c.schedule[packed].fuse(columns, steps)


def place(c: Context, stages: list[Stage], loop: Axis) -> None:
    """Round the rows of A that an iteration of the loop needs, while they are in the cache."""
    for stage in stages:
        stage.compute_at(c.stage, loop)
    for stage in stages:
        row_rule.vectorize_inner(c.of(stage))
