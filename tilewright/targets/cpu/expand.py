"""The last pass before code generation: flatten indices, unroll loops, and cut vector loops to the machine's width.

Afterwards a load has one index, its offset, and a vectorised loop is one vector operation on plain statements.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from tilewright import dtypes
from tilewright.targets.cpu.interleaving import TOGETHER, interleave, is_long_chain
from tilewright.targets.cpu.transposes import transpose_tiles
from tilewright.targets.llvm_ir.unrolling import Expander
from tilewright.te import loops, nodes
from tilewright.te.index import (
    OPERATIONS,
    ZERO,
    Atom,
    Compound,
    Index,
    Var,
    as_index,
    ceil_div,
    maximum,
    product,
    total,
)
from tilewright.te.loops import Block, For, If, Store
from tilewright.te.nodes import Load, Node

MAX_UNROLLED_VECTORS = 4  # A longer vector loop stays a loop, unless it holds accumulators.
MAX_ACCUMULATOR_VECTORS = 32


def expand(block: Block, vector_bytes: int) -> Block:
    return interleave(_Expander(vector_bytes).expand(transpose_tiles(block, vector_bytes)))


def _runs_whole(loop: For) -> bool:
    return loop.start == 0 and loop.stop == loop.var.extent


def _clamps(body: Block) -> list[Compound]:
    everything = [node for stmt in loops.statements(body) for node in loops.expressions(stmt)]
    atoms = (atom for read in nodes.loads(everything) for atom in read.indices[0].atoms())
    return [x for x in dict.fromkeys(atoms) if isinstance(x, Compound) and x.op in ("min", "max")]


def _inside_first(body: Block, lane: Var) -> Block:
    """Indices that are clamped to an edge are read lane by lane. Most vectors are near none, and get plain loads."""
    clamps = [clamp for clamp in _clamps(body) if lane in clamp.free]
    if not clamps or any(clamp.opaque for clamp in clamps):
        return body
    slacks: list[Index] = []

    def unclamped(atom: Atom) -> Index:
        if not isinstance(atom, Compound) or lane not in atom.free:
            return as_index(atom)
        left, right = plain(atom.left), plain(atom.right)
        moving, edge = (left, right) if lane in left.free else (right, left)
        if atom.op not in ("min", "max") or lane in edge.free or moving.stride(lane) != 1:
            return OPERATIONS[atom.op](left, right)
        slacks.append(moving - lane - edge if atom.op == "max" else edge - moving + lane - int(lane.hi))
        return moving

    def plain(index: Index) -> Index:
        return total(product(map(unclamped, term)) * scale for term, scale in index.terms.items()) + index.const

    def read(node: Node) -> Node:
        return nodes.load(node.source, map(plain, node.indices)) if isinstance(node, Load) else node

    inside = loops.map_all_nodes(body, lambda roots: nodes.rewrite(roots, read))
    return loops.branch(nodes.all_of(map(nodes.holds, dict.fromkeys(slacks))), inside, body) if slacks else body


class _Expander(Expander):
    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        super().__init__()
        self._has_clamps = cache(lambda body: bool(_clamps(body)))
        self._vector_shapes: dict[Block, tuple[int, int] | None] = {}

    def loop(self, loop: For, values: Mapping[Var, Index]) -> Block | None:
        if loop.kind == "vectorized" and (shape := self.vector_shape(loop)):
            return self.vectors(loop, values, *shape)
        return self.parallel(loop, values) if loop.kind in ("parallel", "core") else None

    def parallel(self, loop: For, values: Mapping[Var, Index]) -> Block:
        """Directly nested parallel loops become one, so that a short outer loop leaves no thread idle."""
        nest = [loop]
        while isinstance(inner := nest[-1].body[0], For) and len(nest[-1].body) == 1 and inner.kind == "parallel":
            if not (_runs_whole(loop) and _runs_whole(inner)):
                break
            nest.append(inner)
        if len(nest) == 1:
            return loops.map_blocks(replace(loop, kind="parallel"), lambda body: self.block(body, values))
        # Two loops that are empty because they stop below zero must not make one that is not.
        fused = Var(loop.var.name, product(maximum(each.stop, ZERO) for each in nest))
        rest, digits = as_index(fused), dict(values)
        for each in reversed(nest):
            rest, digits[each.var] = rest // each.stop, rest % each.stop
        return loops.loop(fused, self.block(nest[-1].body, digits), "parallel")

    def vector_shape(self, loop: For) -> tuple[int, int] | None:
        """The lanes of a vector for this loop, and how many vectors to unroll. None if it cannot be vectorised."""
        if (body := loop.body) not in self._vector_shapes:
            statements = list(loops.statements(body))
            everything = list(nodes.walk(node for stmt in statements for node in loops.expressions(stmt)))
            # Wider dtypes take several registers. Narrower ones are mostly widened to 32 bits for arithmetic.
            in_lanes = [
                n for n in everything if dtypes.is_float(n.dtype) or (isinstance(n, Load) and loop.var in n.free)
            ]
            sizes = [dtypes.itemsize(n.dtype) for n in in_lanes]
            accumulates = any(isinstance(n, Load) and getattr(n.source, "scope", "") == "local" for n in everything)
            shape = (
                self.vector_bytes // max(4, *sizes, 0),
                MAX_ACCUMULATOR_VECTORS if accumulates else MAX_UNROLLED_VECTORS,
            )
            self._vector_shapes[body] = shape if all(isinstance(stmt, Store | If) for stmt in statements) else None
        return self._vector_shapes[body]

    def vectors(self, loop: For, values: Mapping[Var, Index], width: int, most_unrolled: int) -> Block:
        length = loop.stop - loop.start

        def vector(first: Index, lanes: int, masked: bool = False) -> Block:
            lane = self.lane(lanes)
            body = self.block(loop.body, {**values, loop.var: first + loop.start + lane})
            body = _inside_first(body, lane) if self._has_clamps(loop.body) else body
            return loops.loop(
                lane, loops.branch(nodes.holds(length - 1 - first - lane), body) if masked else body, "vectorized"
            )

        def in_steps(first: Index, steps: Index, together: int) -> Block:
            def step(at: Index) -> Block:
                return loops.join(vector((first + at * together + n) * width, width) for n in range(together))

            if steps.value is not None and steps.const * together <= most_unrolled:
                return loops.join(step(as_index(n)) for n in range(steps.const))
            assert loop.var.extent is not None
            chunk = Var(loop.var.name, TOGETHER if first != 0 else ceil_div(loop.var.extent, width * together) + 1)
            return (For(chunk, steps, step(as_index(chunk))),)

        whole, together = length // width, TOGETHER if is_long_chain(loop.body) else 1
        block = in_steps(ZERO, whole // together, together)
        block += in_steps(whole // together * together, maximum(whole, ZERO) % together, 1)
        # One masked vector does better than the pieces that an odd number of lanes would be cut into.
        masks = (
            self.vector_bytes == 64 and most_unrolled == MAX_UNROLLED_VECTORS and (length.const % width).bit_count() > 1
        )
        if length.value is not None and not (masks and length.const > 0):
            return block + (vector(whole * width, length.const % width) if length.const > 0 else ())
        some_left = nodes.all_of([nodes.holds(length), nodes.holds(length % width - 1)])
        return block + loops.branch(some_left, vector(whole * width, width, masked=True))
