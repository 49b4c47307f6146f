"""The last pass before code generation. A GPU has vectors only for moving memory, and no masks.

So a vector loop keeps its lanes only where all of them take the same branches, and is unrolled otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright import dtypes
from tilewright.targets.cuda.hardware import VECTOR_BYTES
from tilewright.targets.cuda.swizzles import panel_of
from tilewright.targets.llvm_ir.expressions import stays_inside
from tilewright.targets.llvm_ir.unrolling import Expander
from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var
from tilewright.te.loops import Block, For, If, Store
from tilewright.te.nodes import Call, Holds, Load, Node

MAX_UNROLLED_LANES = 64


class GpuExpander(Expander):
    def loop(self, loop: For, values: Mapping[Var, Index]) -> Block | None:
        count = (loop.stop - loop.start).value
        if loop.kind != "vectorized" or count is None or count > MAX_UNROLLED_LANES:
            return None
        statements = list(loops.statements(loop.body))
        reads = nodes.loads(node for stmt in statements for node in loops.expressions(stmt))
        width = math.gcd(count, VECTOR_BYTES // min((dtypes.itemsize(read.dtype) for read in reads), default=4))
        while width > 1 and all(isinstance(stmt, Store | If) for stmt in statements):
            lane = self.lane(width)
            parts = [self.block(loop.body, {**values, loop.var: loop.start + n + lane}) for n in range(0, count, width)]
            parts = [_same_for_all(part, lane) for part in parts]
            if all(_takes_one_path(part, lane) for part in parts):
                return loops.join(loops.loop(lane, part, "vectorized") for part in parts)
            width //= 2
        return self.unrolled(loop, values, count)


def _same_for_all(block: Block, lane: Var) -> Block:
    """`x >= 0` is `x // width >= 0`, in which the lane vanishes if a vector cannot straddle the edge."""

    def rule(node: Node) -> Node:
        whole = node.index // (int(lane.hi) + 1) if isinstance(node, Holds) and lane in node.free else None
        return node if whole is None or lane in whole.free else nodes.holds(whole)

    return loops.map_all_nodes(block, lambda roots: nodes.rewrite(roots, rule))


def _takes_one_path(block: Block, lane: Var) -> bool:
    for stmt in loops.statements(block):
        if isinstance(stmt, If) and lane in stmt.condition.free:
            return False
        for node in nodes.walk(loops.expressions(stmt)):
            match node:
                case Call("require" | "shuffle"):
                    return False
                case Load() if node.children:
                    return False
                case Load(buffer, (offset,)) if lane in node.free and panel_of(buffer):
                    # Only a piece of a swizzled tile lies together.
                    piece = VECTOR_BYTES // dtypes.itemsize(node.dtype)
                    if offset.stride(lane) != 1 or lane in (offset // piece).free:
                        return False
                case Call("select" | "and" | "or", (condition, *sides)) if lane in condition.free:
                    if not all(map(stays_inside, nodes.loads(sides))):
                        return False
    return True
