"""The builder that converters use. It knows the value of whatever depends only on constants and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.relay_like import Graph, GraphBuilder, Value
from tilewright.relay_like.graph import Node
from tilewright.relay_like.registry import find_operator
from tilewright.te.evaluate import evaluate

SMALL = 64  # Nodes on constants of up to this many elements are folded at once. That covers shape arithmetic.
LARGEST = 1 << 26  # The importer computes no tensor with more elements.


def shape_of(value: Value) -> tuple[int, ...]:
    """The importer is given the shapes of the inputs, so every size is a plain integer."""
    return cast(tuple[int, ...], value.shape)


def size_of(value: Value) -> int:
    return math.prod(shape_of(value))


class FoldingBuilder(GraphBuilder):
    """Large constant subgraphs are computed only if a converter asks; otherwise they are left to constant folding."""

    def __init__(self) -> None:
        super().__init__()
        self._computed: dict[Value, Array] = {}
        self._from_constants: set[Value] = set()

    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        result = super().call(op, *inputs, **attrs)
        node = self.nodes[-1]
        if all(map(self.is_constant, node.inputs)):
            self._from_constants.update(node.outputs)
        if any(x.data is None for x in node.inputs) or any(size_of(x) > SMALL for x in node.inputs + node.outputs):
            return result
        constants = tuple(map(self.constant, self._evaluate(node)))
        return constants if isinstance(result, tuple) else constants[0]

    def is_constant(self, value: Value) -> bool:
        """Whether `value` depends on the contents of no input."""
        return value.data is not None or value in self._from_constants

    def convert(self, x: Value, dtype: str) -> Value:
        """`x` as `dtype`, with no node if it is that already."""
        result: Value = x if x.dtype == dtype else self.call("cast", x, dtype=dtype)
        return result

    def positions(self, count: int, trailing_axes: int = 0) -> Value:
        """The int64 constant 0, 1, ..., `count - 1`, followed by axes of size 1."""
        if count > LARGEST:
            raise UnsupportedError(f"it needs a table of {count} positions; the limit is {LARGEST}")
        return self.constant(np.arange(count, dtype=np.int64).reshape(count, *[1] * trailing_axes))

    def array(self, value: Value, what: str) -> Array:
        """The contents of `value`, which must not depend on those of an input."""
        pending = [value]
        while pending:
            wanted = pending.pop()
            if self._lookup(wanted) is not None:
                continue
            if wanted not in self.producers:
                raise UnsupportedError(
                    f'{what} must be constant, but depends on the values in the input "{wanted.name}"'
                )
            if size_of(wanted) > LARGEST:
                raise UnsupportedError(f"{what} is computed from a tensor of {size_of(wanted)} elements")
            node = self.producers[wanted]
            if missing := [x for x in node.inputs if self._lookup(x) is None]:
                pending += [wanted, *missing]
            else:
                self._computed.update(zip(node.outputs, self._evaluate(node)))
        return np.asarray(self._lookup(value))

    def integers(self, value: Value, what: str) -> tuple[int, ...]:
        if not dtypes.is_integer(value.dtype) or value.type.rank > 1 or size_of(value) > 1 << 16:
            raise ModelError(f"{what} must be a short list of integers, not {value.type}")
        return tuple(self.array(value, what).reshape(-1).tolist())

    def number(self, value: Value, what: str) -> Any:
        if size_of(value) != 1:
            raise ModelError(f"{what} must be one number, not {value.type}")
        return self.array(value, what).item()

    def graph(self, names: Sequence[str], outputs: Sequence[Value]) -> Graph:
        """The graph, less the nodes that served only to work out constants. ONNX may list an output twice."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Graph(tuple(self.inputs), tuple(reversed(kept)), tuple(outputs), tuple(names))

    def _lookup(self, value: Value) -> Array | None:
        return self._computed.get(value, value.data)

    def _evaluate(self, node: Node) -> list[Array]:
        placeholders, results = find_operator(node.op).sample([x.type for x in node.inputs], node.attrs)
        return evaluate(results, {tensor: np.asarray(self._lookup(x)) for tensor, x in zip(placeholders, node.inputs)})
