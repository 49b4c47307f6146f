"""Flattening indices to offsets, and unrolling loops. A target adds what it makes of its other kinds of loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from tilewright.te import loops, nodes
from tilewright.te.index import Index, Var
from tilewright.te.loops import Block, For, If, Stmt
from tilewright.te.nodes import Load, Node


class Expander(ABC):
    def __init__(self) -> None:
        # Unrolled copies share their lane variable, so a load that they share is one node, and is issued once.
        self.lane = cache(lambda width: Var("lane", width))
        self._substituted: dict[tuple[object, ...], Node] = {}

    @abstractmethod
    def loop(self, loop: For, values: Mapping[Var, Index]) -> Block | None:
        """What a loop that is not unrolled becomes, or None for a serial loop."""

    def expand(self, block: Block) -> Block:
        return self.block(loops.map_all_nodes(block, _flatten), {})

    def substitute(self, node: Node, values: Mapping[Var, Index]) -> Node:
        """Most parts of a statement are the same in many of its unrolled copies, and are worked out once."""
        if node.free.isdisjoint(values):
            return node
        key = (node, *map(values.get, node.free))
        if key not in self._substituted:
            self._substituted[key] = nodes.rebuild(
                node, lambda child: self.substitute(child, values), lambda index: index.substitute(values)
            )
        return self._substituted[key]

    def block(self, block: Block, values: Mapping[Var, Index]) -> Block:
        return loops.join(self.statement(stmt, values) for stmt in block)

    def statement(self, stmt: Stmt, values: Mapping[Var, Index]) -> Block:
        if not isinstance(stmt, For) or stmt.start.terms or stmt.stop.terms:
            stmt = loops.map_nodes(stmt, lambda roots: [self.substitute(root, values) for root in roots])
        if isinstance(stmt, If) and isinstance(stmt.condition, nodes.Const):
            return self.block(stmt.then if stmt.condition.value else stmt.otherwise, values)
        if isinstance(stmt, For):
            count = (stmt.stop - stmt.start).value
            if count is not None and (stmt.kind == "unrolled" or count <= 1):
                return self.unrolled(stmt, values, count)
            if (special := self.loop(stmt, values)) is not None:
                return special
            stmt = replace(stmt, kind="serial")
        return loops.map_blocks(stmt, lambda inner: self.block(inner, values))

    def unrolled(self, loop: For, values: Mapping[Var, Index], count: int) -> Block:
        return loops.join(self.block(loop.body, {**values, loop.var: loop.start + n}) for n in range(count))


def _flatten(roots: Sequence[Node]) -> list[Node]:
    return nodes.rewrite(roots, lambda n: nodes.load(n.source, [loops.offset(n)]) if isinstance(n, Load) else n)
