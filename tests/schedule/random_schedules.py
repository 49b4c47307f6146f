"""Random sequences of schedule primitives.

Each move looks for arguments that are likely to be legal, and now and then takes any at all. Moves come roughly
in the order in which people write them, and in some schedules in no order.
"""

import math
import random
from contextlib import ExitStack

from tilewright import ScheduleError, te
from tilewright.schedule.gemm import find_gemm
from tilewright.schedule.grouping import find_picked_product
from tilewright.schedule.online_softmax import find_softmax
from tilewright.schedule.scan_stage import ScanStage
from tilewright.te import nodes
from tilewright.te.tensor import ComputeOp

FACTORS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32]
MAX_COPIES = 16  # Unrolling more only makes a case slow.


class NoChoice(Exception):
    """The schedule has nothing that the move applies to."""


class Scheduler:
    def __init__(self, schedule, seed, arguments):
        self.s, self.arguments, self.rng = schedule, arguments, random.Random(f"schedule {seed}")
        self.careless = False
        self.refusals = []

    def run(self):
        """A refused move is noted and the others go on, since a refusal must leave the schedule as it was."""
        rng = self.rng
        phases = [
            [self.cache_write, self.cache_write, self.cache_read, self.compute_inline, self.compute_inline, self.gemm]
            + [self.online_softmax, self.group_rows] * 3,
            [self.split] * 6 + [self.tile, self.tile, self.fuse, self.fuse, self.reorder, self.reorder, self.rfactor],
            [self.reorder, self.reorder, self.register_tile, self.rows_of_lanes, self.pack],
            [self.compute_at] * 8
            + [self.compute_root, self.set_scope, self.storage_align, self.double_buffer, self.swizzle]
            + [self.store_at] * 4
            + [self.slide] * 4,
            [self.tensorize] * 3 + [self.vectorize] * 4 + [self.unroll] * 3 + [self.parallel] * 2 + [self.prefetch],
        ]
        count, disorder = rng.randint(2, 8 + 5 * len(self.stages())), rng.choice([0.5, 1, 1, 2, 9])
        drawn = rng.choices(range(5), [2, 7, 2, 4, 6], k=count)
        for phase in sorted(drawn, key=lambda phase: phase + rng.uniform(0, disorder)):
            self.careless = rng.random() < 0.02
            try:
                rng.choice(phases[phase])()
            except NoChoice:
                continue
            except ScheduleError as error:
                self.refusals.append(str(error))
        for stage in self.s.stages:
            if stage.sums_floats and rng.random() < 0.4:
                stage.sum_in_blocks(rng.choice([1, 1, 2, 3, 5, 8]))
        return self.refusals

    def pick(self, options, sensible=lambda option: True):
        options = [option for option in options if self.careless or sensible(option)]
        if not options:
            raise NoChoice
        return self.rng.choice(options)

    def stages(self):
        return [stage for stage in self.s.stages if isinstance(stage.op, ComputeOp)]

    def loop(self, sensible, scans=False):
        pairs = [(stage, axis) for stage in self.s.stages for axis in stage.leaves]
        pairs = [pair for pair in pairs if scans or not isinstance(pair[0], ScanStage)]
        return self.pick(pairs, lambda pair: not pair[0].inlined and pair[1] in outside(pair[0]) and sensible(*pair))

    def movable(self, stage):
        fixed = [*self.arguments, *(stage.scan.op.inputs if stage.scan else ())]
        return not any(tensor is each for tensor in stage.op.outputs for each in fixed)

    # Loops.

    def split(self):
        stage, axis = self.loop(is_loose, scans=True)
        if is_lane(stage, axis):  # Only one part of it may stay inside a step.
            return stage.reorder(
                stage.split(axis, self.rng.choice(FACTORS))[0], *[x for x in stage.leaves if x in stage.times]
            )
        how = "nparts" if self.rng.random() < 0.2 else "factor"
        stage.split(axis, **{how: self.rng.choice(FACTORS)}, tail=self.rng.choice(["peel", "mask", "pad"]))

    def tile(self):
        stage, x = self.loop(is_loose)
        y = self.pick(stage.leaves, lambda axis: axis is not x and is_loose(stage, axis))
        stage.tile(x, y, self.rng.choice(FACTORS), self.rng.choice(FACTORS))

    def fuse(self):
        stage, first = self.loop(is_loose)
        start = stage.leaves.index(first)
        runs = [stage.leaves[start : start + count] for count in (2, 2, 3) if start + count <= len(stage.leaves)]
        stage.fuse(
            *self.pick(runs, lambda run: all(is_loose(stage, a) and a.is_reduction == first.is_reduction for a in run))
        )

    def reorder(self):
        stage, _ = self.loop(lambda stage, axis: len(outside(stage)) > 1, scans=True)
        if isinstance(stage, ScanStage) and not self.careless:
            lane = self.pick(stage.leaves, lambda axis: is_lane(stage, axis))
            return stage.reorder(lane, *[axis for axis in stage.leaves if axis is not lane])
        axes = outside(stage) or stage.leaves
        stage.reorder(*self.rng.sample(axes, self.rng.randint(min(2, len(axes)), len(axes))))

    def register_tile(self):
        """The shape of a fast contraction, which single moves seldom reach."""
        stage, _ = self.loop(lambda stage, axis: axis.is_reduction and all(is_loose(stage, a) for a in stage.leaves))
        spatial = [axis for axis in stage.leaves if not axis.is_reduction][-2:]
        factors = [self.rng.choice([2, 3, 4]), self.rng.choice([4, 8, 12, 16])][2 - len(spatial) :]
        tails = self.rng.choices(["peel", "mask", "pad"], k=2)
        inner = [stage.split(axis, factor, tail=tail)[1] for axis, factor, tail in zip(spatial, factors, tails)]
        stage.reorder(*[axis for axis in stage.leaves if axis not in inner], *inner)
        if self.rng.random() < 0.7:
            for axis, mark in zip(reversed(inner), (stage.vectorize, stage.unroll)):
                mark(axis)

    def rows_of_lanes(self):
        """Several rows that each reduce in a vector."""
        stage, along = self.loop(lambda stage, a: a.is_reduction and all(is_loose(stage, x) for x in stage.leaves))
        row = self.pick([axis for axis in stage.leaves if not axis.is_reduction])
        sizes, tails = self.rng.choices([2, 4, 8], k=2), self.rng.choices(["peel", "mask", "pad"], k=2)
        inner = [stage.split(axis, size, tail=tail)[1] for axis, size, tail in zip((row, along), sizes, tails)]
        stage.reorder(*[axis for axis in stage.leaves if axis not in inner], *inner)
        stage.unroll(inner[0]), stage.vectorize(inner[1])

    def unroll(self):
        copies = math.prod(a.extent.hi for s in self.stages() for a, kind in s.kinds.items() if kind == "unrolled")
        stage, axis = self.loop(
            lambda stage, axis: axis not in stage.kinds and axis.extent.hi * copies <= MAX_COPIES, scans=True
        )
        if axis.extent.value is None or axis.extent.hi * copies <= MAX_COPIES:
            stage.unroll(axis)

    def vectorize(self):
        def sensible(stage, axis):
            free = not stage.tensorized and "vectorized" not in stage.kinds.values() and is_loose(stage, axis)
            likely = axis is stage.leaves[-1] or self.rng.random() < 0.4
            return free and likely and (not axis.is_reduction or axis.extent.hi <= 40)

        stage, axis = self.loop(lambda stage, axis: sensible(stage, axis) and not is_time(stage, axis), scans=True)
        stage.vectorize(axis)

    def parallel(self):
        def sensible(stage, axis):
            return axis not in stage.kinds and not (axis.is_reduction or is_time(stage, axis) or is_slid(stage, axis))

        stage, axis = self.loop(sensible, scans=True)
        if self.rng.random() < 0.3 and not is_lane(stage, axis):
            stage.bind(axis, te.thread_axis("core"))
        else:
            stage.parallel(axis)
        for inner in outside(stage)[stage.leaves.index(axis) + 1 :]:
            if not sensible(stage, inner) or self.rng.random() < 0.6:
                break
            stage.parallel(inner)

    def prefetch(self):
        stage, axis = self.loop(lambda stage, axis: stage.kinds.get(axis) != "vectorized")
        tensor = self.pick(self.s.tensors_read(stage), lambda tensor: not self.s[tensor].attachment)
        ahead, outer = self.rng.randint(0, 3), stage.leaves[: stage.leaves.index(axis)]
        spread = ahead % 2 and outer and stage.kinds.get(outer[0]) != "vectorized"
        stage.prefetch(tensor, axis, ahead, outer[0] if spread else None)

    def tensorize(self):
        def sensible(stage, axis):
            inner = stage.leaves[stage.leaves.index(axis) :]
            free = not (stage.tensorized or stage.attachment or "vectorized" in stage.kinds.values())
            plain = not any(self.s[tensor].inlined for tensor in stage.op.inputs)
            return free and plain and all(is_loose(stage, a) for a in inner) and is_regular(stage, inner)

        stage, axis = self.loop(sensible)
        inner = stage.leaves[stage.leaves.index(axis) :]
        if is_regular(stage, inner):
            stage.tensorize(axis, fitting_intrinsic(stage, inner, self.rng))

    # Stages.

    def compute_at(self, stage=None):
        def encloses(host, axis, reader):
            if reader is host:
                return host.op.reduction is None or stays_before_epilogue(stage, host, axis)
            if reader.inlined:
                return all(encloses(host, axis, each) for each in self.s.readers(reader))
            if not reader.attachment:
                return False
            parent, at = reader.attachment
            return host.leaves.index(at) >= host.leaves.index(axis) if parent is host else encloses(host, axis, parent)

        def sensible(host, axis):
            holds_loops = host.kinds.get(axis) != "vectorized" and host in self.s.downstream(stage)
            if isinstance(host, ScanStage) and host.leaves.index(axis) > host.leaves.index(host.times[-1]):
                return False
            if stage.scan and host.scan is not stage.scan:
                return False
            return holds_loops and all(encloses(host, axis, reader) for reader in self.s.readers(stage))

        # Later stages first, so that chains form.
        waiting = [stage for stage in self.s.stages if stage.leaves and not (stage._attachment or stage.inlined)]
        waiting = [stage for stage in waiting if self.movable(stage) and not stage.tensorized]
        stage = stage or self.pick(waiting[-1:] * 4 + waiting + self.stages() * self.careless)
        stage.compute_at(*self.loop(sensible, scans=True))
        return stage

    def store_at(self, stage=None):
        stage = stage or self.pick(
            self.s.stages, lambda stage: stage._attachment and self.movable(stage) and stage.copies == 1
        )
        places = [None]
        for host, axis in reversed(around(stage)):
            places.insert(-1, (host, axis))
            if host.kinds.get(axis, "unrolled") != "unrolled" and not self.careless:
                places.pop()
                break
        place = self.rng.choice(places + places[-1:])
        stage.store_at(*place) if place else stage.store_root()

    def slide(self):
        stage = self.compute_at()
        if stage.copies == 1:
            self.store_at(stage)

    def online_softmax(self):
        def sensible(stage):
            loose = not stage.inlined and not stage.scan and all(is_loose(stage, axis) for axis in stage.leaves)
            return loose and not stage.relations and find_softmax(self.s, stage)

        self.s.online_softmax(self.pick(self.stages(), sensible).op.outputs[0], self.rng.choice([1, 2, 3, 8, 17, 20]))

    def group_rows(self):
        def sensible(stage):
            loose = not stage.inlined and not stage.scan and all(is_loose(stage, axis) for axis in stage.leaves)
            return loose and not stage.relations and find_picked_product(stage.op)

        self.s.group_rows(self.pick(self.stages(), sensible).op.outputs[0], self.rng.choice([1, 2, 3, 6]))

    def compute_inline(self):
        def sensible(stage):
            holds_stages = any(stage.attached_at(axis) for axis in stage.leaves)
            matched = any(reader.tensorized for reader in self.s.readers(stage))
            return self.movable(stage) and stage.op.reduction is None and not holds_stages and not matched

        self.pick(self.stages(), sensible).compute_inline()

    def compute_root(self):
        self.pick(self.stages()).compute_root()

    def set_scope(self):
        self.pick(self.stages(), self.movable).set_scope(self.rng.choice(["local", "local", "global"]))

    def double_buffer(self):
        self.pick(self.stages(), lambda stage: self.movable(stage) and not stage.storage).double_buffer(
            self.rng.choice([2, 3])
        )

    def swizzle(self):
        self.pick(self.stages(), self.movable).swizzle()

    def storage_align(self):
        stage = self.pick(self.stages(), self.movable)
        stage.storage_align(self.pick(stage.op.axis), self.rng.choice([2, 3, 4, 8]), self.rng.randint(0, 3))

    def reader(self, sensible=lambda stage, tensor: True):
        pairs = [(stage, tensor) for stage in self.stages() for tensor in stage.op.inputs]
        return self.pick(pairs, lambda pair: not pair[0].prefetches and not pair[0].tensorized and sensible(*pair))

    def cache_read(self):
        stage, tensor = self.reader(lambda stage, tensor: not self.s[tensor].attachment)
        others = [s for s in self.stages() if s is not stage and tensor in s.op.inputs and self.rng.random() < 0.6]
        self.s.cache_read(tensor, self.rng.choice(["local", "global"]), [stage, *others])

    def pack(self):
        def sensible(stage, tensor):
            reads = [read for read in stage.op.reads if read.source is tensor]
            return len(reads) == 1 and not reads[0].children and not self.s[tensor].attachment

        stage, tensor = self.reader(sensible)
        if math.prod(min(axis.extent.hi, 20) for axis in stage.leaves) <= 1 << 16:
            self.s.pack(tensor, stage)

    def cache_write(self):
        def sensible(stage):
            loose = all(axis in stage.leaves and is_loose(stage, axis) for axis in stage.op.reduce_axis)
            return loose and not (stage.prefetches or stage.tensorized or any(map(stage.attached_at, stage.leaves)))

        stage, scope = self.pick(self.stages(), sensible), self.rng.choice(["local", "global"])
        packed = len(stage.relations) % 2 == 1 and not stage.in_loops()[1]
        self.s.cache_write(list(stage.op.outputs), scope, packed=packed)

    def gemm(self):
        def sensible(stage):
            return not stage.inlined and all(is_loose(stage, axis) for axis in stage.leaves) and find_gemm(stage)

        multiples, steps_last = self.rng.choices([1, 2, 3, 4], k=3), self.rng.choices([False, True], k=2)
        self.s.implicit_gemm(self.pick(self.stages(), sensible).op.outputs[0], multiples, steps_last)

    def rfactor(self):
        def sensible(stage, axis):
            loose = all(is_loose(stage, each) for each in stage.leaves if each.is_reduction)
            return axis.is_reduction and loose and not (stage.prefetches or any(map(stage.attached_at, stage.leaves)))

        stage, axis = self.loop(sensible)
        self.s.rfactor(stage.op.outputs[0], axis, self.rng.randint(-1, len(stage.op.axis)), len(self.s.steps) % 3 == 0)


def outside(stage):
    """The loops that no intrinsic has replaced."""
    return stage.leaves[: stage.leaves.index(stage.tensorized[0])] if stage.tensorized else stage.leaves


def is_time(stage, axis):
    return isinstance(stage, ScanStage) and axis in stage.times


def is_lane(stage, axis):
    return isinstance(stage, ScanStage) and axis not in stage.times


def around(stage):
    """The loops in which it is computed, outermost first, each with its stage."""
    if not stage.attachment:
        return []
    host, at = stage.attachment
    return around(host) + [(host, axis) for axis in host.leaves[: host.leaves.index(at) + 1]]


def is_slid(stage, axis):
    """Whether some stage keeps its memory from one iteration to the next."""
    for other in (each for each in stage.schedule.stages if each.storage):
        loops = around(other)
        kept = next((n + 1 for n, (host, at) in enumerate(loops) if at is other.storage[1]), 0)
        if any(at is axis for _, at in loops[kept:]):
            return True
    return False


def is_loose(stage, axis):
    prefetches = any(hint.at is axis or hint.across is axis for hint in stage.prefetches)
    return axis in outside(stage) and axis not in stage.kinds and not stage.attached_at(axis) and not prefetches


def stays_before_epilogue(stage, host, axis):
    in_reduction = any(each.is_reduction for each in host.leaves[: host.leaves.index(axis) + 1])
    return not in_reduction or any(tensor in host.op.reduction.reads for tensor in stage.op.outputs)


# Intrinsics made to fit.


def terms(stage):
    """What the stage computes or reduces, in terms of its loops."""
    op = stage.op
    return nodes.substitute(op.reduction.sources if op.reduction else op.body, stage.in_loops()[0])


def is_regular(stage, inner):
    """Whether the `inner` loops are small, and do nothing but step evenly through memory."""
    if any(not axis.extent.value for axis in inner) or math.prod(axis.extent.hi for axis in inner) > 300:
        return False
    if stage.op.reduction and not any(axis.is_reduction for axis in inner):
        return False
    everything = list(nodes.walk(terms(stage)))
    indices = [index for node in everything if isinstance(node, nodes.Load) for index in node.indices]
    indices += [stage.in_loops()[0][axis.var] for axis in stage.op.axis]
    return all(isinstance(node, nodes.Load | nodes.Const | nodes.Call) for node in everything) and all(
        not index.opaque and index.stride(axis.var) is not None for index in indices for axis in inner
    )


def fitting_intrinsic(stage, inner, rng):
    """An intrinsic for the loops `inner`, whose code is those loops again, written with the loop builder."""
    spatial, reduced = ([axis for axis in inner if axis.is_reduction == role] for role in (False, True))
    values, combiner = terms(stage), stage.op.reduction and stage.op.reduction.combiner
    moves = {read: [axis for axis in inner if axis.var in read.free] for read in nodes.loads(values)}
    inputs = [
        te.placeholder([a.extent for a in axes], read.dtype, f"in{n}") for n, (read, axes) in enumerate(moves.items())
    ]

    def element(operands, point):
        reads = {read: operand[[point[a] for a in axes]].node for (read, axes), operand in zip(moves.items(), operands)}
        return nodes.rewrite(values, lambda node: reads.get(node, node))

    def meaning(*indices):
        axes = [te.reduce_axis((0, axis.extent), axis.name) for axis in reduced]
        sources = element(inputs, dict(zip(spatial + reduced, [*indices, *axes])))
        if combiner:
            sources = [nodes.reduction(combiner, sources, [k.var for k in axes], n) for n in range(len(sources))]
        return [te.Expr(source) for source in sources]

    def assign(axes, compute):
        def emit(builder, ins, outs):
            with ExitStack() as stack:
                point = {axis: stack.enter_context(builder.for_range(0, axis.extent)) for axis in axes}
                at = [point[axis] for axis in spatial]
                results = [builder.let(te.Expr(node)) for node in compute(ins, point, [out[at].node for out in outs])]
                for out, result in zip(outs, results):
                    out[at] = result

        return emit

    reset = assign(spatial, lambda ins, point, old: combiner.identity)
    update = assign(inner, lambda ins, point, old: combiner.apply(old, element(ins, point)))

    def whole(builder, ins, outs):
        reset(builder, ins, outs)
        update(builder, ins, outs)

    if combiner:
        emitters = rng.choice([{"body": whole}, {"update": update}, {"reset": reset, "update": update}])
    else:
        emitters = {"body": assign(inner, lambda ins, point, old: element(ins, point))}
    outputs = te.compute([axis.extent for axis in spatial], meaning, "meaning")
    strides = {tensor: [None] * tensor.ndim for tensor in (*inputs, *outputs)}
    name = f"fitted{rng.getrandbits(32)}"
    return te.decl_tensor_intrin(outputs[0], **emitters, name=name, inputs=inputs, strides=strides)
