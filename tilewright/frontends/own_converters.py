"""Running a user's converter, which was written for numbers, on shapes that hold symbols.

It sees each dynamic size as a `SymInt`, which either gives the answer for all sizes or raises `NeedsFixedSizes`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import TilewrightError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.symbolic.integers import REFUSALS, NeedsFixedSizes
from tilewright.relay_like import Value


def call_with_symbols(converter: Callable[..., Any], b: FoldingBuilder, /, *inputs: Any, **keywords: Any) -> Any:
    builder, refusals = _Builder(b), list[NeedsFixedSizes]()
    token = REFUSALS.set(refusals)
    try:
        result = converter(builder, *builder.shown(inputs), **builder.shown(keywords))
    except TilewrightError:
        raise
    except Exception as error:  # If the symbols are not to blame, it comes again for numbers.
        raise NeedsFixedSizes(f"with dynamic sizes its converter raises {type(error).__name__}: {error}") from None
    finally:
        REFUSALS.reset(token)
    if refusals:  # The converter caught it, and went a way that it might not go for a number.
        raise refusals[0]
    return _plain(result)


class _Dynamic(Value):
    """A value with a dynamic size, as the converter sees it."""

    plain: Value

    def __init__(self, plain: Value) -> None:
        vars(self).update(plain=plain, name=plain.name, data=None)

    def __getattr__(self, name: str) -> Any:
        if name == "type":
            raise NeedsFixedSizes("its converter reads a value's type, and not only its shape and dtype")
        raise AttributeError(f"a graph value has no attribute {name!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.plain)

    @property
    def dtype(self) -> str:
        return self.plain.dtype

    def __repr__(self) -> str:
        return repr(self.plain)


class _Builder:
    """The builder, with such values in place of its own."""

    def __init__(self, builder: FoldingBuilder) -> None:
        self._builder, self._shown = builder, dict[Value, Value]()

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._builder, name)):
            return self.shown(member)

        def method(*args: Any, **keywords: Any) -> Any:
            refusals = REFUSALS.get([])
            before = len(refusals)
            result = member(*_plain(args), **_plain(keywords))
            del refusals[before:]  # The builder has dealt with these.
            return self.shown(result)

        return method

    def shown(self, thing: Any) -> Any:
        return _map_values(thing, lambda x: x if x.type.is_static else self._shown.setdefault(x, _Dynamic(x)))


def _plain(thing: Any) -> Any:
    return _map_values(thing, lambda x: x.plain if isinstance(x, _Dynamic) else x)


def _map_values(thing: Any, function: Callable[[Value], Value]) -> Any:
    if type(thing) in (list, tuple):
        return type(thing)(_map_values(each, function) for each in thing)
    if type(thing) is dict:
        return {key: _map_values(each, function) for key, each in thing.items()}
    return function(thing) if isinstance(thing, Value) else thing
