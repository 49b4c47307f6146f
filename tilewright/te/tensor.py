"""Tensors, and the operations that define them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.expr import MAX_EXTENT, Axis, AxisVar, Expr, Size, Unindexed, from_index, to_index, to_node, to_size
from tilewright.te.index import Index, product
from tilewright.te.nodes import Load, Node, Reduce, Storage

MAX_RANK = 16


class Tensor(Storage, Unindexed):
    """Result number `position` of an operation. Index it to read an element: `A[i, k]`."""

    def __init__(self, op: Operation, position: int, name: str, dims: Sequence[Index], dtype: str) -> None:
        self.op, self.position, self.name, self.dims, self.dtype = op, position, name, tuple(dims), dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each size is an int, or an expression in `te.var` sizes."""
        return tuple(map(from_index, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def nbytes(self) -> int:
        """With any symbolic integers at their typical values."""
        return product(self.dims).typical * dtypes.itemsize(self.dtype)

    def __getitem__(self, indices: Any) -> Any:
        return element(self, indices)

    def __call__(self, *indices: Any) -> Any:
        return element(self, indices)

    def __iter__(self) -> Any:
        raise ExpressionError(f"{self.name} is one tensor, not a list of them; write [{self.name}]")

    def refuse(self) -> NoReturn:
        example = ", ".join("ijk"[: self.ndim]) + ", ..." * (self.ndim > 3) or "()"
        raise ExpressionError(f"{self.name} is a whole tensor, not one element; index it, as in {self.name}[{example}]")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.dims))}]"


class _Row(Unindexed):
    """`A[i]` on the way to `A[i][j]`."""

    def __init__(self, source: Storage, indices: tuple[Any, ...]) -> None:
        self.source, self.indices = source, indices

    def __getitem__(self, more: Any) -> Any:
        return element(self.source, self.indices + (tuple(more) if isinstance(more, tuple | list) else (more,)))

    def refuse(self) -> NoReturn:
        raise _wrong_rank(self.source, len(self.indices))

    __iter__ = refuse

    def __repr__(self) -> str:
        return f"{self.source.name}[{', '.join(map(str, self.indices))}]"


def _wrong_rank(source: Storage, count: int) -> ExpressionError:
    return ExpressionError(f"{source.name} has {len(source.dims)} dimensions, but is read with {count} indices")


def element(source: Storage, indices: Any) -> Any:
    indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
    if len(indices) > len(source.dims):
        raise _wrong_rank(source, len(indices))
    if len(indices) < len(source.dims):
        return _Row(source, indices)
    return Expr(nodes.load(source, [to_index(index, f"an index of {source.name}") for index in indices]))


class Operation:
    """What defines one or more tensors."""

    name: str
    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...] = ()
    refusal: str = ""  # A read that is out of bounds, unless the operation becomes a step of a scan.

    def output(self, position: int) -> Tensor:
        return self.outputs[position]

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return self.inputs

    def __repr__(self) -> str:
        return self.name


class PlaceholderOp(Operation):
    """An input. A `constant` one has its values at compile time, so rearranging it costs nothing at run time."""

    def __init__(self, name: str, dims: Sequence[Index], dtype: str, constant: bool = False) -> None:
        self.name, self.constant = name, constant
        self.outputs = (Tensor(self, 0, name, dims, dtype),)


class ComputeOp(Operation):
    """Defines the element at `axis` of each output as the matching node of `body`.

    The body holds at most one reduction. What surrounds it, such as a bias and an activation, is its *epilogue*.
    """

    def __init__(self, name: str, axes: Sequence[Axis], body: Sequence[Node]) -> None:
        self.name, self.axis = name, tuple(axes)
        dims = [axis.extent for axis in axes]
        names = [name] if len(body) == 1 else [f"{name}.v{position}" for position in range(len(body))]
        self.outputs = tuple(Tensor(self, n, names[n], dims, node.dtype) for n, node in enumerate(body))
        self._set_body(body)

    def _set_body(self, body: Sequence[Node]) -> None:
        self.body = tuple(body)
        everything = list(nodes.walk(body))
        self.reads = tuple(node for node in everything if isinstance(node, Load))
        self.inputs = tuple({read.source: None for read in self.reads if isinstance(read.source, Tensor)})
        self.reduction = next((node for node in everything if isinstance(node, Reduce)), None)

    def with_body(self, body: Sequence[Node]) -> ComputeOp:
        """Another way to compute the same tensors."""
        other = copy.copy(self)
        other._set_body(body)
        return other

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        variables = self.reduction.axes if self.reduction else ()
        return tuple(var.axis for var in variables if isinstance(var, AxisVar))

    def at(self, indices: Sequence[Index], position: int = 0) -> Node:
        """The expression for one element."""
        return self.body[position].substitute({axis.var: index for axis, index in zip(self.axis, indices)})


def to_dims(shape: Size | Iterable[Size], name: str) -> tuple[Index, ...]:
    dims = tuple(to_size(size, name) for size in (shape if isinstance(shape, Iterable) else [shape]))
    if len(dims) > MAX_RANK:
        raise ExpressionError(f"{name} has {len(dims)} dimensions; the limit is {MAX_RANK}")
    if product(dims).lo > MAX_EXTENT:
        raise ExpressionError(f"{name} has {product(dims)} elements; the limit is 2**48")
    return dims


def placeholder(
    shape: Size | Iterable[Size], dtype: Any = "float32", name: str = "placeholder", *, constant: bool = False
) -> Tensor:
    """A tensor that the caller supplies. A `constant` one stands for a model's weights, in `tw.try_schedule`."""
    return PlaceholderOp(
        str(name), to_dims(shape, name), dtypes.dtype_name(dtype or "float32"), bool(constant)
    ).outputs[0]


def compute(shape: Size | Iterable[Size], fcompute: Callable[..., Any], name: str = "compute", tag: str = "") -> Any:
    """The tensor whose element at `i, j, ...` is `fcompute(i, j, ...)`; a tuple of them if that returns a tuple.

    `tag` is accepted for TVM's sake and ignored: schedule rules look at the expression.
    """
    from tilewright.te.safety import OutOfBounds, check_body

    dims = to_dims(shape, name)
    axes = [Axis(axis_name, dim) for axis_name, dim in zip(_axis_names(fcompute, len(dims), name), dims)]
    result = fcompute(*[Expr(axis.node) for axis in axes])
    several = isinstance(result, list | tuple)
    values = list(result) if several else [result]
    body, refusal = [to_node(value) for value in values], ""
    try:
        body = check_body(name, axes, body)
    except OutOfBounds as error:
        if not _may_be_a_step(axes, body):
            raise
        refusal = f"{error}\n  If {name} is a step of a te.scan, use the scan's result instead."
    op = ComputeOp(str(name), axes, body)
    op.refusal = refusal
    return op.outputs if several else op.outputs[0]


def _may_be_a_step(axes: Sequence[Axis], body: Sequence[Node]) -> bool:
    """Whether it reads some placeholder only at earlier steps, as the update of a `te.scan` reads the state."""
    is_earlier: dict[Storage, bool] = {}
    for read in nodes.loads(body) if axes else ():
        if isinstance(getattr(read.source, "op", None), PlaceholderOp) and read.source.dims[:1] == (axes[0].extent,):
            lag = (axes[0].value - read.indices[0]).value or 0
            is_earlier[read.source] = is_earlier.get(read.source, True) and lag > 0
    return any(is_earlier.values())


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    if not callable(fcompute):
        raise ExpressionError(f"{name}: the second argument of te.compute is a function of the indices")
    parameters = inspect.signature(fcompute).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = sum(p.default is p.empty for p in named)
    if needed > rank or (len(named) < rank and not any(p.kind == p.VAR_POSITIONAL for p in parameters)):
        raise ExpressionError(f"{name} has {rank} dimensions, but its function takes {needed} indices")
    return [named[n].name if n < len(named) else f"i{n}" for n in range(rank)]


def operations(outputs: Iterable[Operation], *, unchecked: bool = False) -> list[Operation]:
    """Every operation that `outputs` depend on, producers first."""
    order: dict[Operation, None] = {}
    stack = [(op, False) for op in reversed(list(outputs))]
    while stack:
        op, expanded = stack.pop()
        if op.refusal and not unchecked:
            raise ExpressionError(op.refusal)
        if expanded:
            order[op] = None
        elif op not in order:
            stack.append((op, True))
            stack.extend((tensor.op, False) for tensor in reversed(op.inputs))
    return list(order)
