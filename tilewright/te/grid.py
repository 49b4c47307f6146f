"""Expressions computed with NumPy. Each loop variable is a dimension of a grid, and each node an array over that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, UnsupportedError
from tilewright.te import nodes
from tilewright.te.index import Index, Opaque, Var, as_index
from tilewright.te.nodes import Call, Combiner, Const, Holds, IndexValue, Load, Node, Reduce, Storage

MAX_GRID_POINTS = 1 << 22  # A reduction over a larger grid is done in slices.

ON_INDICES = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "truncdiv": lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    "truncmod": np.fmod,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "not": np.logical_not,
    "neg": np.negative,
    "round": np.rint,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    "trunc": np.trunc,
}


class Grid:
    """All combinations of values of some variables."""

    def __init__(
        self, variables: Sequence[Var], arrays: Mapping[Storage, Array], ranges: Mapping[Var, range] | None = None
    ) -> None:
        self.arrays = arrays
        self.ranges = {var: (ranges or {}).get(var) or _full_range(var) for var in variables}
        self.shape = tuple(map(len, self.ranges.values()))
        self.transient: set[Node] = set()  # Needed once. Their memory is used again, which is faster than fresh.
        self._values: dict[tuple[Node, Node], Array] = {}

    def value(self, node: Node, live: Node = nodes.TRUE) -> Array:
        """`node` at every point. Where the condition `live` fails, the result is arbitrary."""
        key = node, live if node.reads else nodes.TRUE
        if key not in self._values:
            with np.errstate(all="ignore"):
                self._values[key] = np.asarray(self._compute(node, live)).astype(
                    dtypes.to_numpy(node.dtype), copy=False
                )
        return self._values.pop(key) if node in self.transient else self._values[key]

    def _compute(self, node: Node, live: Node) -> Any:
        match node:
            case Const(value):
                return dtypes.to_numpy(node.dtype).type(value)
            case IndexValue(index):
                return self._index(index, live)
            case Holds(index):
                return self._index(index, live) >= 0
            case Load():
                return self._load(node, live)
            case Reduce():
                return self._reduce(node)
            case Call("select", (condition, a, b)):
                yes, no = (self._narrow(live, c, node) for c in (condition, nodes.call("not", condition)))
                return np.where(self.value(condition, live), self.value(a, yes), self.value(b, no))
            case Call("and", (a, b)):
                return self.value(a, live) & self.value(b, self._narrow(live, a, b))
            case Call("or", (a, b)):
                return self.value(a, live) | self.value(b, self._narrow(live, nodes.call("not", a), b))
            case Call("require", (condition, *_, a)):
                if np.any(failed := self.value(live) & ~self.value(condition, live)):
                    raise self._stray(node, failed, live)
                return self.value(a, live)
            case Call("cast", (a,)):
                return dtypes.cast(self.value(a, live), node.dtype)
            case Call("bitcast", (a,)):
                return self.value(a, live).view(dtypes.to_numpy(node.dtype))
            case Call(op, args):
                return FUNCTIONS[op](*[self.value(arg, live) for arg in args])
        raise AssertionError(node)

    def _stray(self, check: Node, failed: Array, live: Node) -> ExecutionError:
        for axis, index, size in nodes.checked_indices(check):
            values, limit = self.value(index, live), self.value(size, live).item()
            if (outside := failed & ((values < 0) | (values >= limit))).any():
                value = np.broadcast_to(values, outside.shape)[outside][0]
                return ExecutionError(f"index {value} is out of range for axis {axis} of size {limit}")
        return ExecutionError(f"a check fails in {check}")

    @staticmethod
    def _narrow(live: Node, condition: Node, node: Node) -> Node:
        """Only a run-time check cares which points are live, and tracking that for others would repeat work."""
        checks = node.reads and any(isinstance(inner, Call) and inner.op == "require" for inner in nodes.walk([node]))
        return nodes.call("and", live, condition) if checks else nodes.TRUE

    def _index(self, index: Index, live: Node) -> Any:
        def leaf(atom: Var | Opaque) -> Any:
            if isinstance(atom, Opaque):
                return self.value(atom.value, live).astype(np.int64)
            values = self.ranges[atom]
            return np.arange(values.start, values.stop).reshape([-1 if var is atom else 1 for var in self.ranges])

        return index.evaluate(leaf, ON_INDICES)

    def _load(self, read: Load, live: Node) -> Any:
        array = self.arrays[read.source]
        if array.size == 0:
            return np.zeros((), array.dtype)
        # A linear read is a view with other strides, which spares building its indices.
        linear = not read.children and all(
            len(term) == 1 and isinstance(term[0], Var) for i in read.indices for term in i.terms
        )
        if linear and all(index.lo >= 0 for index in read.indices):
            # The last tile of packed weights may hang over their end.
            shape = [int(max(index.hi + 1, size)) for index, size in zip(read.indices, array.shape)]
            if shape == list(array.shape):
                return self._view(array, read.indices)
            if math.prod(shape) <= 2 * array.size:
                return self._view(np.pad(array, [(0, a - b) for a, b in zip(shape, array.shape)], "edge"), read.indices)
        return array[tuple(np.clip(self._index(i, live), 0, size - 1) for i, size in zip(read.indices, array.shape))]

    def _view(self, array: Array, indices: Sequence[Index]) -> Array:
        offset = sum((index * stride for index, stride in zip(indices, array.strides)), as_index(0))
        steps = [stride.const for var in self.ranges if (stride := offset.stride(var)) is not None]
        origin = {var: as_index(values.start) for var, values in self.ranges.items()}
        starts: list[Any] = [slice(index.substitute(origin).const, None) for index in indices]
        corner = array[(*starts, ...)].view(f"u{array.itemsize}")
        shape = [size if step else 1 for size, step in zip(self.shape, steps)]
        return np.lib.stride_tricks.as_strided(corner, shape, steps, writeable=False).view(array.dtype)

    def _reduce(self, node: Reduce) -> Any:
        combiner, first = node.combiner, node.axes[0]
        # Slices combine in pairs too, as the digits of a binary counter carry, so no sum is ever long.
        totals: list[Sequence[Array]] = [[self.value(identity) for identity in combiner.identity]]
        others = math.prod(self.shape) * math.prod(len(_full_range(axis)) for axis in node.axes[1:])
        step = max(1, MAX_GRID_POINTS // max(others, 1))
        for start in range(0, len(_full_range(first)) if others else 0, step):
            part = range(start, min(start + step, len(_full_range(first))))
            grid = Grid([*node.axes, *self.ranges], self.arrays, {**self.ranges, first: part})
            rows = [np.broadcast_to(grid.value(s), grid.shape).reshape(-1, *self.shape) for s in node.sources]
            # Neighbours combine pairwise, which keeps the order for reducers that break ties by it.
            while len(rows[0]) > 1 and combiner.associative:
                even = len(rows[0]) // 2 * 2
                merged = combine(combiner, [row[0:even:2] for row in rows], [row[1:even:2] for row in rows])
                shape = (even // 2, *self.shape)
                rows = [np.concatenate([np.broadcast_to(m, shape), row[even:]]) for m, row in zip(merged, rows)]
            totals += zip(*rows)
            while combiner.associative and len(totals) - 1 > (start // step + 1).bit_count():
                totals[-2:] = [combine(combiner, *totals[-2:])]
        return reduce(partial(combine, combiner), totals)[node.position]


def combine(combiner: Combiner, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    pair = Grid([], {})
    operands = zip((*combiner.left, *combiner.right), (*left, *right))
    pair._values = {(parameter, nodes.TRUE): array for parameter, array in operands}
    return [pair.value(result) for result in combiner.results]


def _full_range(var: Var) -> range:
    if var.extent is None or var.extent.value is None:
        raise UnsupportedError(f"{var.name} has a symbolic size, so it cannot be computed at compile time")
    return range(var.extent.const)
