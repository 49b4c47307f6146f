"""The statements of one stage: its loops and guards and, for a reduction, its accumulators.

A reduction accumulates in a small buffer that spans the unrolled and vectorised loops inside its innermost
reduction loops, which code generation keeps in registers. If further reduction loops stand outside those, each
pass is combined into a buffer of partial results. The epilogue runs once, on the finished values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.schedule import tensorize
from tilewright.schedule.lowering.blocked_sums import FEW_SUMS, plan_blocks, sum_in_blocks
from tilewright.schedule.lowering.crossings import combine_threads
from tilewright.schedule.lowering.lanes import combine_lanes, combine_rows, fold_together
from tilewright.schedule.lowering.nest import Loop, Nest
from tilewright.schedule.relations import Guard
from tilewright.te import loops, nodes
from tilewright.te.builder import Emitter
from tilewright.te.index import Index, Var, as_index, span
from tilewright.te.loops import Allocate, Block, Buffer, Store
from tilewright.te.nodes import Call, Combiner, Holds, Load, Node, Reduce

MAX_ACCUMULATORS = 1024  # Elements. A larger tile accumulates in memory.
MAX_FALLBACK_UNROLL = 32


class StageWriter:
    """`place` moves reads from tensors to buffers, and `enter` adds what is attached to a loop to its body."""

    def __init__(
        self, nest: Nest, place: Callable[[Sequence[Node]], list[Node]], enter: Callable[[Loop, Block], Block]
    ) -> None:
        nest = _with_placed_bounds(nest, place)
        self.nest, self.place, self.enter = _skipping(nest, place) if nest.stage.is_sparse else nest, place, enter
        self.loops = list(nest.loops)
        self.targets = _as_loads(place([nodes.load(tensor, nest.element) for tensor in nest.stage.op.outputs]))
        self.reduction = next((node for node in nodes.walk(nest.body) if isinstance(node, Reduce)), None)
        self.private = {loop.var for loop in (*nest.outer, *nest.loops) if loop.is_private}
        self.across = [loop for loop in nest.loops if loop.is_private and loop.axis.is_reduction and loop.extent != 1]
        self.intrinsic = nest.stage.tensorized[1] if nest.stage.tensorized else None
        self.replaced = len(self.loops)  # The first loop that the intrinsic replaces.
        if nest.stage.tensorized:
            self.replaced = [loop.axis for loop in self.loops].index(nest.stage.tensorized[0])
            inner = self.loops[self.replaced :]
            self.loops[self.replaced :] = inner if nest.stage.tensorized[1].is_native else _fallback_loops(inner)
        # The unrolled rows around a vector of partial results, if their lanes can be combined all at once.
        self.folded = None
        if len(self.loops) > 1 and fold_together(*self.loops[-2:]) and not (self.intrinsic or self.private):
            rows, lanes = self.loops[-2:]
            is_free = (
                not nest.stage.attached_at(rows.axis) and rows.extent.const * lanes.extent.const <= MAX_ACCUMULATORS
            )
            self.folded = rows if is_free else None

    def write(self) -> Block:
        guards = self.nest.guards
        if self.reduction is None:
            body = self.place(self.nest.body)
            store: Block = (Store(self.targets, tuple(body)),)
            if self.intrinsic:
                call = self._emit(self.intrinsic.body, body, self.targets)
                return self._around(self.loops, guards, store, call)
            # A reduction may have been simplified away. Its loops must not decide whether the result is stored.
            self._check_epilogue([loop for loop in self.loops if loop.axis.is_reduction])
            spatial = [loop for loop in self.loops if not loop.axis.is_reduction]
            return self._nest(spatial, [guard for guard in guards if not guard.is_reduction], store)
        if self.intrinsic is None and not self.across and not any(loop.reduces for loop in self.loops):
            # There is one term, unless a guard takes even that away.
            exists = nodes.all_of(nodes.holds(guard.index) for guard in guards if guard.is_reduction)
            combiner = self.reduction.combiner
            once = combiner.apply(combiner.identity, self.place(self.reduction.sources))
            results = [nodes.call("select", exists, *pair) for pair in zip(once, combiner.identity)]
            return self._nest(self.loops, [guard for guard in guards if not guard.is_reduction], self._finish(results))
        first = min([self.replaced, *(n for n, loop in enumerate(self.loops) if loop.reduces or loop is self.folded)])
        self._check_epilogue(self.loops[first:])
        outer, inner = _sort_guards(guards, self.loops[first:], private=self.private)
        return self._nest(self.loops[:first], outer, self._reduce(first, inner))

    def _reduce(self, first: int, guards: Sequence[Guard]) -> Block:
        """The loops from the first reduction loop inwards."""
        assert self.reduction is not None
        combiner, tile = self.reduction.combiner, self._tile_start(first)
        if tile == first:
            return self._accumulate(tile, guards, self._finish, last=True)
        spatial = [loop for loop in self.loops[first:] if not loop.reduces]
        scope = "scratchpad" if self.nest.stage.scope == "scratchpad" else "global"
        in_place = list(self.nest.body) == _results(self.reduction) and not self.across
        buffers, partial = ((), self.targets) if in_place else self._buffers("partial", spatial, scope)
        if tile < len(self.loops):
            outer, inner = _sort_guards(guards, self.loops[tile:], reductions_stay=False, private=self.private)
            passes = self._accumulate(tile, inner, lambda sums: _update(combiner, partial, sums))
        else:
            outer, passes = list(guards), _update(combiner, partial, self.place(self.reduction.sources))
        body = self._sweep(spatial, guards, (Store(partial, combiner.identity),))
        summing = self._nest(self.loops[first:tile], outer, passes)
        body += self._in_blocks(summing, first, tile, partial, spatial, scope, guards)
        if in_place:
            return body
        body += self._combine_threads(spatial, partial)
        return (Allocate(buffers, body + self._sweep(spatial, guards, self._finish(partial))),)

    def _tile_start(self, first: int) -> int:
        """The outermost reduction loop that has only reduction loops and a register tile inside it."""
        best, size = self.replaced, 1.0
        if self.intrinsic and self.intrinsic.body and not self.intrinsic.update:
            return best
        for position in range(len(self.loops) - 1, first - 1, -1):
            loop = self.loops[position]
            if loop.extent != 1 and (loop.kind == "vectorized" or not loop.reduces):
                size *= math.inf if loop.extent.value is None else loop.extent.const
                fits = loop.kind in ("unrolled", "vectorized") and size <= MAX_ACCUMULATORS
                if position < self.replaced and not fits:
                    break
            if loop.reduces or loop is self.folded:
                best = min(best, position)
        assert self.reduction is not None
        return best if best == first or self.reduction.combiner.associative else self.replaced

    def _accumulate(
        self, start: int, guards: Sequence[Guard], finish: Callable[[Sequence[Node]], Block], last: bool = False
    ) -> Block:
        """The loops from `start` inwards, summing into accumulators that `finish` then takes, `last` for good."""
        assert self.reduction is not None
        combiner, inner = self.reduction.combiner, self.loops[start:]
        spatial = [loop for loop in inner if not loop.reduces]
        lanes = [loop for loop in inner if loop.reduces and loop.kind == "vectorized"]
        buffers, sums = self._buffers("acc", spatial + lanes, "local")
        variables = {loop.var for loop in spatial}
        padded = [
            g for g in guards if g.tail == "pad" and not g.is_reduction and g.index.free & (variables | self.private)
        ]
        terms = _harmless(self.reduction.sources, padded)
        if self.intrinsic and terms != list(self.reduction.sources):
            # An intrinsic reads whole tiles, so without packed operands the last tile is peeled after all.
            padded, terms = [], list(self.reduction.sources)
        kept, sources = [guard for guard in guards if guard not in padded], self.place(terms)

        identity: Block = (Store(sums, combiner.identity),)
        reset = self._sweep(spatial + lanes, (), identity)
        update = _update(combiner, sums, sources)
        if self.intrinsic is None:
            summing = self._nest(inner, kept, update)
        elif self.intrinsic.is_native:
            with self._naming_the_call():
                self._match(sources)
            outside = inner[: self.replaced - start]
            marked = [replace(loop, kind="tensorized") for loop in self.loops[self.replaced :]]
            summing = self._nest(outside + marked, kept, update)
        elif self.intrinsic.update is None:
            call = self._emit(self.intrinsic.body, sources, sums)
            reset, summing = (), self._either(kept, call, reset + self._nest(inner, kept, update))
        else:
            if self.intrinsic.reset:
                outside = [loop for loop in self.loops[start : self.replaced] if not loop.reduces]
                reset = self._sweep(outside, (), self._emit(self.intrinsic.reset, sources, sums, with_inputs=False))
            summing = self._around(inner, kept, update, self._emit(self.intrinsic.update, sources, sums))
        body = reset + self._in_blocks(summing, start, len(self.loops), sums, spatial + lanes, "local")
        body += self._combine_threads(spatial + lanes, sums) if last else ()
        if self.folded and self.folded in spatial:
            across = [replace(self.folded, kind="vectorized")]
            own, others = _sort_guards(guards, across)[::-1]
            ending = combine_rows(
                combiner, sums, across[0].var, lanes[0].var, lambda x: self._sweep(across, own, finish(x))
            )
            return (
                Allocate(buffers, body + self._sweep([x for x in spatial if x is not self.folded], others, ending)),
            )
        ending = combine_lanes(combiner, sums, lanes[0].var, finish) if lanes else finish(sums)
        return (Allocate(buffers, body + self._sweep(spatial, guards, ending)),)

    def _in_blocks(
        self,
        summing: Block,
        start: int,
        stop: int,
        sums: Sequence[Load],
        over: Sequence[Loop],
        scope: str,
        guards: Sequence[Guard] = (),
    ) -> Block:
        """`summing` runs the loops from `start` to `stop`, and has one of `sums` for each iteration of `over`."""
        stage = self.nest.stage
        terms = stage.block_terms if stop == len(self.loops) else min(stage.block_terms, FEW_SUMS)
        blocks = plan_blocks(self.loops[start:stop], terms, self.replaced - start) if terms else None
        if blocks is None:
            return summing
        buffers: list[Buffer] = []

        def allocate(role: str, kinds: Sequence[str]) -> tuple[Load, ...]:
            new, elements = self._buffers(role, over, scope, kinds)
            buffers.extend(new)
            return elements

        def sweep(nest: Sequence[Loop], store: Store) -> Block:
            return self._sweep([loop for loop in over if loop in nest or loop in self.loops[stop:]], guards, (store,))

        assert self.reduction is not None
        body = sum_in_blocks(summing, blocks, self.reduction.combiner, tuple(sums), allocate, sweep)
        return (Allocate(tuple(buffers), body),)

    def _combine_threads(self, over: Sequence[Loop], sums: tuple[Load, ...]) -> Block:
        assert self.reduction is not None
        if not self.across:
            return ()
        threads = {
            loop.kind: loop
            for loop in (*self.nest.outer, *self.loops)
            if loop.kind in loops.THREADS and loop.extent != 1
        }
        combined = loops.join(
            combine_threads(self.reduction.combiner, sums, loop, threads.values()) for loop in self.across
        )
        return self._sweep(
            [replace(loop, kind="unrolled") if loop.kind == "vectorized" else loop for loop in over], (), combined
        )

    def _finish(self, sums: Sequence[Node]) -> Block:
        body = nodes.rewrite(self.nest.body, lambda node: sums[node.position] if isinstance(node, Reduce) else node)
        return (Store(self.targets, tuple(self.place(body))),)

    def _buffers(
        self, role: str, over: Sequence[Loop], scope: str, kinds: Sequence[str] = ()
    ) -> tuple[tuple[Buffer, ...], tuple[Load, ...]]:
        """A buffer for each value of the reduction, with an element for each iteration of `over`."""
        assert self.reduction is not None
        over = [loop for loop in over if loop.extent != 1]
        dims, at = [loop.extent for loop in over], [as_index(loop.var) for loop in over]
        name, copies = f"{self.nest.stage}.{role}", self.nest.stage.copies if role == "acc" else 1
        kinds = kinds or [source.dtype for source in self.reduction.sources]
        buffers = tuple(Buffer(name, dtype, dims, scope, copies=copies) for dtype in kinds)
        return buffers, tuple(nodes.load(buffer, at) for buffer in buffers)

    def _nest(self, nest: Sequence[Loop], guards: Sequence[Guard], body: Block, *, attach: bool = True) -> Block:
        for loop in reversed(nest):
            if attach and self.private and self.nest.stage.attached_at(loop.axis):
                # All threads take part in what is computed here, whether or not they have elements of their own.
                early = [guard for guard in guards if guard.index.free & self.private]
                body, guards = _guarded(early, body), [guard for guard in guards if guard not in early]
            due = [guard for guard in guards if loop.var in guard.index.free]
            guards = [guard for guard in guards if loop.var not in guard.index.free]
            body = _loop(loop, _guarded(due, self.enter(loop, body) if attach else body))
        return _guarded(guards, body)

    def _sweep(self, nest: Sequence[Loop], guards: Sequence[Guard], body: Block) -> Block:
        """A pass over accumulators, which needs neither the reduction's guards nor its operands."""
        return self._nest(nest, [guard for guard in guards if not guard.is_reduction], body, attach=False)

    def _check_epilogue(self, inside: Sequence[Loop]) -> None:
        if not any(self.nest.stage.attached_at(loop.axis) for loop in inside):
            return
        bare = nodes.rewrite(self.nest.body, lambda n: nodes.const(0, n.dtype) if isinstance(n, Reduce) else n)
        needed = frozenset().union(*[node.reads for node in bare])
        for loop in inside:
            for stage in self.nest.stage.attached_at(loop.axis):
                if not needed.isdisjoint(stage.op.outputs):
                    raise ScheduleError(
                        f"{stage} is computed at {loop.axis}, but {self.nest.stage} reads it after its reduction has "
                        f"ended.\n  Compute it at a loop outside {inside[0].axis}, or at the root."
                    )

    # Tensor intrinsics.

    def _match(self, values: Sequence[Node]) -> tensorize.Match:
        assert self.intrinsic is not None
        inner = [(loop.var, loop.axis.is_reduction) for loop in self.nest.loops[self.replaced :]]
        if self.reduction is not None:
            values = [nodes.reduction(self.reduction.combiner, values, self.reduction.axes)]
        return tensorize.match_intrinsic(self.intrinsic, self.nest.stage.name, inner, values)

    def _emit(
        self, emitter: Emitter | None, values: Sequence[Node], targets: Sequence[Load], *, with_inputs: bool = True
    ) -> Block:
        with self._naming_the_call():
            match = self._match(values)
            assert emitter is not None
            return tensorize.emit(match, emitter, targets, with_inputs=with_inputs)

    @contextmanager
    def _naming_the_call(self) -> Iterator[None]:
        try:
            yield
        except ScheduleError as error:
            raise ScheduleError(
                f"{self.nest.stage}.tensorize({self.nest.loops[self.replaced].axis}): {error}"
            ) from None

    def _around(self, nest: Sequence[Loop], guards: Sequence[Guard], plain: Block, call: Block) -> Block:
        """The loops `nest`, whose innermost are the intrinsic's `call`, or else run the `plain` statement."""
        replaced = self.loops[self.replaced :]
        outer, inner = _sort_guards(guards, replaced, reductions_stay=False)
        tile = self._either(inner, call, self._nest(replaced, inner, plain))
        return self._nest(nest[: len(nest) - len(replaced)], outer, tile)

    def _either(self, guards: Sequence[Guard], call: Block, plain: Block) -> Block:
        """The intrinsic where the guards hold over the whole tile, and plain loops elsewhere."""
        variables = frozenset(loop.var for loop in self.loops[self.replaced :])
        spans = [span(guard.index, variables) for guard in guards]
        whole = nodes.all_of(nodes.holds(found[0]) if found else nodes.FALSE for found in spans)
        return loops.branch(whole, call, plain, peel=True)


def nested(nest: Sequence[Loop], guards: Sequence[Guard], body: Block, enter: Callable[[Loop, Block], Block]) -> Block:
    """`body` inside the loops, with each guard as far out as its variables allow."""
    for loop in reversed(nest):
        due = [guard for guard in guards if loop.var in guard.index.free]
        guards = [guard for guard in guards if loop.var not in guard.index.free]
        body = _loop(loop, _guarded(due, enter(loop, body)))
    return _guarded(guards, body)


def _loop(loop: Loop, body: Block) -> Block:
    return loops.loop_between(loop.var, *loop.bounds, body, loop.kind)


def _with_placed_bounds(nest: Nest, place: Callable[[Sequence[Node]], list[Node]]) -> Nest:
    """A range that comes from data is read from buffers too."""

    def placed(index: Index) -> Index:
        return place([nodes.index_value(index)])[0].as_index() if index.opaque else index

    guards = tuple(replace(guard, index=placed(guard.index)) for guard in nest.guards)
    own = [x if x.stop is None else replace(x, start=placed(x.start), stop=placed(x.stop)) for x in nest.loops]
    return replace(nest, guards=guards, loops=tuple(own))


def _skipping(nest: Nest, place: Callable[[Sequence[Node]], list[Node]]) -> Nest:
    """A sparse stage's test, as a guard. The first guard is the innermost, so the others keep its reads in bounds."""
    match nest.body:
        case [Call("select", (Holds() as test, value, _))] if isinstance(placed := place([test])[0], Holds):
            return replace(nest, guards=(Guard(placed.index, "mask"), *nest.guards), body=(value,))
    return nest


def _as_loads(targets: Sequence[Node]) -> tuple[Load, ...]:
    return tuple(target for target in targets if isinstance(target, Load))


def _results(reduction: Reduce) -> list[Node]:
    return [
        nodes.reduction(reduction.combiner, reduction.sources, reduction.axes, n) for n in range(len(reduction.sources))
    ]


def _sort_guards(
    guards: Sequence[Guard], inner: Sequence[Loop], *, reductions_stay: bool = True, private: Collection[Var] = ()
) -> tuple[list[Guard], list[Guard]]:
    """The guards that can be tested outside the `inner` loops, and the others."""
    variables = {*(loop.var for loop in inner), *private}
    inside = [g for g in guards if g.index.free & variables or (reductions_stay and g.is_reduction)]
    return [guard for guard in guards if guard not in inside], inside


def _guarded(guards: Sequence[Guard], body: Block) -> Block:
    for guard in guards:
        body = loops.branch(nodes.holds(guard.index), body, peel=guard.tail != "mask")
    return body


def _update(combiner: Combiner, sums: tuple[Load, ...], terms: Sequence[Node]) -> Block:
    match combiner.name, terms:
        case "sum", [Call("mul", (a, b)) as term] if dtypes.is_float(term.dtype):
            return (Store(sums, (nodes.call("fma", a, b, sums[0]),)),)
    return (Store(sums, tuple(combiner.apply(sums, terms))),)


def _harmless(sources: Sequence[Node], padded: Sequence[Guard]) -> list[Node]:
    """`sources`, made safe to compute where the `padded` guards fail: what may not exist reads as zero."""

    def only_where(guards: Iterable[Guard], node: Node) -> Node:
        exists = nodes.all_of(nodes.holds(guard.index) for guard in guards)
        return nodes.call("select", exists, node, nodes.const(0, node.dtype))

    @cache
    def visit(node: Node, tested: frozenset[Var]) -> Node:
        """`tested` are the variables of the conditions on the way here, which may be what keeps a read in bounds."""
        match node:
            case Call("require") | Load() if node.children:
                return only_where(padded, node)
            case Load() if nodes.in_bounds(node) is not nodes.TRUE:
                # Padding the columns of a tile does no harm to a read that moves only with its rows.
                moving = {var for var in node.free | tested if not var.is_size}
                return only_where([guard for guard in padded if guard.index.free & moving], node)
            case Call("select" | "and" | "or", (condition, *_)):
                tested |= condition.free
        return nodes.rebuild(node, lambda child: visit(child, tested)) if node.reads else node

    return [visit(source, frozenset()) for source in sources] if padded else list(sources)


def _fallback_loops(replaced: Sequence[Loop]) -> list[Loop]:
    """How an intrinsic's loops run where it does not: reductions outermost, then a register tile."""
    spatial = [loop for loop in replaced if not loop.reduces]
    rows = [loop.extent.hi for loop in spatial[:-1]]
    tile = [replace(loop, kind="unrolled") if math.prod(rows) <= MAX_FALLBACK_UNROLL else loop for loop in spatial[:-1]]
    return (
        [loop for loop in replaced if loop.reduces] + tile + [replace(loop, kind="vectorized") for loop in spatial[-1:]]
    )
