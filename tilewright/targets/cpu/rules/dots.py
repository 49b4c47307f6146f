"""When a contraction can use a tensor intrinsic, and what the dot products of small integers need of its loops."""

from __future__ import annotations

from tilewright.targets.context import volume
from tilewright.targets.cpu.intrinsics import DOT_OPERANDS
from tilewright.targets.cpu.rules.context import Context
from tilewright.targets.cpu.rules.roles import Roles
from tilewright.te.expr import Axis
from tilewright.te.nodes import Call, Load, Node
from tilewright.te.tensor import Tensor

MIN_ROWS = 4  # That repay packing a panel at run time.


def factors(c: Context, roles: Roles) -> list[Load]:
    """The two reads, the panel's last, if the stage sums their product in float32, or in int32 if they are small."""
    assert c.op.reduction is not None
    reads: list[Node] = []
    match c.op.reduction.combiner.name, c.op.reduction.sources:
        case "sum", [Call("mul", (a, b), dtype="float32")]:
            reads = [a, b]
        case "sum", [Call("mul", (Call("cast", (a,)), Call("cast", (b,))), dtype="int32")]:
            reads = [read for read in (a, b) if read.dtype in DOT_OPERANDS[2]]
    plain = [read for read in reads if isinstance(read, Load) and not read.children]
    sources = [read.source for read in c.op.reads]
    if len({read.source for read in plain}) != 2 or any(sources.count(read.source) > 1 for read in plain):
        return []
    return sorted(plain, key=lambda read: read.source is roles.panel.tensor)


def depth(c: Context, roles: Roles) -> int:
    """The steps that `int8_dot` takes at once, or 1 if it does not apply or does not repay packing the panel."""
    found = {read.dtype for read in factors(c, roles)}
    wide = c.cpu.integer_lanes == c.lanes and (c.lanes > 4 or c.cpu.is_arm)
    fixed = all(axis.extent.value is not None for axis in c.reducing)
    if (
        not found
        or "float32" in found
        or not (wide and fixed and (roles.has_weights or volume(roles.rows) >= MIN_ROWS))
    ):
        return 1
    steps = _by_stride(c, roles)
    run = volume(_contiguous(roles, steps) or steps[-1:])
    return next((n for n in (c.cpu.dot_depth, 2) if n <= run and found <= set(DOT_OPERANDS[n])), 1)


def free_registers(c: Context, steps: int) -> int:
    """A product of pairs needs a register of its own before it is added, and on NEON another to widen them."""
    return c.cpu.registers - (steps == 2) * (1 + c.cpu.is_arm)


def needs_packed_rows(c: Context, roles: Roles) -> bool:
    return not _contiguous(roles, _by_stride(c, roles))


def split_reduction(c: Context, roles: Roles, steps: list[Axis], size: int) -> tuple[list[Axis], list[Axis]]:
    """The loops over the reduction, and the one inside the instruction.

    Where the innermost does not divide, as with an image's three channels, the taps along the row join it.
    """
    run = _contiguous(roles, steps)
    if len(run) > 1 and volume(steps[-1:]) % size:
        c.order(*run)
        steps = [*steps[: -len(run)], c.stage.fuse(*run)]
    outer, inner = c.stage.split(steps[-1], size)
    return [*steps[:-1], outer], [inner]


def fits(c: Context, panel: Tensor | None, columns: Axis, steps: Axis) -> bool:
    """Whether the operands lie as `int8_dot` needs them. A tile that hangs over the end of a group spoils that."""
    return all(
        (operand.stride(columns), operand.stride(steps)) == (volume([steps]) * (operand.tensor is panel), 1)
        for operand in c.operands()
    )


def _by_stride(c: Context, roles: Roles) -> list[Axis]:
    return sorted(c.reducing, key=lambda axis: -roles.others[0].stride(axis))


def _contiguous(roles: Roles, steps: list[Axis]) -> list[Axis]:
    """The last of these loops, which together walk a row element by element."""
    run: list[Axis] = []
    for axis in reversed(steps):
        if roles.others[0].stride(axis) != volume(run):
            break
        run.insert(0, axis)
    return run
