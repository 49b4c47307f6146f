"""The contents of small integer tensors that follow from sizes, such as the shapes that an exported model computes.

The operators' own tensor expressions are evaluated on dynamic sizes, so none needs a second definition for that.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, as_size, assume, least, most, negated
from tilewright.frontends.symbolic.size_fractions import on_floats, truncated
from tilewright.relay_like.graph import Node
from tilewright.relay_like.patterns import expression
from tilewright.te import nodes
from tilewright.te.index import Index, Opaque, as_index
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Reduce, Storage
from tilewright.te.tensor import ComputeOp, Tensor

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "lt", "le", "eq", "ne")},
    "floormod": operator.mod,
    "truncdiv": truncated,
    "truncmod": lambda a, b: a - truncated(a, b) * b,
    "min": least,
    "max": most,
    "and": operator.and_,
    "or": operator.or_,
    "not": negated,
}
_REDUCTIONS = {"sum": operator.add, "prod": operator.mul, "min": least, "max": most}


def compute_sizes(node: Node, operands: Sequence[Array]) -> Array:
    """The result of a node, as an array of integers, symbolic or not. Raises `NeedsFixedSizes` if it is none."""
    found = np.empty(cast(tuple[int, ...], node.output.shape), object)
    for at in np.ndindex(*found.shape):
        found[at] = compute_element(node, operands, at)
    return found


def compute_element(node: Node, operands: Sequence[Array], at: Sequence[int]) -> Any:
    """A bool may be a `Condition`."""
    if node.is_control or node.body:
        raise NeedsFixedSizes("it computes a size by more than integer arithmetic")
    placeholders, [result] = expression(node)
    return _value(nodes.load(result, map(as_index, at)), dict(zip(placeholders, operands)))


def _value(node: nodes.Node, known: Mapping[Storage, Array]) -> Any:
    def size(index: Index) -> Any:
        def leaf(atom: Any) -> Index:
            return as_index(_value(atom.value, known) if isinstance(atom, Opaque) else atom)

        return as_size(index.replace(leaf, lambda atom: atom.opaque))

    match node:
        case Const(number):
            return number
        case IndexValue(index):
            return size(index)
        case Holds(index):
            return size(index) >= 0
        case Load(source, indices) if source in known:
            return known[source].item(*[operator.index(size(index)) for index in indices])
        case Load(Tensor(op=ComputeOp() as op, position=position), indices):
            return _value(op.at([as_index(size(index)) for index in indices], position), known)
        case Call("select", (condition, yes, no)):
            return _value(yes if _value(condition, known) else no, known)
        case Call("require", (condition, *_, inner)) if assume(_value(condition, known)):
            return _value(inner, known)
        case Call(op, args) if any(dtypes.is_float(each.dtype) for each in (node, *args)):
            operands = [_value(arg, known) for arg in args]
            if dtypes.is_float(node.dtype):
                return on_floats(op, operands, node.dtype)
            if op == "cast" and dtypes.is_integer(node.dtype):
                return _fitting(on_floats("trunc", operands, args[0].dtype), node)
        case Call("cast", (inner,)):
            value = _value(inner, known)
            return (
                (value if inner.dtype == "bool" else value != 0)
                if node.dtype == "bool"
                else _fitting(value if inner.dtype != "bool" else +bool(value), node)
            )
        case Call(op, args) if op in _OPERATIONS and (args[0].dtype != "bool" or op in ("and", "or", "not")):
            return _fitting(_OPERATIONS[op](*[_value(arg, known) for arg in args]), node)
        case Call(op, args) if op in _OPERATIONS:
            return _OPERATIONS[op](*[bool(_value(arg, known)) for arg in args])
        case Reduce(combiner, [term], axes) if combiner.name in _REDUCTIONS and dtypes.is_integer(node.dtype):
            points = itertools.product(*[range(operator.index(as_size(axis.extent or 0))) for axis in axes])
            terms = [_value(term.substitute(dict(zip(axes, map(as_index, at)))), known) for at in points]
            return _fitting(reduce(_REDUCTIONS[combiner.name], terms or [_value(combiner.identity[0], known)]), node)
    raise NeedsFixedSizes("it computes a size by more than integer arithmetic")


def fits(size: Any, dtype: str) -> bool:
    """Whether a size is known to be a value of an integer dtype."""
    low, high = dtypes.integer_range(dtype)
    return dtype == "int64" or (size >= low) & (size <= high) is True


def _fitting(value: Any, node: nodes.Node) -> Any:
    """A size does not wrap around. One of 64 bits is checked as the model's sizes are worked out."""
    low, high = dtypes.integer_range(node.dtype)
    if node.dtype == "bool" or (node.dtype == "int64" and not isinstance(value, int)):
        return value
    if not (assume(value >= low) and assume(value <= high)):
        raise NeedsFixedSizes(f"{value} is not a value of {node.dtype}")
    return value
