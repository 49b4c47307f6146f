"""Making the JSON of a .pt2 file safe for PyTorch's deserialiser, which trusts it.

That evaluates size expressions as Python, calls whichever function a node names, imports the modules that containers
name, and pastes names into source code that it runs. So each of those must be of the plain kind that an export writes.
"""

from __future__ import annotations

import ast
import json
import re
from typing import Any

import sympy  # type: ignore[import-untyped, unused-ignore]
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.pytorch.table import CONVERTERS

MAX_EXPRESSION = 10_000  # Characters.
MAX_EXPONENT = 64

_NAME = re.compile(r"\w*", re.ASCII)
_PATH = re.compile(r"[\w .:/@+=,-]*")  # Of a weight, or a key. It ends up between quotes.
_OPERATOR = re.compile(r"torch\.ops\.(higher_order\.\w+|\w+\.\w+\.\w+)", re.ASCII)
_PATH_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "user_input_name")
_BUILTIN_CONTAINERS = ("builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
_SYMPY_NAMES = frozenset(
    {"Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Abs", "floor", "ceiling"}
    | {"Equality", "Unequality", "StrictLessThan", "LessThan", "StrictGreaterThan", "GreaterThan"}
    | {"Eq", "Ne", "And", "Or", "Not", "Piecewise", "ExprCondPair", "true", "false", "oo"}
    | {name for name, x in vars(functions).items() if isinstance(x, type) and issubclass(x, sympy.Basic)}
)
_SYNTAX = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.keyword, ast.Load)


def screened(program: Any) -> Any:
    """The description, less whatever importing does not need."""
    module = program["graph_module"]
    root = module["module_call_graph"][0]
    module |= {"module_call_graph": [root], "metadata": {}, "treespec_namedtuple_fields": {}}
    root["fqn"], signature = "", root["signature"]
    for key in ("in_spec", "out_spec"):
        version, tree = json.loads(signature[key])
        signature[key] = json.dumps([version, _plain_tree(tree)])
    for name in signature.get("forward_arg_names") or ():
        _check_name(name)
    _screen(module)
    return program


def check_path(path: str) -> None:
    if not _PATH.fullmatch(path):
        raise ModelError(f"the name {path!r} has characters that PyTorch would paste into code, so it is not loaded")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) and not name.isidentifier():
        raise ModelError(f"{name!r} is not a name that torch.export writes")


def _screen(item: Any) -> None:
    if isinstance(item, list):
        for each in item:
            _screen(each)
    for key, value in item.items() if isinstance(item, dict) else ():
        if not isinstance(value, str):
            if key == "metadata" and "target" in item:
                value.clear()
            _screen(value)
        elif key in ("name", "as_name"):
            _check_name(value)
        elif key in _PATH_FIELDS:
            check_path(value)
        elif key in ("target", "as_operator"):
            _check_operator(value)
        elif key == "expr_str":
            _check_expression(value)


def _check_operator(name: str) -> None:
    if not _OPERATOR.fullmatch(name):
        if name.replace("torch._sym_", "torch.sym_").lstrip("_") not in CONVERTERS:
            raise UnsupportedError(f"it calls {name!r}, which is not an operator")
        return
    found: Any = torch.ops
    for part in name.split(".")[2:]:
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OperatorBase):
        raise UnsupportedError(
            f"it uses the operator {name.removeprefix('torch.ops.')}, which PyTorch does not know; "
            "import the library that defines it, and then compile from Python"
        )


def _check_expression(text: str) -> None:
    nodes = list(ast.walk(ast.parse(text, mode="eval"))) if len(text) <= MAX_EXPRESSION else []
    # Sympy evaluates a string wherever it expects an expression. These two take theirs as a name and as digits.
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
    literals = {id(call.args[0]) for call in calls if ast.unparse(call.func) in ("Symbol", "Float")}

    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Constant(str(string)):
                return id(node) in literals and bool(re.fullmatch(r"[a-z]+\d+|-?[\d.]+(e[+-]?\d{1,3})?", string))
            case ast.Constant(number):
                return isinstance(number, int | float)
            case ast.Name(name):
                return name in _SYMPY_NAMES or bool(re.fullmatch(r"(s|u|zf|zuf)\d+", name))
            case ast.BinOp(_, ast.Pow() | ast.LShift(), power) | ast.Call(ast.Name("Pow"), [_, power]):
                exponent = re.fullmatch(r"(?:Integer\()?-?(\d+)\)?", ast.unparse(power))
                return exponent is not None and int(exponent[1]) <= MAX_EXPONENT
            case ast.Call(function):
                return isinstance(function, ast.Name)
        return isinstance(node, (*_SYNTAX, ast.operator, ast.unaryop, ast.cmpop))

    if not nodes or not all(map(is_plain, nodes)):
        raise ModelError(f"{text[:200]!r} is not arithmetic on sizes, so it is not evaluated")


def _plain_tree(tree: Any) -> Any:
    """A container whose class has not been imported becomes a dict if its items have names, and otherwise a tuple."""
    kind, context = tree["type"], tree["context"]
    if kind is None:
        return tree
    children = list(map(_plain_tree, tree["children_spec"]))
    if kind == "collections.defaultdict":
        kind, context = "builtins.dict", json.dumps(context["dict_context"])
    if kind == "collections.namedtuple" and context in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return {**tree, "children_spec": children}
    keys = json.loads(context) if isinstance(context, str) and kind != "collections.namedtuple" else None
    _check_keys(keys)
    if kind == "collections.namedtuple" or kind not in (*_BUILTIN_CONTAINERS, *pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE):
        keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
        is_named = isinstance(keys, list) and len(keys) == len(children) and all(isinstance(x, str) for x in keys)
        kind, context = ("builtins.dict", json.dumps(keys)) if is_named else ("builtins.tuple", "null")
    return {"type": kind, "context": context, "children_spec": children}


def _check_keys(keys: Any) -> None:
    if isinstance(keys, dict):
        raise UnsupportedError("an input or output has keys that are objects, which would import their modules")
    if isinstance(keys, str):
        check_path(keys)
    for each in keys if isinstance(keys, list) else ():
        _check_keys(each)
