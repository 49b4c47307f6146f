"""When a contraction can use a tensor intrinsic, and what the dot products of small integers need of its loops."""

from __future__ import annotations

from tilewright.schedule.contractions import find_plain_contraction
from tilewright.targets.context import volume
from tilewright.targets.cpu.intrinsics import DOT_OPERANDS, bfloat16_dot, int8_dot
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.gemm_view import GemmView
from tilewright.te.expr import Axis
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.nodes import Load, loads
from tilewright.te.tensor import Tensor

MIN_ROWS = 4  # That repay packing B at run time.


def factors(c: Context, gemm: GemmView) -> list[Load]:
    """The two reads, B's last, if the stage sums their product in float32, or in int32 if they are small."""
    if c.stage.arithmetic == "bfloat16" and c.op.reduction:  # Only on request, since the instructions flush denormals.
        return sorted(loads(c.op.reduction.sources), key=lambda read: read.source is gemm.b.tensor)
    if (found := find_plain_contraction(c.op)) is None:
        return []
    reads = [found.left, found.right]
    if any(read.dtype not in ("float32", *DOT_OPERANDS[2]) or not c.reads_once(read.source) for read in reads):
        return []
    return [] if found.left is found.right else sorted(reads, key=lambda read: read.source is gemm.b.tensor)


def depth(c: Context, gemm: GemmView) -> int:
    """The steps that a dot product takes at once, or 1 if it does not apply or does not repay packing B."""
    found = {read.dtype for read in factors(c, gemm)}
    wide = c.cpu.integer_lanes == c.lanes and (c.lanes > 4 or c.cpu.is_arm)
    fixed = all(axis.extent.value is not None for axis in c.reducing)
    if not found or "float32" in found or not (wide and fixed and (gemm.has_weights or volume(gemm.rows) >= MIN_ROWS)):
        return 1
    if found == {"bfloat16"}:
        return 2
    steps = gemm.steps(c)
    run = volume(_contiguous(gemm, steps) or steps[-1:])
    return next((n for n in (c.cpu.dot_depth, 2) if n <= run and found <= set(DOT_OPERANDS[n])), 1)


def free_registers(c: Context, steps: int) -> int:
    """A product of pairs needs a register of its own before it is added, and without one more LLVM spills."""
    is_one_instruction = c.cpu.has_vnni or c.stage.arithmetic == "bfloat16"
    return c.cpu.registers - 2 * (steps == 2 and not is_one_instruction)


def intrinsic(c: Context, width: int, steps: int, a: Load, b: Load) -> TensorIntrin:
    """For one row of a tile."""
    if a.dtype == "bfloat16":
        return bfloat16_dot(1, width, c.lanes)
    return int8_dot(1, width, a.dtype, b.dtype, c.lanes, steps, c.cpu.has_vnni)


def needs_packed_a(c: Context, gemm: GemmView) -> bool:
    return not _contiguous(gemm, gemm.steps(c))


def split_reduction(c: Context, gemm: GemmView, steps: list[Axis], size: int) -> tuple[list[Axis], list[Axis]]:
    """The loops over the reduction, and the one inside the instruction.

    Where the innermost does not divide, as with an image's three channels, the taps along the row join it.
    """
    run = _contiguous(gemm, steps)
    if len(run) > 1 and volume(steps[-1:]) % size:
        c.order(*run)
        steps = [*steps[: -len(run)], c.stage.fuse(*run)]
    outer, inner = c.stage.split(steps[-1], size)
    return [*steps[:-1], outer], [inner]


def fits(c: Context, packed_b: Tensor | None, columns: Axis, steps: Axis) -> bool:
    """Whether the operands lie as `int8_dot` needs them. A tile that hangs over the end of a group spoils that."""
    return all(
        (operand.stride(columns), operand.stride(steps)) == (volume([steps]) * (operand.tensor is packed_b), 1)
        for operand in c.operands()
    )


def _contiguous(gemm: GemmView, steps: list[Axis]) -> list[Axis]:
    """The last of these loops, which together walk a row element by element."""
    run: list[Axis] = []
    for axis in reversed(steps):
        if gemm.a.stride(axis) != volume(run):
            break
        run.insert(0, axis)
    return run
