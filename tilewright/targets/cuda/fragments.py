"""Tensorized loops as `mma.sync`. The lanes of a warp hold each matrix between them, in fragments.

With `g = lane // 4` and `t = lane % 4`, and counting the steps in 32-bit words, the PTX manual's layouts are:

    left, 16 by 8 words:    register `r` is row `g + 8 * (r % 2)`, word `t + 4 * (r // 2)`
    right, 8 words by 8:    register `r` is column `g`, word `t + 4 * r`
    sums, 16 by 8:          register `r` is row `g + 8 * (r // 2)`, column `2 * t + r % 2`

The other loops over the accumulators, which start them and apply the epilogue, are shared out in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.launches import Grid, allocated, tensor_core_sums
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, If, LoopKind, Native, Stmt, Store
from tilewright.te.nodes import Call, Load, Node, Storage

Place = Callable[[Index, Index], Load]  # The element of a factor at a row or column, and a step.


def use_tensor_cores(grid: Grid) -> Grid:
    body = grid.body
    _check_tiles(body)
    private = {buffer for buffer in allocated(body) if buffer.scope != "shared"}
    for buffer in tensor_core_sums(body):
        assert isinstance(buffer, Buffer)
        body = _Warp(buffer, as_index(grid.indices["threadIdx.x"]), private, _totals_of(buffer, body)).block(body)
    return replace(grid, body=body)


def _totals_of(sums: Buffer, block: Block) -> tuple[Buffer, ...]:
    """A sum in blocks allocates its totals right inside its accumulators, and around the loops that update those."""
    for stmt in loops.statements(block):
        if isinstance(stmt, Allocate) and sums in stmt.buffers:
            inner = [each for each in stmt.body if isinstance(each, Allocate) and sums in tensor_core_sums(each.body)]
            return tuple(buffer for each in inner for buffer in each.buffers if buffer.scope == "local")
    return ()


def _check_tiles(block: Block) -> None:
    """Another target's instruction leaves tensorized loops too."""
    tiles = [stmt for stmt in loops.statements(block) if isinstance(stmt, For) and stmt.kind == "tensorized"]
    for update in (stmt for stmt in loops.statements(tuple(tiles)) if isinstance(stmt, Store)):
        sums, factor = update.targets[0], _factors(update)[0]
        own = [tile.var for tile in tiles if update in loops.statements(tile.body)]
        spatial = [int(var.hi) + 1 for var in own if var in sums.free]
        steps = [(int(var.hi) + 1) * dtypes.itemsize(factor.dtype) for var in own if var not in sums.free]
        if (len(spatial), len(steps)) != (2, 1) or spatial[0] % 16 or spatial[1] % 8 or steps[0] % 32:
            raise ScheduleError("a GPU cannot run an intrinsic of the NPU; its own is tw.intrinsics.mma")


def _nest(variables: Sequence[Var], body: Block, innermost: LoopKind = "unrolled") -> Block:
    for var in reversed(variables):
        body = loops.loop(var, body, innermost if var is variables[-1] else "unrolled")
    return body


class _Warp:
    def __init__(self, sums: Buffer, lane: Index, private: Collection[Buffer], companions: Iterable[Buffer]) -> None:
        self.sums, self.lane, self.private = sums, lane, private
        *outer, self.rows, self.columns = sums.dims
        dims = *outer, self.rows // 16, self.columns // 8, as_index(4)
        self.fragments: dict[Storage, Buffer] = {
            each: Buffer(each.name, each.dtype, dims, "local") for each in (sums, *companions)
        }

    def block(self, block: Block) -> Block:
        return loops.join(map(self._statement, block))

    def _statement(self, stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate):
            stmt = replace(stmt, buffers=tuple(self.fragments.get(each, each) for each in stmt.buffers))
        reads = [read for each in loops.statements((stmt,)) for read in nodes.loads(loops.expressions(each))]
        access = next((read for read in reads if read.source in self.fragments), None)
        if access is None or not isinstance(stmt, For):
            return loops.map_blocks(stmt, self.block)
        if stmt.kind != "tensorized" and as_index(stmt.var) not in access.indices[-2:]:
            return loops.map_blocks(stmt, self.block)
        if any(self.lane.free & read.free for read in reads):
            raise ScheduleError("the tensor cores need threadIdx.x for the lanes of a warp; bind warps to threadIdx.y")
        return self._product(stmt, access) if stmt.kind == "tensorized" else self._sweep(stmt, access)

    def _check_sweep(self, stmt: Stmt, access: Load) -> None:
        """Each lane has only its part of the sums, so they must go straight to where all lanes see them."""
        if isinstance(stmt, Allocate):
            raise ScheduleError(f"warps cannot combine their {self.sums.name}; split the sum with s.rfactor")
        if not isinstance(stmt, Store) or (target := stmt.targets[0]).source in self.fragments:
            return
        if target in nodes.loads(stmt.values):
            raise ScheduleError(
                f"{self.sums.name} must stay in a warp's registers for the whole sum.\n"
                "  Unroll the other loops inside the reduction's, or move them outside."
            )
        if target.source in self.private:
            raise ScheduleError(
                f"{target.source.name} is a thread's own, but a warp computes it.\n"
                '  Give it the scope "shared", or store it directly: the sums are in registers anyway.'
            )

    def _sweep(self, nest: For, access: Load) -> Block:
        i, j = (next(iter(index.free)) for index in access.indices[-2:])
        m, n, half, pair = Var("m", self.rows // 16), Var("n", self.columns // 8), Var("half", 2), Var("pair", 2)

        def own(node: Node) -> Node:
            if not (isinstance(node, Load) and node.source in self.fragments):
                return node
            at = *node.indices[:-2], as_index(m), as_index(n), as_index(half) * 2 + pair
            return nodes.load(self.fragments[node.source], at)

        def inside(stmt: Stmt) -> Block:
            if isinstance(stmt, For) and stmt.var in (i, j):
                within = nodes.all_of(map(nodes.holds, (as_index(stmt.var) - stmt.start, stmt.stop - 1 - stmt.var)))
                return loops.branch(within, loops.join(map(inside, stmt.body)))
            self._check_sweep(stmt, access)
            return loops.map_blocks(stmt, lambda inner: loops.join(map(inside, inner)))

        body = loops.map_all_nodes(inside(nest), lambda roots: nodes.rewrite(roots, own))
        row, column = as_index(m) * 16 + as_index(half) * 8 + self.lane // 4, as_index(n) * 8 + self.lane % 4 * 2 + pair
        body = loops.map_all_nodes(body, lambda roots: nodes.substitute(roots, {i: row, j: column}))
        return _nest([m, half, n, pair], body, "vectorized")

    def _product(self, nest: For, access: Load) -> Block:
        statements = list(loops.statements((nest,)))
        if any(isinstance(stmt, If) or _is_peeled(stmt) for stmt in statements):
            raise ScheduleError(
                f"the tile of {self.sums.name} may be cut short, and the tensor cores take only whole ones.\n"
                '  Pad the factors with s.implicit_gemm, and split with tail="pad".'
            )
        i, j = (next(iter(index.free)) for index in access.indices[-2:])
        [k] = [stmt.var for stmt in statements if isinstance(stmt, For) and stmt.var not in (i, j)]
        left, right = sorted(_factors(statements[-1]), key=lambda read: (j in read.free, i not in read.free))
        per_word = 4 // dtypes.itemsize(left.dtype)
        step, m, n = (
            Var("step", (int(k.hi) + 1) // (8 * per_word)),
            Var("m", self.rows // 16),
            Var("n", self.columns // 8),
        )
        a = Buffer("left", left.dtype, (self.rows // 16, as_index(4), as_index(per_word)), "local")
        b = Buffer("right", right.dtype, (self.columns // 8, as_index(2), as_index(per_word)), "local")

        def place(read: Load, var: Var) -> Place:
            def at(position: Index, depth: Index) -> Load:
                return nodes.loads([read.substitute({var: position, k: as_index(step) * 8 * per_word + depth})])[-1]

            return at

        # Each register is one matrix of 8 by 4 words: its first row or column, and its first word.
        body = self._load(a, left, i, k, place(left, i), lambda r: (r // 4 * 16 + r % 2 * 8, r % 4 // 2 * 4))
        body += self._load(b, right, j, k, place(right, j), lambda r: (r // 2 * 8, r % 2 * 4))
        addresses = [
            nodes.load(self.fragments[self.sums], [*access.indices[:-2], as_index(m), as_index(n), ZERO]),
            *(nodes.load(buffer, [as_index(var), ZERO, ZERO]) for buffer, var in ((a, m), (b, n))),
        ]
        return _nest([step], (Allocate((a, b), body + _nest([m, n], (Native("mma", "", tuple(addresses)),))),))

    def _load(
        self, to: Buffer, read: Load, side: Var, k: Var, at: Place, corner: Callable[[Index], tuple[Index, Index]]
    ) -> Block:
        count, per_word, lane = (to.dims[0] * to.dims[1]).const, to.dims[2].const, self.lane

        def register(number: Index, part: Index = ZERO) -> Load:
            return nodes.load(to, [number // to.dims[1], number % to.dims[1], part])

        if (transposed := _is_transposed(read, side, k)) is None:
            number, part = Var("register", count), Var("part", per_word)
            first, word = corner(as_index(number))
            value: Node = at(first + lane // 4, (word + lane % 4) * per_word + part)
            return _nest([number, part], (loops.store(register(as_index(number), as_index(part)), value),))
        # Each lane gives the address of one row of 16 bytes, and each 8 lanes one matrix.
        width = 4 if count % 4 == 0 else 2
        group = Var("group", count // width)
        first, word = corner(as_index(group) * width + lane // 8 % width)
        row = at(first, word * per_word + lane % 8) if transposed else at(first + lane % 8, word * per_word)
        name = f"ldmatrix.x{width}" + ".trans" * transposed
        return _nest([group], (Native(name, "", (register(as_index(group) * width), row)),))


def _is_peeled(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.stop - stmt.start != stmt.var.extent


def _factors(update: Stmt) -> list[Load]:
    match update:
        case Store(_, [Call("fma", (a, b, _)) | Call("add", (_, Call("mul", (a, b))))]):
            return [nodes.loads([factor])[-1] for factor in (a, b)]
    raise AssertionError(update)


def _is_transposed(read: Load, side: Var, k: Var) -> bool | None:
    """Whether `ldmatrix` must transpose the factor, or None if it cannot load it."""
    offset, size = loops.offset(read), dtypes.itemsize(read.dtype)
    for along in (k, side) if size == 2 and not offset.opaque else (k,):
        rest = (offset - along) * size
        aligned = rest.step % VECTOR_BYTES == 0 == rest.const % VECTOR_BYTES
        if getattr(read.source, "scope", "") == "shared" and offset.stride(along) == 1 and aligned:
            return along is side
    return None
