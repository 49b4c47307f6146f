"""What the importers' converters have in common: a signature that says what they support, and their traits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeVar

from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value

F = TypeVar("F", bound=Callable[..., Any])

HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class BaseConverter:
    """A function `f(b, x, y, *, attribute=default)` of a builder, a node's inputs and its attributes."""

    function: Callable[..., Any]
    _: KW_ONLY
    in_float32: bool = False  # Whether it is given 16-bit floats as float32, so that they are rounded only once.
    symbolic_sizes: bool = True  # Whether it is right for shapes that hold symbols, as well as for integers.

    @cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function, eval_str=True)
        except (NameError, AttributeError, SyntaxError, TypeError):  # An annotation that only a type checker can read.
            return inspect.signature(self.function)

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        """The positional parameters after the builder. The last may be `*inputs`."""
        positional = [each for each in self.signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
        return [each for n, each in enumerate(positional) if n or each.kind == each.VAR_POSITIONAL]

    @cached_property
    def max_inputs(self) -> int | None:
        """None if it takes any number."""
        return None if any(each.kind == each.VAR_POSITIONAL for each in self.inputs) else len(self.inputs)

    @cached_property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        return {name: each for name, each in self.signature.parameters.items() if each.kind == each.KEYWORD_ONLY}

    def accepted(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the function has a keyword for."""
        return {name: value for name, value in attributes.items() if name in self.keywords}

    def missing(self, given: Collection[str]) -> list[str]:
        """The keywords that have no default, and are not given."""
        return [name for name, each in self.keywords.items() if name not in given and each.default is each.empty]

    def call(self, b: FoldingBuilder, /, *inputs: Any, **keywords: Any) -> Any:
        """The importer rounds the results of a converter `in_float32`, since its format decides their dtypes."""
        if self.in_float32:
            inputs = tuple(widened(b, x) for x in inputs)
            keywords = {name: widened(b, x) for name, x in keywords.items()}
        if self.symbolic_sizes:
            return self.function(b, *inputs, **keywords)
        return b.apply(self.function, *inputs, **keywords)


def widened(b: FoldingBuilder, x: Any) -> Any:
    """A 16-bit float value, or each in a list, as float32. Anything else stays as it is."""
    if isinstance(x, list):
        return [widened(b, each) for each in x]
    return b.convert(x, "float32") if isinstance(x, Value) and x.dtype in HALVES else x


def narrowed(b: FoldingBuilder, x: Any, dtype: str | None) -> Any:
    """The reverse of `widened`, for a result that should have `dtype`."""
    return b.convert(x, dtype) if isinstance(x, Value) and x.dtype == "float32" and dtype in HALVES else x
