"""The table of converters. A converter's signature says what it supports, so that is known before it runs.

Nothing here or in `converters/` imports torch: operators are known by name, and dtypes by ours.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

from tilewright import dtypes
from tilewright.dtypes import HALVES
from tilewright.errors import OptionError, UnsupportedError
from tilewright.frontends.converter import BaseConverter, F, narrowed, registering
from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value

Objection: TypeAlias = Callable[[Mapping[str, Any]], str | None]

# These say where and how a tensor is stored, which changes no value. What they lead to is checked on the result.
_STORAGE_ARGUMENTS = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})
_WITHOUT_OVERLOADS = ("higher_order", "operator", "math", "torch", "builtins")


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor, between two nodes."""

    real: Value
    imag: Value


@dataclass(frozen=True)
class Converter(BaseConverter):
    unless: Objection | None = None
    parted: int = 0  # It runs on the real parts of so many arguments, and again on their imaginary parts.

    def bind(self, node: Any) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of an FX node as the function takes them. Refuses a node that has others."""
        given, defaults = _arguments(node)
        if self.unless and (reason := self.unless(given)):
            raise UnsupportedError(reason)
        keywords = self.accepted(given)
        rest = [name for name in given if name not in keywords and name not in _STORAGE_ARGUMENTS]
        by_position = rest[: self.max_inputs]
        for name in rest[len(by_position) :]:
            if name not in defaults or given[name] != defaults[name]:
                raise UnsupportedError(f"the argument {name}={given[name]!r} is not supported")
        return [given[name] for name in by_position], keywords

    def run(self, b: FoldingBuilder, args: Sequence[Any], keywords: Mapping[str, Any], kinds: Sequence[Any]) -> Any:
        """`kinds` are the dtypes that PyTorch gives the results."""
        if self.parted:
            once, rest = replace(self, parted=0), args[self.parted :]
            real, imag = (
                once.run(b, [*_part(b, args[: self.parted], name), *rest], keywords, kinds) for name in ("real", "imag")
            )
            return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)
        first = kinds[0] if kinds else None
        result_dtype = "float32" if self.in_float32 and first in HALVES else first
        result = self.call(b, *args, **keywords, **self.accepted({"result_dtype": result_dtype}))
        if not self.in_float32:
            return result
        if isinstance(result, tuple | list):
            return [narrowed(b, x, dtype) for x, dtype in zip(result, kinds)]
        return narrowed(b, result, kinds[0])


def _part(b: FoldingBuilder, x: Any, name: str) -> Any:
    if isinstance(x, list):
        return [_part(b, each, name) for each in x]
    if isinstance(x, Value) and name == "imag":
        return b.zeros(x.shape, x.dtype)
    return getattr(x, name) if isinstance(x, Complex) else x


CONVERTERS: dict[str, Converter] = {}  # By names such as "aten.add.Tensor".
COMPLEX_CONVERTERS: dict[str, Converter] = {}  # For the nodes that take or give a complex tensor.
PART_BY_PART: dict[str, int] = {}  # The `parted` of those that need no converter of their own.


def torch_converter(
    *operators: Any,
    in_float32: bool = False,
    symbolic_sizes: bool = False,
    draws: bool = False,
    unless: Objection | None = None,
) -> Callable[[F], F]:
    """Register a function as the meaning of PyTorch operators, each given by its name or as the object.

    A name is "aten.add.Tensor", or "mylib.warp" or "mylib::warp" for the default overload. The function takes the
    builder and then the operator's arguments, with defaults filled in: tensors as graph values, dtypes as names,
    and the rest as Python values. Keyword-only parameters take the arguments of their names, and the positional ones
    take the others in the schema's order. An argument that is left over must have its default, or the node is refused.
    The keyword-only parameter `result_dtype` receives the dtype that PyTorch gives the first result. The function
    returns a value, or a sequence of them with None for any that it cannot compute.

    With `in_float32`, 16-bit floats are widened on the way in and rounded once on the way out. `unless` gets a node's
    arguments by name, with FX nodes for tensors, and returns the reason why it cannot be converted, or None.
    Dynamic sizes, `symbolic_sizes` and `draws` are as in `onnx_converter`.
    """
    names = [name for each in operators for name in _names(each)]
    if not names:
        raise OptionError('name the operator to convert, as in @tw.torch_converter("mylib::warp")')
    return registering(
        CONVERTERS, names, Converter, unless=unless, in_float32=in_float32, symbolic_sizes=symbolic_sizes, draws=draws
    )


converter = partial(torch_converter, symbolic_sizes=True)  # For the built-in ones.


def complex_converter(*names: str, unless: Objection | None = None) -> Callable[[F], F]:
    """As `converter`, with a `Complex` for each complex tensor, and the dtype of its parts for its dtype."""
    return registering(COMPLEX_CONVERTERS, names, Converter, unless=unless)


def part_by_part(*names: str, only_first: bool = False) -> None:
    """These operators are linear, with real coefficients, in all their tensors or in the first."""
    PART_BY_PART.update(dict.fromkeys(names, 1 if only_first else sys.maxsize))


def converter_of(node: Any) -> Converter | None:
    name = operator_name(node.target)
    if not touches_complex(node):
        return CONVERTERS.get(name)
    if name in PART_BY_PART and is_complex(node.meta.get("val")):
        return replace(CONVERTERS[name], parted=PART_BY_PART[name])
    return COMPLEX_CONVERTERS.get(name)


def touches_complex(node: Any) -> bool:
    return is_complex([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def is_complex(example: Any) -> bool:
    """Whether it is a complex tensor, or a list with one."""
    if isinstance(example, tuple | list):
        return any(map(is_complex, example))
    return hasattr(example, "is_nested") and example.is_complex()


def operator_name(target: Any) -> str:
    """What the table and messages call the target of an FX node."""
    if hasattr(target, "_schema") or isinstance(target, str):
        return str(target)
    if getattr(target, "namespace", None) == "higher_order":
        return f"higher_order.{target.name()}"
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    return f"{module}.{getattr(target, '__name__', target)}"


def is_supported(node: Any) -> str | None:
    """None if an FX node of ATen operators can be imported, and otherwise the reason why not.

    The node needs its `meta["val"]`. Inputs, attributes and the output are judged by the tensors that they hold.
    A graph may be cut at any such node, so none of its tensors can be complex, and it cannot draw random numbers.
    """
    try:
        for each in (node, *node.all_input_nodes):
            check_tensors(each.meta.get("val"))
        if node.op in ("placeholder", "get_attr", "output"):
            return None
        if node.op != "call_function" or (found := CONVERTERS.get(operator_name(node.target))) is None:
            return "it has no converter"
        if found.draws:
            return "it draws random numbers"
        found.bind(node)
    except UnsupportedError as error:
        return str(error)
    for inner in (each for module in subgraphs(node) for each in module.graph.nodes):
        if reason := is_supported(inner):
            return f"{operator_name(inner.target)} in its body: {reason}"
    return None


def subgraphs(node: Any) -> list[Any]:
    """The graph modules among a node's arguments."""
    found = [attribute(each) for each in node.all_input_nodes if each.op == "get_attr"]
    return [each for each in found if hasattr(each, "graph")]


def attribute(node: Any) -> Any:
    """What a `get_attr` node stands for."""
    return reduce(lambda owner, name: getattr(owner, name, None), node.target.split("."), node.graph.owning_module)


def dtype_of(dtype: Any) -> str:
    """Our name for a `torch.dtype`."""
    return dtypes.dtype_name(str(dtype).removeprefix("torch."))


def part_dtype(dtype: Any) -> str:
    """The same, and for complex numbers that of their parts."""
    return dtype_of(dtype.to_real())


def check_tensors(example: Any, *, inner: bool = False) -> None:
    """Refuse the kinds of tensor that a graph cannot hold. An `inner` one is neither given to it nor returned."""
    if isinstance(example, tuple | list):
        for each in example:
            check_tensors(each, inner=inner)
    elif hasattr(example, "is_nested"):
        if example.is_complex() and not inner:
            kind = str(example.dtype).removeprefix("torch.")
            raise UnsupportedError(f"{kind} is supported only inside a model; pass it as torch.view_as_real gives it")
        part_dtype(example.dtype)
        if example.is_nested or str(example.layout) != "torch.strided":
            raise UnsupportedError("sparse and nested tensors are not supported")
        if example.device.type != "cpu":
            raise UnsupportedError(f'a tensor is on the device "{example.device}", and must be on the CPU')


def _arguments(node: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """All of a node's arguments by name, in the schema's order, and the defaults of those that have one."""
    if (schema := getattr(node.target, "_schema", None)) is None:
        return {**{str(n): x for n, x in enumerate(node.args)}, **node.kwargs}, {}
    defaults = {each.name: each.default_value for each in schema.arguments if each.has_default_value()}
    given = {**defaults, **dict(zip([each.name for each in schema.arguments], node.args)), **node.kwargs}
    return {each.name: given.get(each.name) for each in schema.arguments}, defaults


def _names(operator: Any) -> list[str]:
    operator = getattr(operator, "_opoverload", operator)  # What `torch.library.custom_op` returns holds one.
    if hasattr(operator, "overloads"):
        return [f"{operator}.{overload}" for overload in operator.overloads()]
    if not isinstance(operator, str) and not hasattr(operator, "_schema"):
        raise OptionError(f'an operator is a name such as "mylib::warp", or one of torch.ops, not {operator!r}')
    parts = str(operator).removeprefix("torch.ops.").replace("::", ".").split(".")
    if len(parts) not in (2, 3) or not all(map(str.isidentifier, parts)):
        raise OptionError(f'an operator\'s name has a namespace, as "mylib::warp" does; {operator!r} is not one')
    return [".".join(parts + ["default"] * (len(parts) == 2 and parts[0] not in _WITHOUT_OVERLOADS))]
