"""What tracing assumed about the inputs' sizes, such as `L['x'].size()[0] % 2 == 0`.

A program keeps these as Python source. They may come from a file, so they are interpreted here and never executed.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.open_sizes import OpenSize, assume, least, most, negated

# The shape of each tensor and the value of each other input, by the keys that lead to it from `L`.
Inputs: TypeAlias = Mapping[tuple[Any, ...], Any]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: negated,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": most,
    "min": least,
    "abs": abs,
    "round": round,
    "int": int,
    "float": float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "math.sqrt": math.sqrt,
    "torch.sym_float": float,
    "torch.sym_max": most,
    "torch.sym_min": least,
    "torch._sym_sqrt": math.sqrt,
}


def check_guards(guards: Sequence[str], inputs: Inputs) -> None:
    for guard in guards:
        if ".stride()" in guard or ".storage_offset()" in guard:
            continue  # How an input lies in memory makes no difference to a compiled model.
        try:
            holds = _evaluate(ast.parse(guard, mode="eval").body, inputs)
        except (ArithmeticError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
            raise UnsupportedError(
                f"it assumes {guard}, which cannot be checked; export it with fixed shapes"
            ) from None
        if not assume(holds):
            raise InputError(f"the program was exported for inputs with {guard}, and these are not such inputs")


def _evaluate(node: ast.expr, inputs: Inputs) -> Any:
    def value(inner: ast.expr) -> Any:
        return _evaluate(inner, inputs)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.UnaryOp(unary, operand):
            return _OPERATORS[type(unary)](value(operand))
        case ast.BoolOp(joint, operands):
            return reduce(operator.and_ if isinstance(joint, ast.And) else operator.or_, map(value, operands))
        case ast.Compare(left, tests, rights):
            sides = list(map(value, [left, *rights]))
            return reduce(operator.and_, [_OPERATORS[type(test)](x, y) for test, x, y in zip(tests, sides, sides[1:])])
        case ast.IfExp(condition, yes, no):
            return value(yes if value(condition) else no)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), axis):
            return inputs[_path(tensor)][value(axis)]
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*map(value, arguments))
    number = inputs[_path(node)]
    return number if isinstance(number, OpenSize) else operator.index(number)


def _path(node: ast.expr) -> tuple[Any, ...]:
    match node:
        case ast.Name("L"):
            return ()
        case ast.Subscript(outer, ast.Constant(key)):
            return (*_path(outer), key)
        case ast.Attribute(outer, name):
            return (*_path(outer), name)
    raise ValueError(ast.unparse(node))
