"""A module as plain data, and the walk that turns a block of it into nodes of the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.problems import blame
from tilewright.frontends.stablehlo.operands import Operand, sizes

if TYPE_CHECKING:
    from tilewright.frontends.stablehlo.table import Converter


@dataclass(frozen=True)
class Declared:
    """A tensor's type as the module gives it. A dynamic size is None."""

    shape: tuple[int | None, ...]
    dtype: str

    @property
    def sizes(self) -> tuple[int, ...]:
        if None in self.shape:
            raise ModelError(f"the type {self} must have fixed sizes")
        return tuple(size or 0 for size in self.shape)

    def allows(self, x: Operand) -> bool:
        """A block that is written for scalars is run on whole tensors, so a scalar's type allows any shape."""
        fits = len(x.shape) == len(self.shape) and all(own in (None, size) for own, size in zip(self.shape, sizes(x)))
        return x.dtype == self.dtype and (fits or not self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True, eq=False)
class Operation:
    name: str  # What messages and profiles call it.
    kind: str  # Such as `add`, `chlo.erf`, or `@Sharding` for a custom call.
    converter: Converter
    operands: tuple[str, ...]
    results: tuple[str, ...]
    types: tuple[Declared, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Block, ...] = field(repr=False)  # Its own, or the functions that it calls.

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return (*self.operands, *(name for region in self.regions for name in region.captures))


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a function or a region. Values go by names that are unique in the module."""

    arguments: tuple[str, ...]
    types: tuple[Declared, ...]
    operations: tuple[Operation, ...] = field(repr=False)
    results: tuple[str, ...]
    has_dynamic_shapes: bool = False  # Whether some value in it has, at any depth.

    @cached_property
    def reads(self) -> Counter[str]:
        return Counter([*(name for each in self.operations for name in each.reads), *self.results])

    @cached_property
    def producers(self) -> Mapping[str, Operation]:
        return {name: each for each in self.operations for name in each.results}

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The values of enclosing blocks that it reads."""
        return tuple(name for name in self.reads if name not in self.producers and name not in self.arguments)

    @cached_property
    def size(self) -> int:
        """Its number of operations once all calls are inlined."""
        return sum(1 + sum(region.size for region in each.regions) for each in self.operations)

    @cached_property
    def depth(self) -> int:
        return 1 + max((region.depth for each in self.operations for region in each.regions), default=0)

    @cached_property
    def converters(self) -> Mapping[str, Converter]:
        """Of every kind of operation in it, at any depth."""
        inner = [region.converters for each in self.operations for region in each.regions]
        return {each.kind: each.converter for each in self.operations} | {k: v for d in inner for k, v in d.items()}

    def returning(self, *results: str) -> Block:
        """The part of the block that computes these values."""
        wanted, kept = set(results), []
        for operation in reversed(self.operations):
            if not wanted.isdisjoint(operation.results):
                wanted.update(operation.reads)
                kept.append(operation)
        return replace(self, operations=tuple(reversed(kept)), results=results)


@dataclass(frozen=True, eq=False)
class Body:
    """A block, and the values that it captures."""

    block: Block
    captured: Mapping[str, Operand] = field(default_factory=dict)

    def returning(self, *results: str) -> Body:
        return Body(self.block.returning(*results), self.captured)

    def run(self, b: FoldingBuilder, arguments: Sequence[Operand]) -> list[Operand]:
        """Add the block's nodes to `b`, and return its results."""
        values = {**self.captured, **dict(zip(self.block.arguments, arguments))}
        caller = b.sources
        for operation in self.block.operations:
            b.sources = (operation.name,)
            with blame(f'node "{operation.name}", {operation.kind}'):
                bodies = [Body(each, {name: values[name] for name in each.captures}) for each in operation.regions]
                results = operation.converter.run(b, operation, [values[x] for x in operation.operands], bodies)
            values.update(zip(operation.results, results))
        b.sources = caller
        return [values[name] for name in self.block.results]
