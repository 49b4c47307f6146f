"""Everything that uses each element once: elementwise stages, reductions, and chains of them such as softmax.

Such kernels are bound by memory, so the stages of a chain run one row at a time, while the row is in the cache.
"""

from __future__ import annotations

from tilewright.schedule import Stage
from tilewright.targets import chains
from tilewright.targets.context import volume
from tilewright.targets.cpu.rules import transposes
from tilewright.targets.cpu.rules.context import MIN_PARALLEL_WORK, Context
from tilewright.te import nodes
from tilewright.te.expr import Axis
from tilewright.te.nodes import Holds, IndexValue
from tilewright.te.reducers import BUILT_IN

CHUNK_VECTORS = 64  # A longer row is shared among threads in chunks of this many vectors.
GROUP_VECTORS = 128  # Short rows go through a chain together, up to this many vectors, to hide each other's latency.
SHORT_ROW = 8  # Vectors.
LONG_WORK = 8 * MIN_PARALLEL_WORK
PARTIAL_SUMS = 32  # Of a long reduction that has too few results to share among threads.


def apply(c: Context) -> None:
    stage = c.stage
    row_axes, followers = chains.rowwise(c)
    work = c.cost() + sum(c.of(follower).cost() for follower in followers)
    is_across = any(each.op.reduction and not reduces_in_lanes(c.of(each)) for each in followers)
    if work > LONG_WORK and (volume(row_axes) < c.threads or (is_across and _has_few_columns(c, row_axes))):
        followers, work = [], c.cost()  # One long row, or a few long columns. Threads share each stage instead.
    if not any(each.op.reduction for each in followers) and transposes.sides(c):
        followers = []
    if followers and work >= MIN_PARALLEL_WORK and c.choose("chain_at", ("row", "root"), "row") == "root":
        followers, work = [], c.cost()
    is_alone = c.reducing and not followers
    if is_alone and (volume(c.spatial) < c.threads if reduces_in_lanes(c) else _has_few_columns(c, c.spatial)):
        _merge_contiguous(c)
        if share_the_sum(c, work):
            return
    if not followers and (tiles := transposes.tile(c)) is not None:
        c.share(tiles, work)
        return
    if not followers:
        _merge_contiguous(c)
        row_axes = c.spatial
    outer = [axis for axis in c.spatial if axis in row_axes]
    vector, is_large = None if reduces_in_lanes(c) else _vector_axis(c), work >= MIN_PARALLEL_WORK / 8
    others = [n for n, axis in enumerate(c.spatial) if axis is not vector and volume([axis]) >= c.lanes]
    if vector is not None and is_large and not followers and any(x.stride(vector) > 1 for x in c.accesses(c.op.reads)):
        # Something is gathered either way, and it may as well be the store.
        vector = c.spatial[c.choose("vector_axis", [c.spatial.index(vector), *others], c.spatial.index(vector))]
    if vector is not None and vector in outer:
        # Vectors run across rows, so a task takes a chunk of rows.
        outer.remove(vector)
        vectors = c.choose("vectors", (1, 2, 4, 8), 4) if followers or c.reducing else CHUNK_VECTORS
        if is_large and not (followers or c.reducing) and volume(outer) < 8 * c.threads:
            vectors = c.choose(
                "chunk", [n for n in (4, 16, 64, 256, 1024) if n <= max(volume([vector]) / c.lanes, 64)], vectors
            )
        if vector.extent.hi > vectors * c.lanes and (c.reducing or followers or volume(outer) < 8 * c.threads):
            chunks, vector = stage.split(vector, vectors * c.lanes)
            outer.append(chunks)
    if not followers and not c.reducing:
        # Each iteration of the fused loop works out its indices by division, which a short row does not repay.
        while volume(c.spatial) < CHUNK_VECTORS * c.lanes * volume(outer) and volume(outer[:-1]) >= 8 * c.threads:
            outer.pop()
        if is_large and len(outer) > 1:
            del outer[c.choose("shared_loops", range(1, len(outer) + 1), len(outer)) :]
    if followers and outer and (vector is None or vector not in row_axes):
        outer[-1] = _group_rows(c, outer[-1], volume(outer))
    task = c.share(outer, work)
    if vector is not None and vector is not task and is_large and not c.reducing and volume([vector]) >= 4 * c.lanes:
        # Otherwise code generation decides how many vectors an iteration takes.
        together = c.choose("vectors_together", (0, 1, 2, 4), 0)
        vector = stage.split(vector, together * c.lanes)[1] if together else vector
    vectorize_inner(c, vector, keep=task)
    if task is not None:
        for follower in followers:
            follower.compute_at(stage, task)
            vectorize_inner(c.of(follower))


def _has_few_columns(c: Context, axes: list[Axis]) -> bool:
    """Whether threads do better to take whole lines of what is reduced along its columns, as its producer's did."""
    return volume(axes[:-1]) < c.threads and volume(axes[-1:]) <= CHUNK_VECTORS * c.lanes


def share_the_sum(c: Context, work: float) -> bool:
    """Factor a long reduction into parts, if `work` vector operations repay that."""
    longest = max(c.reducing, key=lambda axis: volume([axis]))
    count = min(volume([longest]) // (2 * c.lanes), PARTIAL_SUMS)
    if work < MIN_PARALLEL_WORK or count < 4 or c.stage.order_matters or c.stage.attachment or c.is_added:
        return False
    if longest.extent.value is None:
        parts = c.stage.split(longest, nparts=count)[0]
    else:  # Each part starts on a whole vector.
        parts = c.stage.split(longest, -(-volume([longest]) // (count * c.lanes)) * c.lanes)[0]
    c.schedule.rfactor(c.op.outputs[0], parts)
    vectorize_inner(c)
    return True


def apply_attached(c: Context, followers: list[Stage]) -> None:
    """For a stage that is computed some rows at a time, and the stages that can be computed for each of its rows."""
    if followers and len(c.spatial) > 1 and not c.reducing:
        groups = _group_rows(c, c.spatial[-2], volume(c.spatial[:-1]))
        for follower in followers:
            follower.compute_at(c.stage, groups)
    for stage in (c.stage, *followers):
        vectorize_inner(c.of(stage))


def _group_rows(c: Context, axis: Axis, rows: int) -> Axis:
    together = min(GROUP_VECTORS * c.lanes * rows // volume(c.stage.leaves), rows // (2 * c.threads))
    count = c.choose("rows", [count for count in (1, 2, 4, 8) if count <= volume([axis])], together)
    return c.stage.split(axis, count)[0] if count > 1 else axis


def vectorize_inner(c: Context, vector: Axis | None = None, keep: Axis | None = None) -> None:
    """Order and vectorise a stage's loops, apart from `keep`, which stays outermost."""
    stage = c.stage
    if keep is None and vector is None and stage.attachment and c.reducing:
        c.split_at_divisions()
    if keep is None and vector is None and transposes.tile(c) is not None:
        return
    if vector is None and reduces_in_lanes(c):
        along = _contiguous_reduction(c)
        assert along is not None
        _reduce_in_lanes(c, along, [axis for axis in c.spatial[-1:] if axis is not keep])
        return
    vector = _vector_axis(c) if vector is None else vector
    if vector is None or vector is keep:
        return
    if c.reducing and vector.extent.hi > 8 * c.lanes:
        vector = stage.split(vector, 4 * c.lanes)[1]
    c.order(*c.reducing, vector)
    stage.vectorize(vector)


def _reduce_in_lanes(c: Context, along: Axis, rows: list[Axis]) -> None:
    """Several vectors of partial results hide the latency of the combining instruction.

    If they are of several `rows`, those also share the work of combining their lanes, which a short row hardly repays.
    """
    stage, together = c.stage, 1
    if rows and not c.stage.attached_at(rows[0]):
        most = min(c.extent_of(rows[0]), c.cpu.registers // 2)
        counts = [count for count in (1, 2, 4, 8, 16) if count <= max(most, 1)]
        together = c.choose("rows_together", counts, c.lanes if volume(c.reducing) <= SHORT_ROW * c.lanes else 1)
    tile = [stage.split(rows[0], together)[1]] if together > 1 else []
    fitting = min(along.extent.hi // c.lanes, c.cpu.registers // 2 // together)
    options = [count for count in (1, 2, 4, 8) if count == 1 or count <= fitting]
    steps, lanes = stage.split(along, c.choose("partial_vectors", options, 4 // min(together, 4)) * c.lanes)
    c.order(*[axis for axis in c.reducing if axis not in (steps, lanes)], steps, *tile, lanes)
    for axis in tile:
        stage.unroll(axis)
    stage.vectorize(lanes)


def _vector_axis(c: Context) -> Axis | None:
    """The spatial loop along which the output is contiguous or, for a reduction, what it reduces."""
    if c.reducing:
        along = [axis for axis in c.spatial if all(operand.stride(axis) <= 1 for operand in c.operands())]
        return next(reversed(along or c.spatial), None)
    return next(reversed(c.spatial), None)


def _contiguous_reduction(c: Context) -> Axis | None:
    operands = c.operands()
    return next((axis for axis in reversed(c.reducing) if all(o.stride(axis) <= 1 for o in operands)), None)


def reduces_in_lanes(c: Context) -> bool:
    """Whether vectors should run along the reduction. A user's reducer keeps its order, since it may break ties."""
    if c.op.reduction is None or c.op.reduction.combiner.name not in BUILT_IN:
        return False
    along = _contiguous_reduction(c)
    return along is not None and volume([along]) >= c.lanes // 2


def _merge_contiguous(c: Context) -> None:
    """Fuse neighbouring loops that every access walks as one, so that short rows still fill the vectors."""
    # A loop whose value is tested or computed with would come back out of the fused one by a division in every lane.
    used = [node.free for node in nodes.walk(c.op.body) if isinstance(node, Holds | IndexValue)]
    values = c.stage.in_loops()[0]
    pinned = {var for free in used for root in free if root in values for var in values[root].free}
    for axes in (c.spatial, c.reducing):
        while len(axes) > 1:
            *_, outer, inner = axes
            offsets = [access.offset for access in (c.output(), *c.accesses(c.op.reads))]
            strides = [(offset.stride(outer.var), offset.stride(inner.var)) for offset in offsets]
            if pinned & {outer.var, inner.var} or any(
                a is None or b is None or a != b * inner.extent for a, b in strides
            ):
                break
            c.order(*[axis for axis in c.stage.leaves if axis in axes])
            axes = [*axes[:-2], c.stage.fuse(outer, inner)]
