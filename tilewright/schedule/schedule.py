"""A schedule: the stages of a computation, and the primitives that add stages or make decisions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.schedule import attention, caches, gemm, grouping, libraries, narrowing, online_softmax, trace, winograd
from tilewright.schedule.sampling import Decision, Sampler, nearest, take_defaults, tilings
from tilewright.schedule.scan_stage import ScanStage
from tilewright.schedule.stage import Stage, names, positive
from tilewright.schedule.trace import primitive
from tilewright.te.expr import Axis
from tilewright.te.recurrence import ScanOp
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor, operations

MAX_TILE_PARTS = 5


class Schedule:
    """How to compute some tensors. `s[tensor]` is the stage that computes one of them."""

    def __init__(
        self,
        outputs: Sequence[Operation],
        sampler: Sampler = take_defaults,
        direct: bool = True,
        notes: Iterable[tuple[str, Any]] = (),
    ) -> None:
        self.notes = dict(notes)  # What a target's planning has to tell its rules.
        self.direct = direct  # Rules must keep to the expressions' own algorithm, and may only reorder sums.
        # Producers first.
        self.stages = [ScanStage(self, op) if isinstance(op, ScanOp) else Stage(self, op) for op in operations(outputs)]
        self.created = list(self.stages)
        self.written = tuple(self.stages)  # Those that no primitive added.
        self._by_tensor = {tensor: stage for stage in self.stages for tensor in stage.op.outputs}
        for stage in self.stages:
            self._link_cell(stage)
        self.output_stages = [self[op] for op in outputs]
        self.steps: list[tuple[str, Stage | None, tuple[Any, ...], dict[str, Any]]] = []
        self.decisions: list[Decision] = []
        self.busy = False  # A primitive is running, and those that it calls are not recorded.
        self._sampler = sampler

    def __getitem__(self, key: Tensor | Operation | Stage) -> Stage:
        if isinstance(key, Stage) and key.schedule is self:
            return key
        tensor = key.outputs[0] if isinstance(key, Operation) else key
        if not isinstance(tensor, Tensor) or tensor not in self._by_tensor:
            raise ScheduleError(
                f"{getattr(key, 'name', key)} is not in this schedule.\n  Its stages: {names(self.stages)}."
            )
        return self._by_tensor[tensor]

    def like(self, outputs: Sequence[Operation]) -> Schedule:
        """A fresh schedule of other operations, which decides as this one does."""
        return Schedule(outputs, self._sampler, self.direct, self.notes.items())

    def add_stage(self, op: Operation, scope: str, position: int) -> Stage:
        stage = ScanStage(self, op) if isinstance(op, ScanOp) else Stage(self, op, scope)
        self.stages.insert(position, stage)
        self.created.append(stage)
        self._by_tensor.update(dict.fromkeys(op.outputs, stage))
        stage.scan = next((scan for tensor in op.inputs if (scan := self[tensor].scan)), None)
        self._link_cell(stage)
        return stage

    def add_part(self, op: Operation, scope: str, whole: Stage) -> Stage:
        """A stage that takes over arithmetic of another. In a scan it too runs only for the steps that exist."""
        stage = self.add_stage(op, scope, self.stages.index(whole))
        if whole.scan and whole.op.outputs[0] not in whole.scan.op.starts:
            stage.scan = whole.scan
        return stage

    def _link_cell(self, stage: Stage) -> None:
        if isinstance(stage, ScanStage):
            self._by_tensor |= {theirs: self[ours] for theirs, ours in stage.op.written.items()}
            for tensor in stage.op.cell:
                self[tensor].scan = stage

    def own(self, tensor: Any) -> Any:
        """A scan has its own copy of each tensor that was written for its cell."""
        return self[tensor].op.outputs[tensor.position] if isinstance(tensor, Tensor) else tensor

    def drop_unread(self) -> None:
        """Forget the stages that a primitive has left without a reader. A trace still counts them."""
        for stage in self.stages[::-1]:
            holds = any(stage.attached_at(axis) for axis in stage.leaves)
            if isinstance(stage.op, ComputeOp) and not (stage.is_output or holds or self.readers(stage)):
                self.stages.remove(stage)

    def readers(self, stage: Stage) -> list[Stage]:
        return [other for other in self.stages if any(self._by_tensor[t] is stage for t in other.op.inputs)]

    def downstream(self, stage: Stage) -> list[Stage]:
        """The stages that depend on `stage`, directly or not."""
        found = {stage: None}
        for other in self.stages:
            if any(self._by_tensor[tensor] in found for tensor in other.op.inputs):
                found[other] = None
        return list(found)[1:]

    def tensors_read(self, stage: Stage) -> list[Tensor]:
        """The tensors that `stage` loads, directly or through inlined stages."""
        found = dict.fromkeys(stage.op.inputs)
        for other in reversed(self.stages):
            if other.inlined and any(tensor in found for tensor in other.op.outputs):
                found.update(dict.fromkeys(other.op.inputs))
        return [tensor for tensor in found if not self[tensor].inlined]

    # Primitives that add a stage.

    @primitive
    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        """A copy of `tensor` that `readers` read in its place. Computed at one of their loops, it is a compact tile."""
        return caches.cache_read(self, self.own(tensor), scope, _listed(readers))

    @primitive
    def pack(self, tensor: Tensor, reader: Any, scope: str = "global", read: int | None = None) -> Tensor:
        """A copy of `tensor`, laid out in the order in which the present loops of `reader` read it.

        It has a dimension for each loop that the read depends on, and zeros where a tile hangs over the edge.
        If `reader` reads the tensor at several places, `read` says which, counting from 0.
        """
        return caches.pack(self, self.own(tensor), self[reader], scope, read)

    @primitive
    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str, packed: bool = False) -> Any:
        """Move the computation to a new stage, which is returned, and leave `tensor` to copy from that.

        If it is `packed`, its dimensions are the present loops of `tensor`, in their order.
        """
        stages = {self[each]: None for each in _listed(tensor)}
        if len(stages) != 1:
            raise ScheduleError("the tensors must be results of one te.compute")
        cached = caches.cache_write(self, next(iter(stages)), scope, bool(packed))
        return (
            [cached[t.position] for t in tensor]
            if isinstance(tensor, list | tuple)
            else cached[getattr(tensor, "position", 0)]
        )

    @primitive
    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0, packed: bool = False) -> Any:
        """Turn the reduction loop `axis` into dimension `factor_axis` of a new tensor of partial results.

        If it is `packed`, its other dimensions are the present loops of `tensor`, in their order.
        """
        partial = caches.rfactor(self, self[tensor], axis, factor_axis, bool(packed))
        return partial[0] if len(partial) == 1 else list(partial)

    @primitive
    def winograd(self, tensor: Tensor, tile: int) -> winograd.Winograd:
        """Compute a convolution by minimal filtering, in tiles of `tile` outputs along each window axis.

        It takes fewer multiplications, and rounds a little worse. Tiles that it would spoil are computed directly.
        """
        return winograd.winograd(self, self[tensor], positive(tile, "the tile"))

    @primitive
    def narrow(
        self, tensor: Tensor, dtype: str, unsigned: int | None = None, largest: int | None = None
    ) -> tuple[narrowing.Narrowed, narrowing.Narrowed]:
        """Round both factors of a sum of float32 products to "int16", "int8" or "bfloat16", and multiply in that.

        For integers, a factor that is quantised weights stays as it is. `unsigned` numbers a factor to raise by half
        its range: such weights, or with "int8" any. `largest` limits the magnitudes of the other.
        """
        return narrowing.narrow(self, self[tensor], dtype, unsigned, largest)

    @primitive
    def implicit_gemm(
        self,
        tensor: Tensor,
        multiples: Sequence[int] = (1, 1, 1),
        steps_last: Sequence[bool] = (True, False),
        dtype: str | None = None,
    ) -> gemm.Gemm:
        """Make a matrix product of a sum of products, with a new tensor for each factor and one loop for each role.

        The factors are padded with zeros to these `multiples` of rows, columns and steps. `steps_last` says for each
        whether its last dimension is that of the steps. With `dtype`, they are rounded to that.
        """
        if not (isinstance(multiples, list | tuple) and isinstance(steps_last, list | tuple)) or (
            len(multiples),
            len(steps_last),
        ) != (3, 2):
            raise ScheduleError("multiples is (rows, columns, steps), and steps_last is a bool for each factor")
        return gemm.implicit_gemm(
            self, self[tensor], [positive(each, "a multiple") for each in multiples], steps_last, dtype
        )

    @primitive
    def library_gemm(self, tensor: Tensor) -> Tensor:
        """Let the target's library compute a sum of products. Returns the sums, as [batch, row, column]."""
        return libraries.library_gemm(self, self[tensor])

    @primitive
    def online_softmax(self, tensor: Tensor, block: int, rows: int | None = None, parts: int = 1) -> Any:
        """Compute `sum(exp(score - max(score)) * value)`, and the sum that normalises it, in one pass over the scores.

        The pass is a scan that takes `block` of them at each step, and rescales its sums as the maximum rises. With
        `rows`, it is attention for tensor cores: tiles of so many rows go through the keys, which may be in `parts`.
        """
        if rows is not None:
            sizes = positive(block, "the block"), positive(rows, "rows"), positive(parts, "parts")
            return attention.tiled_softmax(self, self[tensor], *sizes)
        if parts != 1:
            raise ScheduleError("parts= needs rows= too")
        return online_softmax.online_softmax(self, self[tensor], positive(block, "the block"))

    @primitive
    def group_rows(self, tensor: Tensor, size: int) -> grouping.Groups:
        """Sort the rows of a product into groups of `size` that pick the same weights, and multiply group by group."""
        return grouping.group_rows(self, self[tensor], positive(size, "the size"))

    # Sampling.

    def sample_choice(self, options: Sequence[Any], default: Any = None, name: str | None = None) -> Any:
        """One of `options`: the default (or the first), unless the tuner is exploring.

        Options are numbers, strings, or tuples of them. Name a decision if not every schedule makes it.
        """
        choices = tuple(dict.fromkeys(map(_plain, options)))
        if not choices:
            raise ScheduleError("s.sample_choice needs at least one option")
        if default is not None and _plain(default) not in choices:
            raise ScheduleError(f"s.sample_choice: the default {default!r} is not among the options {list(choices)}")
        label = str(name or f"choice{len(self.decisions)}")
        if any(decision.name == label for decision in self.decisions):
            raise ScheduleError(f"two decisions are called {label!r}")
        value = self._sampler(label, choices, choices[0] if default is None else _plain(default))
        self.decided(label, value)
        self.decisions[-1] = Decision(label, choices, value)
        return value

    def sample_tile(
        self,
        axis: Axis | int,
        parts: int = 2,
        max_innermost: int = 64,
        default: Sequence[int] | None = None,
        name: str | None = None,
    ) -> tuple[int, ...]:
        """Extents for `parts` nested loops that cover `axis`, outermost first. Split by all but the first."""
        extent = axis.extent.typical if isinstance(axis, Axis) else positive(axis, "s.sample_tile: the extent")
        if positive(parts, "s.sample_tile: parts") > MAX_TILE_PARTS:
            raise ScheduleError(f"s.sample_tile makes at most {MAX_TILE_PARTS} parts, not {parts}")
        limit = positive(max_innermost, "s.sample_tile: max_innermost")
        options = tilings(max(extent, 1), parts, limit)
        if default is None:
            widest = nearest(tuple({option[-1] for option in options}), 16)
            default = next(option for option in options if option[-1] == widest)
        elif len(default) != parts:
            raise ScheduleError(f"s.sample_tile: the default {tuple(default)} does not have {parts} parts")
        chosen: tuple[int, ...] = self.sample_choice((*options, default), default, name or f"tile{len(self.decisions)}")
        return chosen

    @primitive
    def decided(self, name: str, value: Any) -> None:
        """Note the outcome of a sampling primitive, so that the tuner can vary a trace that it finds in the log."""
        self.decisions.append(Decision(name, (_plain(value),), _plain(value)))

    # The trace.

    @property
    def trace(self) -> str:
        """The primitives called so far, as JSON."""
        return trace.to_json(self)

    def replay(self, text: str) -> Schedule:
        """Call the primitives of a trace, which was recorded on a schedule of the same expressions."""
        trace.replay(self, text)
        return self


def create_schedule(ops: Operation | Tensor | Sequence[Operation | Tensor]) -> Schedule:
    """A schedule that computes `ops` in the plainest way: each stage whole, with its loops in order."""
    outputs = [each.op if isinstance(each, Tensor) else each for each in _listed(ops)]
    if not outputs or not all(isinstance(op, Operation) and not isinstance(op, PlaceholderOp) for op in outputs):
        raise ScheduleError(f"create_schedule takes computed tensors or their .op, not {ops!r}")
    return Schedule(list(dict.fromkeys(outputs)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain(option: Any) -> Any:
    """An option as it comes back from a trace."""
    if option is None or isinstance(option, bool | int | float | str):
        return option
    if isinstance(option, list | tuple) and not any(isinstance(item, list | tuple) for item in option):
        return tuple(map(_plain, option))
    if isinstance(option, Axis) or not hasattr(option, "__index__"):
        raise ScheduleError(
            f"an option is a number, a string or a flat tuple of them, not {option!r}; sample a position"
        )
    return operator.index(option)
