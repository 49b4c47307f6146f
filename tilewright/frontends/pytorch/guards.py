"""What tracing assumed about the inputs' sizes, such as `L['x'].size()[0] % 2 == 0`.

A program keeps these as Python source. They may come from a file, so they are interpreted here and never executed.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from tilewright.errors import InputError, UnsupportedError
from tilewright.frontends.symbolic.integers import Condition, SymInt, assume, is_symbolic, least, most, negated
from tilewright.frontends.symbolic.size_fractions import on_numbers

# The shape of each tensor and the value of each other input, by the keys that lead to it from `L`.
Inputs: TypeAlias = Mapping[tuple[Any, ...], Any]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: partial(on_numbers, "add", operator.add),
    ast.Sub: partial(on_numbers, "sub", operator.sub),
    ast.Mult: partial(on_numbers, "mul", operator.mul),
    ast.Div: partial(on_numbers, "div", operator.truediv),
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda x, y: x**y if is_symbolic(x) else math.pow(x, y),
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
    **dict.fromkeys(("max", "torch.sym_max"), lambda *sizes: reduce(most, sizes)),
    **dict.fromkeys(("min", "torch.sym_min"), lambda *sizes: reduce(least, sizes)),
    **dict.fromkeys(("float", "torch.sym_float"), partial(on_numbers, "cast", float)),
    **dict.fromkeys(("int", "math.trunc"), partial(on_numbers, "trunc", math.trunc)),
    "abs": abs,
    "round": round,
    "math.floor": partial(on_numbers, "floor", math.floor),
    "math.ceil": partial(on_numbers, "ceil", math.ceil),
    "math.sqrt": math.sqrt,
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
            # What follows a test that settles the outcome may divide by zero.
            holds: Any = (is_and := isinstance(joint, ast.And))
            for each in operands:
                if holds is is_and or isinstance(holds, Condition):
                    holds = holds & value(each) if is_and else holds | value(each)
            return holds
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
    return number if isinstance(number, SymInt) else operator.index(number)


def _path(node: ast.expr) -> tuple[Any, ...]:
    match node:
        case ast.Name("L"):
            return ()
        case ast.Subscript(outer, ast.Constant(key)):
            return (*_path(outer), key)
        case ast.Attribute(outer, name):
            return (*_path(outer), name)
    raise ValueError(ast.unparse(node))
