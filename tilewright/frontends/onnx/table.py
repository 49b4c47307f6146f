"""The table of converters. A converter's signature says what it supports, so that is known before it runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, get_args, get_origin

from tilewright.errors import ModelError, OptionError, UnsupportedError
from tilewright.frontends.converter import BaseConverter, F
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.onnx.schemas import domain_name
from tilewright.frontends.onnx.values import KINDS, NarrowValue
from tilewright.relay_like import Value

_FORM = "write it as f(b, x, y, *, attribute=default)"

# For the annotations of attributes.
Flag: TypeAlias = Literal[0, 1]
Integers: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Converter(BaseConverter):
    stops: bool = False

    @cached_property
    def _kinds(self) -> list[list[type]]:
        """What each input may be: a tensor, unless its annotation says otherwise."""
        named = [get_args(each.annotation) or [each.annotation] for each in self.inputs]
        return [[kind for kind in KINDS if kind in each] or [Value] for each in named]

    def check_attribute(self, name: str, value: Any) -> None:
        if name not in self.keywords:
            misplaced = any(each.name == name for each in self.inputs)
            hint = "; in its converter, that parameter must follow a *" * misplaced
            raise UnsupportedError(f'the attribute "{name}" is not supported{hint}')
        annotation = self.keywords[name].annotation
        if get_origin(annotation) is Literal and value not in (choices := get_args(annotation)):
            shown = f'"{value}"' if isinstance(value, str) else value
            raise UnsupportedError(
                f"{name} {shown} is not {'one of ' * (len(choices) > 1)}{', '.join(map(str, choices))}"
            )

    def check_call(self, inputs: Sequence[str], keywords: Collection[str]) -> tuple[str, ...]:
        """The inputs to pass, which are the node's, less any that it leaves out and the function has no place for."""
        most = self.max_inputs
        if most is not None and any(inputs[most:]):
            raise UnsupportedError(f"it has {len(inputs)} inputs, and its converter takes {most} after the builder")
        unfilled = [each for each in self.inputs[len(inputs) :] if each.kind != each.VAR_POSITIONAL]
        if lacking := [each.name for each in unfilled if each.default is each.empty]:
            raise ModelError(f'it has {len(inputs)} inputs, and none for its converter\'s "{lacking[0]}"; {_FORM}')
        if missing := self.missing({*keywords, "captured"}):
            raise ModelError(f'the attribute "{missing[0]}" is missing')
        return tuple(inputs[:most])

    def run(self, b: FoldingBuilder, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        for position, x in enumerate(inputs):
            kinds = self._kinds[min(position, len(self._kinds) - 1)]
            if type(x) is NarrowValue and NarrowValue not in kinds:
                raise UnsupportedError(f"its input number {position + 1} is {KINDS[NarrowValue]}; dequantise it first")
            if x is not None and type(x) not in kinds:
                wanted = " or ".join(dict.fromkeys(KINDS[kind] for kind in kinds if kind is not NarrowValue))
                raise ModelError(f"its input number {position + 1} is {KINDS[type(x)]}, and must be {wanted}")
        results = _checked_results(b, self.call(b, *inputs, **keywords))
        if self.in_float32 and inputs and inputs[0]:
            results[0] = b.convert(results[0], inputs[0].dtype)
        return results


def _checked_results(b: FoldingBuilder, result: Any) -> list[Any]:
    """Among several results, None stands for one that the converter does not compute."""
    several = isinstance(result, list | tuple | Iterator)
    results = list(result) if several else [result]
    for each in results:
        if type(each) not in KINDS and not (several and each is None):
            raise ModelError(
                f"its converter returned {'None' if each is None else f'a {type(each).__name__}'}; "
                "it must return what the builder's methods return, such as b.add(x, y) or b.constant(array)"
            )
        if isinstance(each, Value) and not b.owns(each):
            raise ModelError("its converter returned a value of another graph; use the builder that it is given")
    return results


CONVERTERS: dict[tuple[str, str, int], Converter] = {}


def onnx_converter(
    op: str,
    *,
    since: int = 1,
    domain: str = "",
    in_float32: bool = False,
    stops: bool = False,
    draws: bool = False,
    symbolic_sizes: bool = False,
) -> Callable[[F], F]:
    """Register a function as the meaning of `op`, from the opset `since` until the next one that is registered.

    The function takes the builder and then the node's inputs, with None for one that is left out, and returns a
    value or a sequence of them. Its keyword-only parameters are the attributes that it reads; a node with any
    other is refused, as is a value outside a `Literal` annotation. The standard's defaults are filled in. The
    parameter `output_count` receives the number of the node's outputs, and `captured` the outer values that its graphs
    read, by name.

    With `in_float32`, 16-bit floats are widened on the way in, and the first result gets the first input's dtype.
    That is for formulas of several steps, which would otherwise round or overflow at each. With `stops`, a node is
    there to check something, and is converted even if no output depends on it. With `draws`, it may use
    `frontends.recipes.randomness`. A dynamic size in a shape stands in for an integer, and if the function needs its
    value, the model is compiled for each shape. `symbolic_sizes` drops that protection, for a function that deals with
    the compiler's own symbols.
    """
    if not (isinstance(op, str) and isinstance(domain, str) and type(since) is int):
        raise OptionError(
            'a converter is registered by name, as in @onnx_converter("Warp", domain="com.acme", since=1)'
        )

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
        if not any(each.kind < each.KEYWORD_ONLY for each in parameters):
            raise OptionError(f"the converter for {op} must be a function that takes the builder first; {_FORM}")
        made = Converter(function, stops, in_float32=in_float32, symbolic_sizes=symbolic_sizes, draws=draws)
        CONVERTERS[domain_name(domain), op, since] = made
        return function

    return register


converter = partial(onnx_converter, symbolic_sizes=True)  # For the built-in ones.


def find_converter(domain: str, op: str, opset: int) -> Converter | None:
    versions = [since for each_domain, each_op, since in CONVERTERS if each_op == op and each_domain == domain]
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else CONVERTERS[domain, op, since]
