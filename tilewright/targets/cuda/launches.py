"""Cutting a kernel into launches, and turning bound loops into the indices of blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.errors import ScheduleError
from tilewright.targets.cuda.hardware import MAX_BLOCK, MAX_GRID, MAX_THREADS
from tilewright.te import loops, nodes
from tilewright.te.index import ONE, ZERO, Index, Var, as_index, ceil_div, digits_of, maximum, minimum, product, total
from tilewright.te.loops import BLOCKS, GPU_THREADS, THREADS, WARP, Allocate, Block, Buffer, For, Stmt, Store
from tilewright.te.nodes import Storage

SPREAD_THREADS = 64  # In a block, for loops that say only that they are parallel.
MAX_SPREAD_BYTES = 64 << 20  # Of private memory, in all such threads together.


@dataclass(frozen=True)
class Grid:
    """The code of one thread of a launch. An index whose extent is 1 does not occur in it."""

    body: Block
    indices: Mapping[str, Var]
    pipelined: frozenset[Storage] = frozenset()  # Double buffers, whose loop has its waits and barriers.

    @property
    def blocks(self) -> list[Index]:
        """Along each axis. Unlike the threads, they may depend on symbolic sizes."""
        return [self.indices[tag].extent or ZERO for tag in BLOCKS]

    @property
    def block(self) -> tuple[int, int, int]:
        x, y, z = (int(self.indices[tag].hi) + 1 for tag in THREADS)
        return x, y, z

    @property
    def threads(self) -> frozenset[Var]:
        return frozenset(self.indices[tag] for tag in THREADS)


def split_launches(block: Block, scratch: list[Buffer]) -> Iterator[Stmt]:
    """A statement for each launch. The buffers that outlive one are added to `scratch`."""
    for stmt in block:
        if isinstance(stmt, Allocate) and not _is_in_registers(stmt):
            if on_chip := [buffer for buffer in stmt.buffers if buffer.scope not in ("global", "local")]:
                raise ScheduleError(
                    f'{on_chip[0].name} has the scope "{on_chip[0].scope}", but is not computed inside a block.\n'
                    '  On a GPU, give it the scope "shared", and compute it at a loop inside those bound to blockIdx.'
                )
            scratch += stmt.buffers
            yield from split_launches(stmt.body, scratch)
        else:
            yield stmt


def _is_in_registers(allocation: Allocate) -> bool:
    """Whether it belongs to a statement that a lone thread runs, or a lone warp on the tensor cores."""
    local = all(buffer.scope == "local" for buffer in allocation.buffers)
    return local and (not is_scheduled(allocation) or allocation.buffers[0] in tensor_core_sums(allocation.body))


def allocated(block: Block) -> list[Buffer]:
    return [buffer for stmt in loops.statements(block) if isinstance(stmt, Allocate) for buffer in stmt.buffers]


def tensor_core_sums(block: Block) -> list[Storage]:
    updates = [stmt for stmt in loops.statements(block) if isinstance(stmt, For) and stmt.kind == "tensorized"]
    return list({s.targets[0].source: None for s in loops.statements(tuple(updates)) if isinstance(s, Store)})


def _bound_loops(block: Block) -> list[For]:
    return [stmt for stmt in loops.statements(block) if isinstance(stmt, For) and stmt.kind in GPU_THREADS]


def to_grid(stmt: Stmt) -> Grid:
    """For a statement that `is_scheduled`."""
    tensorized = bool(tensor_core_sums((stmt,)))
    extents = {"threadIdx.x": as_index(WARP)} if tensorized else {}
    for loop in _bound_loops((stmt,)):
        if loop.stop.value is None and not (loop.kind in BLOCKS and _is_known_at_launch(loop.stop)):
            raise ScheduleError(f"{loop.var.name} has {loop.stop} iterations, and {loop.kind} needs a fixed number")
        if loop.kind != "vthread":
            extents[loop.kind] = maximum(extents.get(loop.kind, loop.stop), loop.stop)
    extents = dict.fromkeys((*BLOCKS, *THREADS), ONE) | extents
    if tensorized and extents["threadIdx.x"] != WARP:
        raise ScheduleError(
            f"the tensor cores need threadIdx.x for the {WARP} lanes of a warp; bind warps to threadIdx.y"
        )
    _check_limits({tag: extent.value or 1 for tag, extent in extents.items()})
    indices = {tag: Var(tag, extent) for tag, extent in extents.items()}
    return Grid(_longest_first(_bind((stmt,), indices), indices["blockIdx.x"]), indices)


def _is_known_at_launch(size: Index) -> bool:
    return not size.opaque and all(var.is_size for var in size.free)


def _longest_first(body: Block, block: Var) -> Block:
    """Blocks start in order. If a loop grows with the block, as under a causal mask, the last would finish alone."""
    trips = total(x.stop - x.start for x in loops.statements(body) if isinstance(x, For))
    end = (block.extent or ONE) - 1
    first, last = (trips.substitute({block: n}) for n in (ZERO, end))
    if not _is_known_at_launch(first + last) or last.typical <= first.typical:
        return body
    return loops.map_all_nodes(body, lambda roots: nodes.substitute(roots, {block: end - block}))


def _check_limits(extents: Mapping[str, int]) -> None:
    for tag, limit in zip((*BLOCKS, *THREADS), (*MAX_GRID, *MAX_BLOCK)):
        if extents[tag] > limit:
            raise ScheduleError(f"{extents[tag]:,} iterations are bound to {tag}, and its limit is {limit:,}")
    if (count := math.prod(extents[tag] for tag in THREADS)) > MAX_THREADS:
        shape = " x ".join(str(extents[tag]) for tag in THREADS)
        raise ScheduleError(f"a block of {shape} has {count:,} threads, and the limit is {MAX_THREADS:,}")


def _bind(block: Block, indices: Mapping[str, Var]) -> Block:
    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate):
            _check_owners(stmt)
        if not isinstance(stmt, For) or stmt.kind not in indices:
            return loops.map_blocks(stmt, lambda inner: _bind(inner, indices))
        index, body = as_index(indices[stmt.kind]), _bind(stmt.body, indices)
        if stmt.stop == 1:
            return body
        body = loops.map_all_nodes(body, lambda roots: nodes.substitute(roots, {stmt.var: index}))
        return loops.branch(nodes.holds(stmt.stop - 1 - index), body)

    return loops.join(map(visit, block))


def _check_owners(allocation: Allocate) -> None:
    """Inside a launch, only shared memory is seen by more than the one thread, and nothing by more than one block."""
    if not (bound := [loop for loop in _bound_loops(allocation.body) if loop.kind != "vthread"]):
        return
    statements = list(loops.statements(allocation.body))
    accesses = nodes.loads(node for stmt in statements for node in loops.expressions(stmt))
    for target in (target for stmt in statements if isinstance(stmt, Store) for target in stmt.targets):
        buffer = target.source
        if not isinstance(buffer, Buffer) or buffer not in allocation.buffers:
            continue
        kept_apart = all(access is target for access in accesses if access.source is buffer)
        for loop in bound:
            if loop.var in target.free and not (kept_apart or (loop.kind in THREADS and buffer.scope == "shared")):
                raise ScheduleError(
                    f"{buffer.name} is computed in parts along {loop.kind}, but is read as a whole.\n"
                    '  Give it the scope "shared" and bind it to threads only, or compute it at the root.'
                )


def spread(stmt: Stmt) -> Grid:
    """Hand-written loops, and schedules for a CPU. Their outer parallel loops are dealt out to threads."""
    nest: list[For] = []
    body: Block = (stmt,)
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.start == 0 and _is_known_at_launch(loop.stop):
        if loop.kind not in ("parallel", "vectorized") and not _is_independent(loop):
            break
        nest.append(loop)
        body = loop.body
    count = product(maximum(loop.stop, ZERO) for loop in nest)
    private = sum(buffer.nbytes.typical for buffer in allocated(body))
    threads = as_index(SPREAD_THREADS if count.value is None else max(min(count.value, SPREAD_THREADS), 1))
    most = min(max(MAX_SPREAD_BYTES // max(private * SPREAD_THREADS, 1), 1), MAX_GRID[0])
    blocks = minimum(ceil_div(count, threads), as_index(most))
    extents: dict[str, Index | int] = {"blockIdx.x": blocks, "threadIdx.x": threads}
    indices = {tag: Var(tag, extents.get(tag, 1)) for tag in (*BLOCKS, *THREADS)}
    turn = Var("turn", ceil_div(count, blocks * threads))
    number = (ZERO + turn) * blocks * threads + threads * indices["blockIdx.x"] + indices["threadIdx.x"]
    values = dict(zip([loop.var for loop in nest], digits_of(number, [loop.stop for loop in nest])))
    body = loops.map_all_nodes(body, lambda roots: nodes.substitute(roots, values))
    return Grid(loops.loop(turn, loops.branch(nodes.holds(count - 1 - number), body)), indices)


def _is_independent(loop: For) -> bool:
    """Whether it only fills or copies, and each iteration writes a place of its own."""
    statements = list(loops.statements((loop,)))
    match [each for each in statements if not isinstance(each, For)]:
        case [Store([target], [value])] if all(target.source not in x.reads for x in (value, *target.children)):
            is_fixed = all(_is_known_at_launch(x.stop) for x in statements if isinstance(x, For))
            return is_fixed and any(_is_known_at_launch(index - loop.var) for index in target.indices)
    return False


def with_single_writers(grid: Grid) -> Grid:
    """Where the threads along an axis would all write one element of memory that they share, only the first does."""
    private = {buffer for buffer in allocated(grid.body) if buffer.scope != "shared"}

    def visit(stmt: Stmt) -> Block:
        if not isinstance(stmt, Store):
            return loops.map_blocks(stmt, lambda inner: loops.join(map(visit, inner)))
        target = stmt.targets[0]
        if target.source in private:
            return (stmt,)
        idle = [grid.indices[tag] for tag in THREADS if grid.indices[tag] not in target.free]
        return loops.branch(nodes.all_of(nodes.holds(ZERO - var) for var in idle), (stmt,))

    return replace(grid, body=loops.join(map(visit, grid.body)))


def is_scheduled(stmt: Stmt) -> bool:
    """Whether it says itself which threads do what, or which memory they share."""
    kinds = {each.kind for each in loops.statements((stmt,)) if isinstance(each, For)}
    return bool(kinds & {*GPU_THREADS, "tensorized"}) or any(each.scope == "shared" for each in allocated((stmt,)))
