"""Matching loops against a tensor intrinsic, by the roles of the axes and the strides of the reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import ScheduleError
from tilewright.te import loops, nodes
from tilewright.te.builder import Emitter, write_loops
from tilewright.te.index import ZERO, Index, Var, as_index, total
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.loops import Block, Buffer
from tilewright.te.nodes import Call, Load, Node, Reduce, Storage
from tilewright.te.tensor import Tensor

_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "bit_and", "bit_or", "bit_xor", "eq", "ne"})


@dataclass(frozen=True)
class Match:
    intrinsic: TensorIntrin
    axes: Mapping[Var, Index]  # The loop that plays each axis of the intrinsic.
    reads: Mapping[Tensor, Load]  # The read that plays each of its inputs.


def match_intrinsic(
    intrinsic: TensorIntrin, stage: str, inner: Sequence[tuple[Var, bool]], body: Sequence[Node]
) -> Match:
    """Check that `body`, over the `inner` loops (each with whether it reduces), is what the intrinsic computes."""
    op = intrinsic.op
    axes: dict[Var, Index] = {}
    for is_reduction, role, wanted in ((False, "spatial", op.axis), (True, "reduction", op.reduce_axis)):
        theirs = [axis.var for axis in wanted if axis.extent != 1]
        ours = [var for var, reduces in inner if reduces == is_reduction and var.extent != 1]
        if [var.extent for var in theirs] != [var.extent for var in ours]:
            raise ScheduleError(
                f"{intrinsic.name} has the {role} loops {_extents(theirs)}, but {stage} has {_extents(ours)} there.\n"
                "  Split and reorder until the innermost loops have the intrinsic's extents."
            )
        axes |= {var: as_index(loop) for var, loop in zip(theirs, ours)}

    reduction = next((node for node in nodes.walk(body) if isinstance(node, Reduce)), None)
    if not _reduce_alike(op.reduction, reduction):
        raise ScheduleError(f"{intrinsic.name} is {_kind(op.reduction)}, but {stage} is {_kind(reduction)}")
    meaning = nodes.substitute(op.reduction.sources if op.reduction else op.body, axes)
    actual = reduction.sources if reduction else body
    variables = frozenset(var for var, _ in inner)
    problems: list[str] = []

    def unify(theirs: Node, ours: Node, found: dict[Tensor, Load]) -> dict[Tensor, Load] | None:
        if theirs.dtype != ours.dtype:
            problems.append(f"`{theirs}` is a {theirs.dtype}, but `{ours}` is a {ours.dtype}")
        elif isinstance(theirs, Load) and isinstance(ours, Load) and isinstance(theirs.source, Tensor):
            if _strides(theirs, ours, variables) is None:
                problems.append(f"`{theirs}` and `{ours}` do not move alike along the loops")
            elif found.get(theirs.source, ours) is ours:
                return found | {theirs.source: ours}
        elif isinstance(theirs, Call) and isinstance(ours, Call) and theirs.op == ours.op:
            for args in (ours.args, ours.args[::-1]) if ours.op in _COMMUTATIVE else (ours.args,):
                if (attempt := unify_all(theirs.args, args, found)) is not None:
                    return attempt
        elif theirs is ours:
            return found
        else:
            problems.append(f"it has `{theirs}` where {stage} has `{ours}`")
        return None

    def unify_all(theirs: Sequence[Node], ours: Sequence[Node], found: dict[Tensor, Load]) -> dict[Tensor, Load] | None:
        for pair in zip(theirs, ours):
            if (extended := unify(*pair, found)) is None:
                return None
            found = extended
        return found

    reads = unify_all(meaning, actual, {}) if len(meaning) == len(actual) else None
    if reads is None:
        raise ScheduleError(
            f"{intrinsic.name} computes `{meaning[0]}`, but {stage} computes `{actual[0]}`"
            + (f":\n  {problems[0]}." if problems else "")
        )
    return Match(intrinsic, axes, reads)


def emit(match: Match, emitter: Emitter, targets: Sequence[Load], *, with_inputs: bool = True) -> Block:
    """The intrinsic's code, reading where the match says and writing to `targets`. Both are in buffers."""
    intrinsic = match.intrinsic
    variables = frozenset().union(*[index.free for index in match.axes.values()])
    written = [as_index(axis.var).substitute(match.axes) for axis in intrinsic.op.axis]
    pairs = [(nodes.load(tensor, written), target) for tensor, target in zip(intrinsic.op.outputs, targets)]
    if with_inputs:
        meant = {read.source: [i.substitute(match.axes) for i in read.indices] for read in intrinsic.op.reads}
        pairs += [(nodes.load(tensor, meant[tensor]), match.reads[tensor]) for tensor in intrinsic.inputs]

    windows: dict[Storage, tuple[Storage, Index]] = {}
    for theirs, ours in pairs:
        tensor, memory = theirs.source, ours.source
        assert isinstance(tensor, Tensor) and isinstance(memory, Buffer)
        found = _strides(theirs, ours, variables)
        if found is None:
            raise ScheduleError(f"{intrinsic.name} needs `{theirs}`, but `{ours}` does not move alike along the loops")
        strides, start = found
        for dimension, wanted in enumerate(intrinsic.strides[tensor]):
            if wanted is not None and tensor.dims[dimension] == 1:
                strides[dimension] = as_index(wanted)
            elif wanted is not None and strides[dimension] != wanted:
                raise ScheduleError(
                    f"{intrinsic.name} needs dimension {dimension} of {tensor.name} to have stride {wanted}, but in "
                    f"{memory.name} it has stride {strides[dimension]}.\n"
                    "  s.pack makes a copy in the order of the loops."
                )
        windows[Buffer(tensor.name, tensor.dtype, tensor.dims, memory.scope, strides)] = memory, start
    return write_in_windows(emitter, intrinsic.name, windows, len(targets))


def write_in_windows(
    emitter: Emitter, name: str, windows: Mapping[Storage, tuple[Storage, Index]], outputs: int
) -> Block:
    """`windows` has each operand as the emitter sees it, the outputs first, with its memory and its start there."""
    operands = list(windows)
    block = write_loops(emitter, name, operands[outputs:], operands[:outputs])

    def into_memory(node: Node) -> Node:
        if isinstance(node, Load) and node.source in windows:
            memory, start = windows[node.source]
            return loops.element_at(memory, start + loops.offset(node))
        return node

    return loops.map_all_nodes(block, lambda roots: nodes.rewrite(roots, into_memory))


def _strides(theirs: Load, ours: Load, variables: frozenset[Var]) -> tuple[list[Index], Index] | None:
    """Strides and a start that lay the intrinsic's tensor over our memory, so that both reads meet one element."""
    offset, strides = loops.offset(ours), []
    for dimension, index in enumerate(theirs.indices):
        elsewhere = frozenset().union(*[other.free for n, other in enumerate(theirs.indices) if n != dimension])
        own = [var for var in sorted(index.free - elsewhere, key=lambda var: var.order) if index.stride(var) == 1]
        stride = offset.stride(own[0]) if own else ZERO
        if stride is None:
            return None
        strides.append(stride)
    start = offset - total(index * stride for index, stride in zip(theirs.indices, strides))
    return (strides, start) if variables.isdisjoint(start.free) else None


def _reduce_alike(a: Reduce | None, b: Reduce | None) -> bool:
    if a is None or b is None:
        return a is b
    ours, theirs = a.combiner, b.combiner
    if [node.dtype for node in ours.left] != [node.dtype for node in theirs.left]:
        return False
    return ours.identity == theirs.identity and list(ours.results) == theirs.apply(ours.left, ours.right)


def _kind(reduction: Reduce | None) -> str:
    if reduction is None:
        return "not a reduction"
    return f"a {reduction.combiner.name} of {', '.join(source.dtype for source in reduction.sources)}"


def _extents(variables: Sequence[Var]) -> str:
    return f"({', '.join(f'{var.name}: {var.extent}' for var in variables)})"
