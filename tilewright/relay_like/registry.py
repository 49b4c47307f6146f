"""The table of operators. An operator is its tensor expression; its type rule is read off that."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import lru_cache, partial
from typing import Any, TypeVar, overload

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError, ModelError, UnsupportedError, within
from tilewright.relay_like.graph import CONTROL, FUSED, Node
from tilewright.relay_like.types import TensorType
from tilewright.te.expr import from_index, to_index, to_size
from tilewright.te.index import Index

F = TypeVar("F", bound=Callable[..., Any])


class Trait(Flag):
    """What holds for every use of an operator, and so cannot be read off the expression of one use."""

    NONE = 0
    ELEMENTWISE = auto()  # It means the same on operands of any shape, which broadcast as in NumPy.
    QUANTIZED = auto()  # Its operands of one element are scales and zero points, which differ from layer to layer.
    DISCONTINUOUS = auto()  # Its float result jumps, so the last bit of an operand can count.
    COMPARISON = auto()  # Its bool result changes where its two operands are equal.
    IGNORES_ROUNDING = auto()  # No rounding of an operand changes its result.


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    define: Callable[..., Any]
    signature: inspect.Signature
    traits: Trait

    def complete(self, input_count: int, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, in the order of declaration and in its stored form, with defaults filled in."""
        try:
            bound = self.signature.bind(*range(input_count), **attrs)
        except TypeError as error:
            raise ModelError(f"{self.name}{self._parameters()}: {error}") from None
        bound.apply_defaults()
        names = [p.name for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY]
        if stray := attrs.keys() - set(names):
            raise ModelError(f"{self.name}{self._parameters()}: {min(stray)} is an input, and is given by position")
        return {name: _stored(bound.arguments[name], f"{self.name}'s attribute {name}") for name in names}

    def express(self, inputs: Sequence[te.Tensor], attrs: Mapping[str, Any]) -> tuple[te.Tensor, ...]:
        """The operator's results as tensor expressions of `inputs`."""
        result = self.define(*inputs, **{name: _as_argument(value) for name, value in attrs.items()})
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not results or not all(isinstance(tensor, te.Tensor) for tensor in results):
            raise ModelError(f"the operator {self.name} must return a te.Tensor or a tuple of them")
        return results

    def sample(
        self, types: Sequence[TensorType], attrs: Mapping[str, Any]
    ) -> tuple[tuple[te.Tensor, ...], tuple[te.Tensor, ...]]:
        """Placeholders of these types, and the operator's results on them."""
        return _sample(self, tuple((t.shape, t.dtype) for t in types), tuple(attrs.items()), attribute_key(attrs))

    def infer(self, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
        return tuple(TensorType(tensor.dims, tensor.dtype) for tensor in self.sample(types, attrs)[1])

    def _parameters(self) -> str:
        bare = [p.replace(annotation=p.empty) for p in self.signature.parameters.values()]
        return str(inspect.Signature(bare))


OPERATORS: dict[str, Operator] = {}


@overload
def operator(define: F, /) -> F: ...
@overload
def operator(*, traits: Trait) -> Callable[[F], F]: ...
def operator(define: Any = None, /, *, traits: Trait = Trait.NONE) -> Any:
    """Register a function from tensors to tensors as the graph operator of its name, less any trailing underscore.

    Its positional parameters are the inputs, and its keyword-only ones the attributes. It refuses what makes no
    sense by raising `ModelError`. Fusion, layouts, schedules and tuning all follow from what it returns.
    Passes take `traits` on trust, and an operator that declares none is still compiled correctly.
    """
    if not isinstance(traits, Trait) or isinstance(define, Trait):
        raise ModelError("an operator's traits are given by keyword, as in @operator(traits=Trait.ELEMENTWISE)")
    if define is None:
        return partial(operator, traits=traits)
    name = define.__name__.removesuffix("_")
    known = OPERATORS.get(name)  # A module may define its own again, as a notebook does when a cell is run twice.
    if not name.isidentifier() or name in (FUSED, *CONTROL) or (known and known.define.__module__ != define.__module__):
        raise ModelError(f"an operator cannot be called {name}: the name is taken, or is not an identifier")
    OPERATORS[name] = Operator(name, define, inspect.signature(define), traits)
    return define


def attributes_of(helper: Callable[..., Any]) -> Callable[[F], F]:
    """For an operator that hands its `**attributes` on: they are the helper's keyword-only parameters."""

    def declare(define: F) -> F:
        *own, _ = inspect.signature(define).parameters.values()
        inputs = [each for each in own if each.kind != each.KEYWORD_ONLY]
        parameters = *inspect.signature(helper).parameters.values(), *own
        attributes = {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}
        vars(define)["__signature__"] = inspect.Signature([*inputs, *attributes.values()])
        return define

    return declare


def find_operator(name: str) -> Operator:
    if name not in OPERATORS:
        close = difflib.get_close_matches(name, OPERATORS, n=3)
        raise UnsupportedError(
            f"there is no operator {name!r}" + (f"; did you mean {' or '.join(close)}?" * bool(close))
        )
    return OPERATORS[name]


def has_trait(node: Node, trait: Trait) -> bool:
    return node.op != FUSED and not node.is_control and trait in find_operator(node.op).traits


def attribute_key(value: Any) -> Any:
    """Equal for attributes that mean the same. Python's own equality confuses 1 with 1.0, and 0.0 with -0.0."""
    if isinstance(value, Mapping):
        value = tuple(value.items())
    if isinstance(value, tuple):
        return tuple(map(attribute_key, value))
    return repr(value) if isinstance(value, bool | float) else value


def forget_samples() -> None:
    """An operator adds the guards that it needs only when it is sampled, so this is due when any are forgotten."""
    _sample.cache_clear()


@lru_cache(maxsize=2048)
def _sample(
    op: Operator, types: tuple[Any, ...], attrs: tuple[tuple[str, Any], ...], _key: Any
) -> tuple[tuple[te.Tensor, ...], tuple[te.Tensor, ...]]:
    inputs = tuple(te.placeholder(shape, dtype, f"x{position}") for position, (shape, dtype) in enumerate(types))
    try:
        return inputs, op.express(inputs, dict(attrs))
    except (ModelError, ExpressionError, UnsupportedError) as error:
        arguments = [str(TensorType(*pair)) for pair in types] + [f"{name}={value!r}" for name, value in attrs]
        raise within(f"{op.name}({', '.join(arguments)})", error) from None


def _stored(value: Any, what: str) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_stored(item, what) for item in value)
    if isinstance(value, te.Expr | Index) or hasattr(value, "as_index"):
        size = to_index(value, what)
        to_size(size if size.hi >= 0 else -size, what)
        return size if size.value is None else size.const
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ModelError(f"{what} is a {type(value).__name__}; use numbers, strings, None and tuples of them")


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    return from_index(value) if isinstance(value, Index) else value
