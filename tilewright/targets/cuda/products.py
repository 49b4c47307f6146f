"""Tensorized loops as `mma.sync`, which one warp runs on factors in its registers.

With `g = lane // 4` and `t = lane % 4`, and counting the steps in 32-bit words, the PTX manual's layouts are:

    left, 16 by 8 words:    register `r` is row `g + 8 * (r % 2)`, word `t + 4 * (r // 2)`
    right, 8 words by 8:    register `r` is column `g`, word `t + 4 * r`
    sums, 16 by 8:          register `r` is row `g + 8 * (r // 2)`, column `2 * t + r % 2`

So two pieces of sums, rounded to 16 bits, are a left factor as they lie, or two right ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.te import loops, nodes
from tilewright.te.index import ZERO, Index, Var, as_index
from tilewright.te.loops import Allocate, Block, Buffer, For, If, Native, Stmt, Store
from tilewright.te.nodes import Call, Load, Storage

STEP_BYTES = 32  # Of a row of a factor, that one instruction takes.

Fragments: TypeAlias = Mapping[Storage, Buffer]  # For each buffer that is spread over the lanes, a lane's part.
Corner: TypeAlias = Callable[[Index], tuple[Index, Index]]  # A register's first row or column, and its first word.


class Product(NamedTuple):
    """`sums[i, j] += left[i, k] * right[k, j]`, where the factors may lie in any way."""

    sums: Load
    left: Load
    right: Load
    i: Var
    j: Var
    k: Var

    @property
    def rows(self) -> int:
        return int(self.i.hi) + 1

    @property
    def columns(self) -> int:
        return int(self.j.hi) + 1

    @property
    def depth(self) -> int:
        """The steps of one instruction."""
        return STEP_BYTES // dtypes.itemsize(self.left.dtype)

    def piece_of_sums(self, fragments: Fragments, m: Index, n: Index) -> Load:
        return nodes.load(fragments[self.sums.source], [*self.sums.indices[:-2], m, n, ZERO, ZERO])


def find_product(nest: Stmt) -> Product:
    *outer, update = loops.statements((nest,))
    match update:
        case Store([sums], [Call("fma", (a, b, _)) | Call("add", (_, Call("mul", (a, b))))]):
            factors = [nodes.loads([factor])[-1] for factor in (a, b)]
        case _:
            raise AssertionError(update)
    variables = [stmt.var for stmt in outer if isinstance(stmt, For)]
    spatial = [var for index in sums.indices for var in variables if var in index.free]
    steps = [var for var in variables if var not in spatial]
    sizes = [int(var.hi) + 1 for var in (*spatial, *steps)]
    itemsize = dtypes.itemsize(factors[0].dtype)
    if (len(spatial), len(steps)) != (2, 1) or sizes[0] % 16 or sizes[1] % 8 or sizes[2] * itemsize % STEP_BYTES:
        raise ScheduleError("a GPU cannot run an intrinsic of the NPU; its own is tw.intrinsics.mma")
    if any(isinstance(x, If) or (isinstance(x, For) and x.stop - x.start != x.var.extent) for x in outer):
        raise ScheduleError(
            f"the tile of {sums.source.name} may be cut short, and the tensor cores take only whole ones.\n"
            '  Pad the factors with s.implicit_gemm, and split with tail="pad".'
        )
    i, j = spatial
    left, right = sorted(factors, key=lambda read: (j in read.free, i not in read.free))
    return Product(sums, left, right, i, j, steps[0])


def unrolled(variables: Sequence[Var], body: Block) -> Block:
    for var in reversed(variables):
        body = loops.loop(var, body, "unrolled")
    return body


def on_one_warp(p: Product, lane: Index, fragments: Fragments) -> Block:
    step, m, n = Var("step", (int(p.k.hi) + 1) // p.depth), Var("m", p.rows // 16), Var("n", p.columns // 8)
    a = Buffer("left", p.left.dtype, [as_index(x) for x in (1, p.rows // 16, 4, p.depth // 8)], "local")
    b = Buffer("right", p.right.dtype, [as_index(x) for x in (1, p.columns // 8, 2, p.depth // 8)], "local")
    body = load_left(p, a, ZERO, as_index(step), lane, fragments)
    body += _load(b, ZERO, p.right, p.j, p.k, as_index(step), lane, fragments, lambda r: (r // 2 * 8, r % 2 * 4))
    factors = (nodes.load(buffer, [ZERO, as_index(var), ZERO, ZERO]) for buffer, var in ((a, m), (b, n)))
    product = Native("mma", "", (p.piece_of_sums(fragments, as_index(m), as_index(n)), *factors))
    return unrolled([step], (Allocate((a, b), body + unrolled([m, n], (product,))),))


def load_left(p: Product, to: Buffer, slot: Index, step: Index, lane: Index, fragments: Fragments) -> Block:
    """Fills `to[slot]`, which has the registers of each 16 rows, for one instruction's steps."""
    return _load(to, slot, p.left, p.i, p.k, step, lane, fragments, lambda r: (r // 4 * 16 + r % 2 * 8, r % 4 // 2 * 4))


def _load(
    to: Buffer,
    slot: Index,
    read: Load,
    side: Var,
    k: Var,
    step: Index,
    lane: Index,
    fragments: Fragments,
    corner: Corner,
) -> Block:
    """Each register is one matrix of 8 by 4 words."""
    _, pieces, per_piece, per_word = (dim.const for dim in to.dims)

    def at(position: Index, depth: Index) -> Load:
        return nodes.loads([read.substitute({side: position, k: step * 8 * per_word + depth})])[-1]

    def register(number: Index, part: Index = ZERO) -> Load:
        return nodes.load(to, [slot, number // per_piece, number % per_piece, part])

    number, part = Var("register", pieces * per_piece), Var("part", per_word)
    first, word = corner(as_index(number))
    if read.source in fragments:
        own = [*read.indices[:-2], first // 16, step * 2 + word // 4, first // 8 % 2, as_index(part)]
        copy = loops.store(register(as_index(number), as_index(part)), nodes.load(fragments[read.source], own))
        return unrolled([number], loops.loop(part, (copy,), "vectorized"))
    if (transposed := _is_transposed(read, side, k)) is None:
        value = at(first + lane // 4, (word + lane % 4) * per_word + part)
        return unrolled([number, part], (loops.store(register(as_index(number), as_index(part)), value),))
    # Each lane gives the address of one row of 16 bytes, and each 8 lanes one matrix.
    width = 4 if pieces * per_piece % 4 == 0 else 2
    group = Var("group", pieces * per_piece // width)
    first, word = corner(as_index(group) * width + lane // 8 % width)
    row = at(first, word * per_word + lane % 8) if transposed else at(first + lane % 8, word * per_word)
    name = f"ldmatrix.x{width}" + ".trans" * transposed
    return unrolled([group], (Native(name, "", (register(as_index(group) * width), row)),))


def _is_transposed(read: Load, side: Var, k: Var) -> bool | None:
    """Whether `ldmatrix` must transpose the factor, or None if it cannot load it."""
    offset, size = loops.offset(read), dtypes.itemsize(read.dtype)
    for along in (k, side) if size == 2 and not offset.opaque else (k,):
        rest = (offset - along) * size
        aligned = rest.step % VECTOR_BYTES == 0 == rest.const % VECTOR_BYTES
        if getattr(read.source, "scope", "") == "shared" and offset.stride(along) == 1 and aligned:
            return along is side
    return None
