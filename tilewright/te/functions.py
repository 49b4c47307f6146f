"""Functions of scalar expressions: conditions, casts and mathematics."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te import nodes
from tilewright.te.expr import Expr, Operand, binary, const, promote, to_node
from tilewright.te.nodes import Node, call


def to_condition(value: Operand, where: str) -> Node:
    node = to_node(value)
    if node.dtype != "bool":
        raise ExpressionError(f"{where}: the condition `{node}` is a {node.dtype}, not a bool; compare it with 0")
    return node


def if_then_else(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """`then` if the condition holds, else `otherwise`. The other side is not read, so it may be out of bounds."""
    return Expr(call("select", to_condition(condition, "if_then_else"), *promote(then, otherwise)))


def all_of(*conditions: Operand) -> Expr:
    """Whether every condition holds. One is evaluated only if those before it held."""
    return Expr(nodes.all_of(to_condition(condition, "te.all") for condition in conditions))


def any_of(*conditions: Operand) -> Expr:
    """Whether some condition holds. One is evaluated only if those before it failed."""
    tests: list[Node] = [to_condition(condition, "te.any") for condition in conditions]
    return Expr(reduce(lambda a, b: call("or", a, b), tests, nodes.cast(nodes.FALSE, "bool")))


def cast(value: Operand, dtype: Any) -> Expr:
    """Convert. Floats become integers by rounding towards zero and saturating; integers wrap."""
    return Expr(to_node(value)).astype(dtype)


def reinterpret(value: Operand, dtype: Any) -> Expr:
    """The same bits as another dtype of the same width."""
    node, name = to_node(value), dtypes.dtype_name(dtype)
    if dtypes.BITS[name] != dtypes.BITS[node.dtype] or "bool" in (name, node.dtype):
        raise ExpressionError(f"cannot reinterpret {node.dtype} as {name}: both must be numbers of the same width")
    return Expr(node if name == node.dtype else call("bitcast", node, dtype=name))


def min_value(dtype: Any) -> Expr:
    """The identity of `max`: minus infinity, or the lowest integer."""
    name = dtypes.dtype_name(dtype)
    return const(-math.inf if dtypes.is_float(name) else dtypes.integer_range(name)[0], name)


def max_value(dtype: Any) -> Expr:
    """The identity of `min`: infinity, or the highest integer."""
    name = dtypes.dtype_name(dtype)
    return const(math.inf if dtypes.is_float(name) else dtypes.integer_range(name)[1], name)


def _of_floats(op: str) -> Callable[[Operand], Expr]:
    def function(x: Operand) -> Expr:
        node = to_node(float(x) if isinstance(x, int) else x)
        if not dtypes.is_float(node.dtype):
            raise ExpressionError(f"te.{op}({node}) takes a float, not {node.dtype}; convert with .astype()")
        return Expr(call(op, node))

    function.__name__ = op
    return function


def _rounding(op: str) -> Callable[[Operand], Expr]:
    def function(x: Operand) -> Expr:
        node = to_node(x)
        return Expr(call(op, node) if dtypes.is_float(node.dtype) else node)

    function.__name__ = op
    return function


exp, log, sqrt, erf, tanh, sin, cos = map(_of_floats, ("exp", "log", "sqrt", "erf", "tanh", "sin", "cos"))
floor, ceil, trunc = map(_rounding, ("floor", "ceil", "trunc"))
round_half_even = _rounding("round")


def rsqrt(x: Operand) -> Expr:
    return 1 / sqrt(x)


def sigmoid(x: Operand) -> Expr:
    return 1 / (1 + exp(-Expr(to_node(x))))


def absolute(x: Operand) -> Expr:
    return abs(Expr(to_node(x)))


def isnan(x: Operand) -> Expr:
    return binary("ne", x, x)


def isinf(x: Operand) -> Expr:
    return absolute(x) == math.inf


def power(base: Operand, exponent: Operand) -> Expr:
    return binary("pow", base, exponent)


def div(a: Operand, b: Operand) -> Expr:
    """Division as in C: exact for floats, towards zero for integers."""
    return binary("div" if dtypes.is_float(promote(a, b)[0].dtype) else "truncdiv", a, b)


def truncdiv(a: Operand, b: Operand) -> Expr:
    return binary("truncdiv", a, b)


def truncmod(a: Operand, b: Operand) -> Expr:
    """The remainder with the sign of `a`, as C's `%` and `fmod`."""
    return binary("truncmod", a, b)


def floordiv(a: Operand, b: Operand) -> Expr:
    return binary("floordiv", a, b)


def floormod(a: Operand, b: Operand) -> Expr:
    return binary("floormod", a, b)
