"""Lowering: from a schedule to the loop IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.schedule.lowering.borders import peel_borders
from tilewright.schedule.lowering.checks import hoist_checks
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.lowering.nests import infer_nests
from tilewright.schedule.lowering.prefetches import prefetch
from tilewright.schedule.lowering.regions import Region, whole
from tilewright.schedule.lowering.scans import step_loops
from tilewright.schedule.lowering.statements import StageWriter, nested
from tilewright.schedule.lowering.tails import bound_loops, peel_tails
from tilewright.schedule.lowering.unswitch import unswitch
from tilewright.schedule.scan_stage import ScanStage
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import MAX_UNROLL, Stage, names
from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.expr import Expr
from tilewright.te.index import ONE, Var
from tilewright.te.loops import Allocate, Block, Buffer, For, Function
from tilewright.te.nodes import IndexValue, Load, Node, Storage
from tilewright.te.tensor import PlaceholderOp, Tensor

MAX_LOCAL_BYTES = 1 << 20
MAX_NESTED_LOOPS = 100


def lower(
    schedule: Schedule,
    args: Sequence[Tensor | Expr],
    name: str = "main",
    *,
    given: Sequence[Tensor] = (),
    simple_mode: bool = True,
) -> Function:
    """The loops of `schedule`, as a function of the tensors `args`. Print it to read them.

    `given` are computed tensors among `args` that the caller supplies, as it does with packed weights.
    `simple_mode` is accepted for TVM's sake and ignored.
    """
    tensors = _check_arguments(schedule, args)
    params = {tensor: Buffer(tensor.name, tensor.dtype, tensor.dims) for tensor in tensors}
    inputs = {t: buffer for t, buffer in params.items() if isinstance(t.op, PlaceholderOp) or t in given}
    nests = infer_nests(schedule, given, tensors)
    stored = [
        t for nest in nests if not (nest.stage.attachment or nest.stage.alignments) for t in nest.stage.op.outputs
    ]
    body = _Lowering(nests, inputs | {t: params[t] for t in stored if t in params}).body()
    # The caller is owed all of every argument, also of one that the schedule inlines or computes only in tiles.
    if owed := {t: buffer for t, buffer in params.items() if t not in inputs and t not in stored}:
        plain = Schedule(list(dict.fromkeys(tensor.op for tensor in owed)))
        body += _Lowering(infer_nests(plain, given, owed), inputs | owed).body()
    _check_unrolling(body)
    if not any(kind in loops.GPU_THREADS for stage in schedule.stages for kind in stage.kinds.values()):
        # A GPU's threads predicate their tails, and must all take one path to a barrier.
        body = hoist_checks(unswitch(bound_loops(peel_tails(peel_borders(body)))))
    outputs = frozenset(buffer for tensor, buffer in params.items() if tensor not in inputs)
    return Function(name, tuple(params.values()), outputs, _sizes(list(params.values()), body), body)


def _check_arguments(schedule: Schedule, args: Sequence[Any]) -> list[Tensor]:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected a schedule from tw.create_schedule, got a {type(schedule).__name__}")
    if not isinstance(args, list | tuple):
        raise ScheduleError("the arguments are a list of tensors, such as [A, B, C]")
    tensors = [arg for arg in args if not is_size_argument(arg)]
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise ScheduleError(f"an argument is a tensor or a te.var, not {tensor!r}")
        if tensor in tensors[:position]:
            raise ScheduleError(f"{tensor.name} is listed twice among the arguments")
        if not isinstance(tensor.op, PlaceholderOp):
            schedule[tensor]  # Refuses a tensor of another schedule.
    missing = [t for stage in schedule.output_stages for t in stage.op.outputs if t not in tensors]
    if any(set(stage.op.outputs) <= set(missing) for stage in schedule.output_stages):
        raise ScheduleError(f"the arguments ({names(tensors)}) lack the schedule's output {names(missing)}")
    return tensors


def is_size_argument(arg: Any) -> bool:
    atom = arg.node.index.atom if isinstance(arg, Expr) and isinstance(arg.node, IndexValue) else None
    return isinstance(atom, Var) and atom.is_size


class _Lowering:
    def __init__(self, nests: Sequence[Nest], arguments: Mapping[Tensor, Buffer]) -> None:
        self.nests, self.arguments = nests, arguments
        # Each tensor's buffer, and the part of the tensor that it holds.
        self.memory: dict[Storage, tuple[Buffer, Region]] = {t: (x, whole(t.dims)) for t, x in arguments.items()}
        self.owners: dict[Buffer, Nest] = {}
        for nest in reversed(nests):
            if len(nest.outer) + len(nest.loops) > MAX_NESTED_LOOPS:
                raise ScheduleError(f"{nest.stage} stands in more than {MAX_NESTED_LOOPS} nested loops")
            for tensor in nest.stage.op.outputs:
                if tensor not in self.memory:
                    self.memory[tensor] = buffer_of(tensor, nest), nest.held(tensor)
                    self.owners = {self.memory[tensor][0]: nest} | self.owners
            if isinstance(nest.stage, ScanStage):
                self.memory |= zip(nest.stage.op.inputs, [self.memory[tensor] for tensor in nest.stage.op.outputs] * 3)

    def body(self) -> Block:
        return self.produce(None, ())

    def place(self, roots: Sequence[Node]) -> list[Node]:
        def move(node: Node) -> Node:
            if not (isinstance(node, Load) and isinstance(node.source, Tensor)):
                return node
            if node.source not in self.memory:
                raise ScheduleError(f"the arguments ({names(self.arguments)}) lack the placeholder {node.source.name}")
            buffer, held = self.memory[node.source]
            return nodes.load(buffer, [part.position(index) for index, part in zip(node.indices, held)])

        return nodes.rewrite(roots, move)

    def produce(self, loop: Loop | None, rest: Block) -> Block:
        """What is computed in a loop, or at the root, and then `rest`, with the buffers that are stored there."""
        here = [nest for nest in self.nests if _ends_at(nest.outer, loop)]
        cell = [nest for nest in here if nest.stage.scan and _ends_at(step_loops(self._nest_of(nest.stage.scan)), loop)]
        body = loops.join(self.write(nest) for nest in here if nest not in cell) + self.step(cell) + rest
        owned = [buffer for buffer, nest in self.owners.items() if _ends_at(nest.around_storage, loop)]
        return (Allocate(tuple(owned), body),) if owned and body else body

    def write(self, nest: Nest) -> Block:
        if isinstance(nest.stage.op, ExternOp):
            return loops.map_all_nodes(nest.stage.op.body, self.place)
        if isinstance(nest.stage, ScanStage):
            own = step_loops(nest)[len(nest.outer) :]
            inside = {loop.var for loop in nest.loops[len(own) :]}
            guards = [guard for guard in nest.guards if inside.isdisjoint(guard.index.free)]
            return nested(own, guards, (), self.produce)

        def enter(loop: Loop, body: Block) -> Block:
            hints = [prefetch(h, nest, self.nests, self.place) for h in nest.stage.prefetches if h.at is loop.axis]
            return loops.join(hints) + self.produce(loop, body) if body else ()

        return StageWriter(nest, self.place, enter).write()

    def step(self, cell: Sequence[Nest]) -> Block:
        """One step of a scan."""
        if not cell or (scan := cell[0].stage.scan) is None:
            return ()
        starts = [nest for nest in cell if nest.stage.op.outputs[0] in scan.op.starts]
        is_started = nodes.holds(self._nest_of(scan).element[0] - scan.op.first)
        updating = loops.join(self.write(nest) for nest in cell if nest not in starts)
        return loops.branch(is_started, updating, loops.join(map(self.write, starts)))

    def _nest_of(self, stage: Stage) -> Nest:
        return next(nest for nest in self.nests if nest.stage is stage)


def _ends_at(around: Sequence[Loop], loop: Loop | None) -> bool:
    return (around[-1].var if around else None) is (loop and loop.var)


def buffer_of(tensor: Tensor, nest: Nest) -> Buffer:
    dims, stage = [part.extent for part in nest.held(tensor)], nest.stage
    strides, stride = [], ONE
    for position in reversed(range(len(dims))):
        if stage.alignments and (alignment := stage.alignments.get(stage.op.axis[position])):
            stride += (alignment[1] - stride) % alignment[0]
        strides.append(stride)
        stride *= dims[position]
    buffer = Buffer(tensor.name, tensor.dtype, dims, stage.scope, strides[::-1], stage.copies, stage.swizzled)
    if stage.scope == "local" and buffer.nbytes.lo > MAX_LOCAL_BYTES:
        raise ScheduleError(
            f"{tensor.name} is local but needs {buffer.nbytes} bytes, and the limit is {MAX_LOCAL_BYTES}.\n"
            '  Compute it at an inner loop of its reader, or use the scope "global".'
        )
    return buffer


def _check_unrolling(block: Block, around: tuple[For, ...] = (), copies: int = 1) -> None:
    """A stage that is computed inside another's unrolled loops is copied with them."""
    for stmt in block:
        if isinstance(stmt, For) and stmt.kind == "unrolled":
            if copies * stmt.stop.const > MAX_UNROLL:
                raise ScheduleError(
                    f"unrolling {names(loop.var for loop in (*around, stmt))} makes {copies * stmt.stop.const} copies "
                    f"of a statement, and the limit is {MAX_UNROLL}.\n  Unroll fewer or shorter loops."
                )
            _check_unrolling(stmt.body, (*around, stmt), copies * stmt.stop.const)
        else:
            for inner in loops.blocks(stmt):
                _check_unrolling(inner, around, copies)


def _sizes(params: Sequence[Buffer], body: Block) -> tuple[Var, ...]:
    buffers = [*params, *(b for stmt in loops.statements(body) if isinstance(stmt, Allocate) for b in stmt.buffers)]
    used = [dim.free for buffer in buffers for dim in buffer.dims]
    used += [node.free for stmt in loops.statements(body) for node in loops.expressions(stmt)]
    return tuple(sorted((var for var in frozenset().union(*used) if var.is_size), key=lambda var: var.order))
