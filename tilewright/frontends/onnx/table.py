"""The table of converters. A converter's signature says what it supports, so that is known before it runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from tilewright.errors import UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET = 7
# A later version of an operator may change its meaning and keep its signature, so it is refused until it is checked.
NEWEST_CHECKED_OPSET = 29


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    in_float32: bool

    @cached_property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        parameters = inspect.signature(self.function, eval_str=True).parameters
        return {name: each for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}

    def check_attribute(self, name: str, value: Any) -> None:
        if name not in self.keywords:
            raise UnsupportedError(f'the attribute "{name}" is not supported')
        annotation = self.keywords[name].annotation
        if get_origin(annotation) is Literal and value not in (choices := get_args(annotation)):
            shown = f'"{value}"' if isinstance(value, str) else value
            raise UnsupportedError(
                f"{name} {shown} is not {'one of ' * (len(choices) > 1)}{', '.join(map(str, choices))}"
            )

    def run(self, b: FoldingBuilder, inputs: Sequence[Value | None], keywords: Mapping[str, Any]) -> list[Value]:
        operands = inputs
        if self.in_float32:
            operands = [b.convert(x, "float32") if x and x.dtype in ("float16", "bfloat16") else x for x in inputs]
        result = self.function(b, *operands, **keywords)
        results = [result] if isinstance(result, Value) else list(result)
        if self.in_float32 and inputs[0]:
            results[0] = b.convert(results[0], inputs[0].dtype)
        return results


CONVERTERS: dict[tuple[str, str, int], Converter] = {}


def converter(op: str, *, since: int = 1, domain: str = "", in_float32: bool = False) -> Callable[[F], F]:
    """Register a function as the meaning of `op`, from the opset `since` until the next one that is registered.

    The function takes the builder and then the node's inputs, with None for one that is left out, and returns a
    value or a sequence of them. Its keyword-only parameters are the attributes that it reads; a node with any
    other is refused, as is a value outside a `Literal` annotation. The standard's defaults are filled in. The
    parameter `output_count` receives the number of the node's outputs, and `captured` the outer values that its graphs
    read, by name.

    With `in_float32`, 16-bit floats are widened on the way in, and the first result gets the first input's dtype.
    That is for formulas of several steps, which would otherwise round or overflow at each.
    """

    def register(function: F) -> F:
        CONVERTERS[domain, op, since] = Converter(function, in_float32)
        return function

    return register


def find_converter(domain: str, op: str, opset: int) -> Converter | None:
    versions = [since for each_domain, each_op, since in CONVERTERS if (each_domain, each_op) == (domain, op)]
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else CONVERTERS[domain, op, since]
