"""What the importers' converters have in common: a signature that says what they support, and their traits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

from tilewright.dtypes import HALVES
from tilewright.errors import SizeMismatch
from tilewright.frontends.branches import by_cases
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.own_converters import call_with_symbols
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.relay_like import Value

MAX_RESPELLINGS = 16

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound="BaseConverter")


class AttributeGroup:
    """A dataclass of attributes that several operators share. A parameter of this type stands for all its fields."""


@dataclass(frozen=True)
class BaseConverter:
    """A function `f(b, x, y, *, attribute=default)` of a builder, a node's inputs and its attributes."""

    function: Callable[..., Any]
    _: KW_ONLY
    in_float32: bool = False  # Whether it is given 16-bit floats as float32, so that they are rounded only once.
    symbolic_sizes: bool = True  # Whether it knows that a shape may hold an `Index`, and needs no protection.
    draws: bool = False  # Whether it draws random numbers, so that the model needs a generator.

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
    def groups(self) -> Mapping[str, Mapping[str, inspect.Parameter]]:
        """The fields of each parameter that is an `AttributeGroup`."""
        kinds = {name: each.annotation for name, each in self.signature.parameters.items()}
        groups = {name: kind for name, kind in kinds.items() if AttributeGroup in getattr(kind, "__mro__", ())}
        return {name: inspect.signature(kind, eval_str=True).parameters for name, kind in groups.items()}

    @cached_property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        named = {name: each for name, each in self.signature.parameters.items() if each.kind == each.KEYWORD_ONLY}
        return {
            key: field for name, each in named.items() for key, field in self.groups.get(name, {name: each}).items()
        }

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
        for name, fields in self.groups.items():
            given = {field: keywords.pop(field) for field in fields if field in keywords}
            keywords[name] = self.signature.parameters[name].annotation(**given)
        if not b.is_symbolic:
            return self.function(b, *inputs, **keywords)
        return by_cases(b, lambda: self._with_symbols(b, inputs, keywords))

    def _with_symbols(self, b: FoldingBuilder, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """If it finds two sizes spelled differently that can be checked as the model runs, it is run again."""
        function = self.function if self.symbolic_sizes else partial(call_with_symbols, self.function)
        for _ in range(MAX_RESPELLINGS):
            try:
                return function(b, *inputs, **keywords)
            except SizeMismatch as error:
                respelled = b.decided.equate(error, [x for x in inputs if isinstance(x, Value)])
                inputs = [respelled.get(x, x) if isinstance(x, Value) else x for x in inputs]
        raise NeedsFixedSizes("the sizes of its operands depend on each other in too many ways")


def registering(table: dict[str, C], names: Collection[str], make: Callable[..., C], **traits: Any) -> Callable[[F], F]:
    """A decorator that enters a function, as a converter with these traits, under each of the names."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(names, make(function, **traits)))
        return function

    return register


def import_families(package: str) -> None:
    """Import every module of a package of converters, which registers them."""
    for module in iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


def widened(b: FoldingBuilder, x: Any) -> Any:
    """A 16-bit float value, or each in a list, as float32. Anything else stays as it is."""
    if isinstance(x, list):
        return [widened(b, each) for each in x]
    return b.convert(x, "float32") if isinstance(x, Value) and x.dtype in HALVES else x


def at_least_float32(b: FoldingBuilder, x: Value) -> Value:
    return b.convert(x, "float64" if x.dtype == "float64" else "float32")


def narrowed(b: FoldingBuilder, x: Any, dtype: str | None) -> Any:
    """The reverse of `widened`, for a result that should have `dtype`."""
    return b.convert(x, dtype) if isinstance(x, Value) and x.dtype == "float32" and dtype in HALVES else x
