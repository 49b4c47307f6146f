"""A stage is one operation in a schedule. Its primitives edit its list of loops, and check themselves at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.errors import ExpressionError, ScheduleError
from tilewright.schedule.relations import (
    TAIL_POLICIES,
    Fuse,
    Guard,
    Relation,
    Split,
    derive_steps,
    derive_values,
    split_extents,
)
from tilewright.schedule.tensorize import match_intrinsic
from tilewright.schedule.trace import primitive
from tilewright.te.expr import Axis, is_unbounded
from tilewright.te.index import Index, Var, as_index
from tilewright.te.intrinsic import TensorIntrin
from tilewright.te.loops import BLOCKS, THREADS, LoopKind
from tilewright.te.nodes import Node, substitute
from tilewright.te.recurrence import StateOp
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, Tensor
from tilewright.te.threads import thread_axis

if TYPE_CHECKING:
    from tilewright.schedule.scan_stage import ScanStage
    from tilewright.schedule.schedule import Schedule

SCOPES = ("global", "local", "shared", "scratchpad")
MAX_UNROLL = 1024  # Copies of one statement.
MAX_REDUCTION_LANES = 256
MAX_FACTOR = 1 << 31
MAX_COPIES = 16


def names(things: Iterable[Any]) -> str:
    return ", ".join(thing.name for thing in things) or "none"


class Hint(NamedTuple):
    """The arguments of a call of `prefetch`."""

    tensor: Tensor
    at: Axis
    ahead: int
    across: Axis | None


class Stage:
    """The loops of one operation, and where in its readers' loops it is computed."""

    def __init__(self, schedule: Schedule, op: Operation, scope: str = "global") -> None:
        self.schedule, self.scope = schedule, scope
        self.op: Any = op  # Caching and factoring replace it by another way to compute the same tensors.
        self.name = op.name
        self.roots: list[Axis] = [*op.axis, *op.reduce_axis] if isinstance(op, ComputeOp) else []
        self.axes = list(self.roots)  # Every axis that it ever had; a trace names one by its position here.
        self.leaves = list(self.roots)  # Its loops, outermost first.
        self.relations: list[Relation] = []
        self.kinds: dict[Axis, LoopKind] = {}
        self.inlined = False
        self._attachment: tuple[Stage, Axis] | None = None
        self.storage: tuple[Stage, Axis | None] | None = (
            None  # Where `store_at` has put its memory. No axis is the root.
        )
        self.scan: ScanStage | None = None  # Of whose cell it is a part.
        self.tensorized: tuple[Axis, TensorIntrin] | None = None
        self.alignments: dict[Axis, tuple[int, int]] = {}
        self.prefetches: list[Hint] = []
        self.copies = 1
        self.swizzled = False
        self.block_terms = 0  # Of its sum, if that runs in blocks.
        self.arithmetic = ""  # What its float32 products have been narrowed to.
        self.is_sparse = False  # It is `select(test, value, 0)`, and is neither read nor written where the test fails.

    def __repr__(self) -> str:
        return self.name

    @property
    def leaf_iter_vars(self) -> list[Axis]:
        """The stage's loops, outermost first."""
        return list(self.leaves)

    @property
    def attachment(self) -> tuple[Stage, Axis] | None:
        """The loop in which it is computed. A stage of a cell gets no further out than a step of its scan."""
        in_step = (self.scan, self.scan.times[-1]) if self.scan and not self.inlined else None
        return self._attachment or in_step

    @property
    def is_output(self) -> bool:
        return self in self.schedule.output_stages

    @property
    def sums_floats(self) -> bool:
        """Also inside a user's reducer, if its terms may be grouped."""
        if not isinstance(self.op, ComputeOp) or (reduction := self.op.reduction) is None:
            return False
        return reduction.combiner.associative and bool(reduction.combiner.summed)

    @property
    def order_matters(self) -> str:
        """Why the terms of its reduction must keep their order, if they must."""
        reduction = self.op.reduction if isinstance(self.op, ComputeOp) else None
        return reduction.combiner.order_matters if reduction else ""

    def in_loops(self) -> tuple[dict[Var, Index], list[Guard]]:
        """The value of each axis of the computation in terms of the loops, when the whole tensor is computed."""
        extents = {axis: axis.extent for axis in self.axes}
        values, guards = derive_values(self.relations, extents, {axis: as_index(axis.var) for axis in self.leaves})
        return {axis.var: values[axis] for axis in self.roots}, guards

    def moved_to_loops(self, roots: Sequence[Node]) -> list[Node]:
        """Expressions in those axes, in terms of the loops. They keep their values wherever the guards hold."""
        extents = {axis: axis.extent for axis in self.axes}
        values, steps = derive_steps(self.relations, extents, {axis: as_index(axis.var) for axis in self.leaves})
        return reduce(substitute, steps, substitute(roots, {axis.var: values[axis] for axis in self.roots}))

    # Loop structure.

    @primitive
    def split(
        self, parent: Axis, factor: int | None = None, nparts: int | None = None, tail: str = "peel"
    ) -> tuple[Axis, Axis]:
        """Make two loops of one: the inner of `factor` iterations, or the outer of `nparts`.

        If that does not divide, `tail` says how the last tile runs. "peel" gives it code of its own, "mask" tests
        each element, and "pad" computes a whole tile in the accumulators and stores the part that exists.
        """
        self.check_loose(parent)
        if (factor is None) == (nparts is None):
            raise ScheduleError("give either factor= or nparts=")
        if tail not in TAIL_POLICIES:
            raise ScheduleError(f"the tail policy is one of {', '.join(TAIL_POLICIES)}, not {tail!r}")
        count = positive(nparts if factor is None else factor, "nparts" if factor is None else "the factor")
        if factor is None and is_unbounded(parent.extent):
            raise ScheduleError(f"the range of {parent} is loaded, so it has no equal parts; give factor= instead")
        extents = split_extents(parent.extent, count, factor is None, tail)
        outer, inner = (self._new_axis(f"{parent}.{side}", e, parent) for side, e in zip(("outer", "inner"), extents))
        self.relations.append(Split(parent, outer, inner, count, factor is None, tail))
        position = self.leaves.index(parent)
        self.leaves[position : position + 1] = outer, inner
        return outer, inner

    @primitive
    def tile(self, x_parent: Axis, y_parent: Axis, x_factor: int, y_factor: int) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops, and order the parts as returned: x.outer, y.outer, x.inner, y.inner."""
        self._check_distinct([x_parent, y_parent])
        self.check_loose(y_parent)
        positive(y_factor, "the factor")
        if len(_reducing([x_parent, y_parent])) == 2:
            self.check_order_is_free()
        (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(x_outer, y_outer, x_inner, y_inner)
        return x_outer, y_outer, x_inner, y_inner

    @primitive
    def fuse(self, *args: Axis) -> Axis:
        """Make one loop of adjacent ones, given outermost first."""
        self._check_distinct(args)
        if not args:
            raise ScheduleError(f"name the loops to fuse.\n  Loops of {self}: {names(self.leaves)}.")
        for axis in args if len(args) > 1 else ():
            self.check_loose(axis)
        if len({axis.is_reduction for axis in args}) > 1:
            reductions = names(axis for axis in args if axis.is_reduction)
            raise ScheduleError(f"a reduction axis ({reductions}) can be fused only with other reduction axes")
        first = min(map(self.leaves.index, args))
        if set(self.leaves[first : first + len(args)]) != set(args):
            raise ScheduleError(f"they are not adjacent; reorder them first.\n  Loops of {self}: {names(self.leaves)}.")
        fused, *rest = self.leaves[first : first + len(args)]
        for inner in rest:
            outer, fused = fused, self._new_axis(f"{fused}.{inner}.fused", fused.extent * inner.extent, inner)
            self.relations.append(Fuse(outer, inner, fused))
        self.leaves[first : first + len(args)] = [fused]
        return fused

    @primitive
    def reorder(self, *args: Axis) -> None:
        """Put these loops in this order, in the places that they now hold between them."""
        self._check_distinct(args)
        for axis in args:
            self._check_not_tensorized(axis)
        leaves = list(self.leaves)
        for position, axis in zip(sorted(map(self.leaves.index, args)), args):
            leaves[position] = axis
        if _reducing(leaves) != _reducing(self.leaves):
            self.check_order_is_free()
        self.leaves = leaves

    # How a loop runs.

    @primitive
    def unroll(self, var: Axis) -> None:
        """Repeat the loop's body in the code, once per iteration."""
        self._check_unmarked(var, "unrolled")
        if self.is_output:  # Another stage's loops may yet shrink, when it is computed in tiles.
            self.check_unroll({a: a.extent for a in self.leaves if a is var or self.kinds.get(a) == "unrolled"})
        self.kinds[var] = "unrolled"

    @primitive
    def vectorize(self, var: Axis) -> None:
        """Run the loop's iterations in the lanes of vectors. It becomes the innermost loop."""
        self._check_unmarked(var, "vectorized")
        if others := [axis for axis, kind in self.kinds.items() if kind == "vectorized" and axis is not var]:
            raise ScheduleError(f"{others[0]} is vectorized already, and a stage has one vector loop; fuse the two")
        if self.tensorized:
            raise ScheduleError(f"{self} is tensorized, and the intrinsic does the vector work")
        if attached := self.attached_at(var):
            raise ScheduleError(f"{attached[0]} is computed at {var}, and a vector loop cannot hold other loops")
        if _reducing([var]):
            self.check_order_is_free()
        if var.is_reduction and self.is_output:
            self.check_lanes(var, var.extent)
        self.kinds[var] = "vectorized"

    @primitive
    def parallel(self, var: Axis) -> None:
        """Share the loop's iterations among threads. Directly nested parallel loops are shared as one."""
        self._share(var, "parallel")

    @primitive
    def bind(self, ivar: Axis, thread_ivar: str) -> None:
        """Run the loop's iterations along an axis of the hardware, from `te.thread_axis`."""
        try:
            kind = thread_axis(thread_ivar)
        except ExpressionError as error:
            raise ScheduleError(str(error)) from None
        taken = [axis for axis, other in self.kinds.items() if other == kind and axis is not ivar]
        if taken and kind in (*BLOCKS, *THREADS):
            raise ScheduleError(f"{taken[0]} is bound to {kind} already; fuse the two loops")
        self._share(ivar, kind)

    def _share(self, var: Axis, kind: LoopKind) -> None:
        self._check_unmarked(var, kind)
        if var.is_reduction and kind not in THREADS:  # The threads of a block can combine their results.
            raise ScheduleError(
                f"{var} is a reduction axis, so threads would race on {self}.\n"
                f"  Parallel axes of {self}: {names(axis for axis in self.leaves if not axis.is_reduction)}. "
                f"To reduce in parallel, first call s.rfactor({self}, {var})."
            )
        if _reducing([var]):
            self.check_order_is_free()
        self.kinds[var] = kind

    @primitive
    def tensorize(self, var: Axis, tensor_intrin: TensorIntrin) -> None:
        """Replace the loops from `var` inwards by an intrinsic. Tiles that are cut short run as ordinary loops."""
        self._check_loop(var)
        if not isinstance(tensor_intrin, TensorIntrin):
            raise ScheduleError("the second argument is an intrinsic, from te.decl_tensor_intrin")
        if self.tensorized:
            raise ScheduleError(f"{self} is tensorized already, at {self.tensorized[0]}")
        if "vectorized" in self.kinds.values():
            raise ScheduleError(f"{self} has a vectorized loop, but the intrinsic does the vector work")
        inner = self.leaves[self.leaves.index(var) :]
        for axis in inner:
            self.check_loose(axis)
        self.check_regrouping()
        if self.is_output and not any(self.schedule[tensor].inlined for tensor in self.op.inputs):
            loops = [(axis.var, axis.is_reduction) for axis in inner]
            match_intrinsic(tensor_intrin, self.name, loops, self.moved_to_loops(self.op.body))
        self.tensorized = var, tensor_intrin

    @primitive
    def prefetch(self, tensor: Tensor, var: Axis, offset: int, across: Axis | None = None) -> None:
        """In each iteration of `var`, prefetch the part of `tensor` that is used `offset` iterations later.

        With the outer loop `across`, a part is what one iteration of that loop reads. The part that lies `offset`
        parts further on in memory is then fetched evenly, a slice in each iteration of `var`.
        """
        self.check_computed()
        self._check_holds_loops(var)
        if across is not None:
            self._check_holds_loops(across)
            if across not in (outside := self.leaves[: self.leaves.index(var)]):
                raise ScheduleError(f"{across} is not outside {var}.\n  Loops outside it: {names(outside)}.")
        readable = self.schedule.tensors_read(self)
        if not any(tensor is each for each in (*readable, *self.op.outputs)):
            raise ScheduleError(f"{self} does not read {getattr(tensor, 'name', tensor)}; it reads {names(readable)}")
        self.prefetches.append(Hint(tensor, var, positive(offset, "the offset", least=0), across))

    @primitive
    def sum_in_blocks(self, terms: int) -> None:
        """Set each accumulator aside after at most `terms` terms, so that a long sum rounds no worse than a short one.

        It applies to whatever loops the stage ends up with.
        """
        self.check_computed()
        if not self.sums_floats:
            others = names(stage for stage in self.schedule.stages if stage.sums_floats)
            raise ScheduleError(f"{self} is not a sum of floats.\n  Stages that are: {others}.")
        self.block_terms = positive(terms, "terms")

    # Where the stage is computed and stored.

    @primitive
    def compute_at(self, parent: Stage, scope: Axis) -> None:
        """Compute, in each iteration of the loop `scope` of `parent`, just the part that the iteration reads."""
        self._check_host(parent, scope)
        self.inlined, self._attachment = False, (parent, scope)

    @primitive
    def store_at(self, parent: Stage, scope: Axis) -> None:
        """Keep the tensor's memory through all of an iteration of `scope`, which is outside the loop that computes it.

        Where the part that is read slides along one dimension, only what is new is computed, and the memory for that
        dimension holds one window.
        """
        self._check_host(parent, scope)
        self._store(parent, scope)

    @primitive
    def store_root(self) -> None:
        """As `store_at`, outside all loops."""
        self._check_movable()
        self._store(self, None)

    def _store(self, parent: Stage, scope: Axis | None) -> None:
        if self.inlined:
            raise ScheduleError(f"{self} is inlined, so it has no memory; compute_at gives it some")
        if self.copies > 1:
            raise ScheduleError(f"{self} is double-buffered, so each tile has memory of its own")
        self.storage = parent, scope

    @primitive
    def compute_inline(self) -> None:
        """Store nothing: substitute the expression wherever the tensor is read."""
        self._check_movable()
        self.check_computed()
        if self.op.reduction is not None:
            raise ScheduleError(f"{self} is a reduction, which needs memory; use compute_at to keep that small")
        if attached := [stage for axis in self.leaves for stage in self.attached_at(axis)]:
            raise ScheduleError(
                f"{attached[0]} is computed in its loops; move that first, with compute_at or compute_root"
            )
        self.inlined, self._attachment, self.storage = True, None, None

    @primitive
    def compute_root(self) -> None:
        """Compute the whole tensor before its readers start. This is how every stage begins."""
        self.check_has_loops()
        self.inlined, self._attachment, self.storage = False, None, None

    @primitive
    def set_scope(self, scope: str) -> None:
        """Store the tensor in "global" memory, in "local" memory such as registers, or in "shared" or "scratchpad"."""
        self.check_has_loops()
        if check_scope(scope) != "global" and self.is_output:
            raise ScheduleError(f"{self} is an output, so the caller owns its memory; use s.cache_write({self}, ...)")
        self.scope = scope

    @primitive
    def double_buffer(self, copies: int = 2) -> None:
        """Give the tile, and its accumulators, several places in turn, so that making one overlaps with using one."""
        self._check_movable()
        self.check_computed()
        if self.storage:
            raise ScheduleError(f"{self} keeps its memory from one tile to the next, since store_at was called")
        if positive(copies, "copies", least=2) > MAX_COPIES:
            raise ScheduleError(f"a tile has at most {MAX_COPIES} copies, not {copies}")
        self.copies = operator.index(copies)

    @primitive
    def swizzle(self) -> None:
        """Lay a tile out so that a GPU's tensor cores read it from shared memory without bank conflicts or padding."""
        self._check_movable()
        self.check_computed()
        self.swizzled = True

    @primitive
    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pad the buffer so that the stride of `axis`, in elements, is `offset` modulo `factor`."""
        self._check_movable()
        self.check_computed()
        if not any(axis is each for each in self.op.axis):
            raise ScheduleError(f"{axis} is not a dimension of {self}.\n  Its dimensions: {names(self.op.axis)}.")
        self.alignments[axis] = positive(factor, "the factor"), positive(offset, "the offset", least=0)

    # Checks. The `primitive` decorator puts the call itself in front of each message.

    def attached_at(self, axis: Axis) -> list[Stage]:
        """The stages that are computed or stored at a loop."""
        places = [(s, place) for s in self.schedule.stages for place in (s._attachment, s.storage) if place]
        return list(dict.fromkeys(s for s, place in places if place[0] is self and place[1] is axis))

    def check_has_loops(self) -> None:
        self.check_computed()

    def check_computed(self) -> None:
        if isinstance(self.op, PlaceholderOp):
            raise ScheduleError(f"{self} is a placeholder, so nothing computes it; s.cache_read({self}, ...) copies it")
        if isinstance(self.op, StateOp):
            raise ScheduleError(f"{self} is a state, which the cell of {self.scan} computes; schedule its update")
        if not isinstance(self.op, ComputeOp):
            raise ScheduleError(f"{self} is written as loops with te.extern, and a schedule leaves those as they are")

    def check_order_is_free(self) -> None:
        if self.order_matters:
            raise ScheduleError(
                f"that changes the order of the terms of {self}, and the reducer {self.order_matters}.\n"
                "  Keep their order, or make the reducer independent of it: settle a tie by comparing positions."
            )

    def check_regrouping(self, axis: Axis | None = None) -> None:
        """That partial results may be formed, for each iteration of `axis` if one is given."""
        if self.order_matters:
            runs = axis is None or not _reducing(self.leaves[: self.leaves.index(axis)])
            if not (runs and self.op.reduction.combiner.associative):
                self.check_order_is_free()

    def check_unroll(self, extents: dict[Axis, Index]) -> None:
        for axis, extent in extents.items():
            if extent.value is None:
                raise ScheduleError(
                    f"{axis} has {extent} iterations, which is no constant; split it and unroll the inner"
                )
        if (copies := math.prod(extent.const for extent in extents.values())) > MAX_UNROLL:
            raise ScheduleError(
                f"unrolling {names(extents)} makes {copies} copies of {self}, and the limit is {MAX_UNROLL}.\n"
                "  Split the loop, and unroll the inner part."
            )

    def check_lanes(self, axis: Axis, extent: Index) -> None:
        if extent.value is None or extent.const > MAX_REDUCTION_LANES:
            raise ScheduleError(
                f"{axis} is a reduction of {extent} iterations, and each lane needs an accumulator.\n"
                f"  Split it by at most {MAX_REDUCTION_LANES}, and vectorize the inner part."
            )

    def _check_host(self, parent: Stage, scope: Axis) -> None:
        self._check_movable()
        hosts = [stage for stage in self.schedule.downstream(self) if stage.leaves and not stage.inlined]
        if not isinstance(parent, Stage) or parent not in hosts:
            hint = f"pass the stage s[{parent.name}]" if isinstance(parent, Tensor) else f"{parent} cannot hold {self}"
            raise ScheduleError(f"{hint}.\n  Stages that use {self} and have loops: {names(hosts)}.")
        parent._check_holds_loops(scope)

    def _check_movable(self) -> None:
        self.check_has_loops()
        if self.scan and self in map(self.schedule.__getitem__, self.scan.op.inputs):
            raise ScheduleError(f"{self} writes a state, so it runs at each step; place the scan, {self.scan}, instead")
        if self.is_output:
            raise ScheduleError(
                f"{self} is an output, so all of it is stored; schedule s.cache_write({self}, ...) instead"
            )
        if externs := [stage for stage in self.schedule.readers(self) if not isinstance(stage.op, ComputeOp)]:
            raise ScheduleError(f"{externs[0]} is a te.extern, and needs all of {self} in memory")

    def _check_loop(self, axis: Axis) -> None:
        self.check_has_loops()
        if self.inlined:
            raise ScheduleError(f"{self} is inlined, so it has no loops; compute_root gives them back")
        if isinstance(axis, Axis) and axis in self.leaves:
            return
        if not isinstance(axis, Axis):
            problem = f"{axis!r} is not an axis"
        elif owners := [stage for stage in self.schedule.stages if axis in stage.leaves]:
            problem = f"{axis} is a loop of {owners[0]}, not of {self}"
        elif axis in self.axes:
            problem = f"{axis} is gone: it has been split, fused or factored"
        else:
            problem = f"this {axis} belongs to another stage or schedule"
        raise ScheduleError(f"{problem}.\n  Loops of {self}: {names(self.leaves)}.")

    def _check_distinct(self, axes: Sequence[Axis]) -> None:
        for position, axis in enumerate(axes):
            self._check_loop(axis)
            if axis in axes[:position]:
                raise ScheduleError(f"{axis} is named twice.\n  Loops of {self}: {names(self.leaves)}.")

    def _check_not_tensorized(self, axis: Axis) -> None:
        self._check_loop(axis)
        if self.tensorized and (first := self.leaves.index(self.tensorized[0])) <= self.leaves.index(axis):
            raise ScheduleError(
                f"{axis} is inside the intrinsic {self.tensorized[1].name}.\n"
                f"  Loops outside it: {names(self.leaves[:first])}."
            )

    def _check_unmarked(self, axis: Axis, allowed: str | None = None) -> None:
        self._check_not_tensorized(axis)
        if self.kinds.get(axis, allowed) != allowed:
            plain = names(each for each in self.leaves if each not in self.kinds)
            raise ScheduleError(f"{axis} is {self.kinds[axis]} already.\n  Plain loops of {self}: {plain}.")

    def check_loose(self, axis: Axis) -> None:
        """That nothing depends on this loop, so it can be replaced."""
        self._check_unmarked(axis)
        if attached := self.attached_at(axis):
            raise ScheduleError(
                f"{attached[0]} is computed at {axis}; shape the loops first, and call compute_at after"
            )
        if any(hint.at is axis or hint.across is axis for hint in self.prefetches):
            raise ScheduleError(f"{axis} holds a prefetch; shape the loops first, and call prefetch after")

    def _check_holds_loops(self, axis: Axis) -> None:
        self._check_not_tensorized(axis)
        if self.kinds.get(axis) == "vectorized":
            others = names(each for each in self.leaves if each is not axis)
            raise ScheduleError(
                f"{axis} is vectorized, so it cannot hold other loops.\n  Other loops of {self}: {others}."
            )

    def _new_axis(self, name: str, extent: Index, like: Axis) -> Axis:
        self.axes.append(Axis(name, extent, is_reduction=like.is_reduction))
        return self.axes[-1]


def _reducing(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.is_reduction and axis.extent != 1]


def positive(value: Any, what: str, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except Exception:
        raise ScheduleError(f"{what} must be a plain integer, not {value!r}") from None
    if isinstance(value, bool) or not least <= number <= MAX_FACTOR:
        raise ScheduleError(f"{what} must be between {least} and 2**31, not {value}")
    return number


def check_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise ScheduleError(f"the scope is one of {', '.join(SCOPES)}, not {scope!r}")
    return scope
