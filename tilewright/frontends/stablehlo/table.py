"""The table of converters. A converter's signature says what it supports, so that is known before it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import BaseConverter, F, narrowed, registering
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.stablehlo.blocks import Body, Operation
from tilewright.frontends.stablehlo.operands import Operand, compact, stretched, whole
from tilewright.frontends.symbolic.integers import as_size, assume, is_exact
from tilewright.relay_like.ops.checks import check_same

# What a converter is given for an operand that is a broadcast:
#   "whole"        the broadcast's result
#   "elementwise"  the broadcast's operand, and its own result is broadcast instead
#   "lazy"         a `Stretched`
Takes: TypeAlias = Literal["whole", "elementwise", "lazy"]

# These are promises, permissions to round more than we do, or say how a custom call is made.
HINTS = {
    *("precision_config", "indices_are_sorted", "unique_indices", "is_stable", "no_inline", "sharding"),
    *("known_expanding_dimensions", "known_nonexpanding_dimensions", "arg_attrs", "res_attrs"),
    *("api_version", "backend_config", "has_side_effect"),
    *("operand_layouts", "result_layouts", "output_operand_aliases"),
}
_SUPPLIED = ("dtype", "shape", "bodies")


@dataclass(frozen=True)
class Converter(BaseConverter):
    takes: Takes
    check: Callable[[Operation], object] | None = None

    def check_operation(self, operation: Operation) -> None:
        for name, value in operation.attributes.items():
            if name in _SUPPLIED or (name not in self.keywords and name not in HINTS):
                raise UnsupportedError(f"the attribute {name} = {str(value)[:80]} is not supported")
        try:
            # MLIR's verifier has seen to this, but for composites and custom calls.
            self.signature.bind(
                None, *operation.operands, **self.accepted({**operation.attributes, **dict.fromkeys(_SUPPLIED)})
            )
        except TypeError as error:
            raise ModelError(str(error)) from None
        if self.check:
            self.check(operation)

    def run(
        self, b: FoldingBuilder, operation: Operation, operands: Sequence[Operand], bodies: Sequence[Body]
    ) -> list[Operand]:
        types = operation.types
        if types and all(0 in each.shape and None not in each.shape for each in types):
            return [b.constant(np.empty(each.sizes), each.dtype) for each in types]
        keywords = self.accepted({**operation.attributes, "bodies": bodies, "dtype": types[0].dtype if types else None})
        if "shape" in self.keywords:
            keywords["shape"] = types[0].sizes
        if self.takes == "elementwise":
            results = [self._run_elementwise(b, operands, keywords)]
        else:
            given = operands if self.takes == "lazy" else [whole(b, x) for x in operands]
            found = self.call(b, *given, **keywords)
            results = list(found) if isinstance(found, list | tuple) else [found]
        if len(results) != len(types):
            raise ModelError(f"it lists {len(types)} results, and has {len(results)}")
        for declared, x in zip(types, results):
            if not declared.allows(x):
                raise ModelError(f"its result is declared as {declared}, but is {x.dtype}{list(x.shape)}")
        return results

    def _run_elementwise(self, b: FoldingBuilder, operands: Sequence[Operand], keywords: Mapping[str, Any]) -> Operand:
        shape, *others = dict.fromkeys(x.shape for x in operands if x.shape) or [()]
        for other in others:
            complaint, pairs = f"its operands have the shapes {list(shape)} and {list(other)}", list(zip(shape, other))
            if len(shape) != len(other) or not all(x == y or is_exact(x) or is_exact(y) for x, y in pairs):
                check_same(shape, other, complaint)
            if not all(assume(as_size(x) == as_size(y), "its operands differ in shape") for x, y in pairs):
                raise ModelError(complaint)
            operands = [b.reshape_to(whole(b, x), shape) if x.shape == other else x for x in operands]
        result = self.call(b, *map(compact, operands), **keywords)
        return stretched(narrowed(b, result, operands[0].dtype) if self.in_float32 else result, shape)


CONVERTERS: dict[str, Converter] = {}


def converter(*kinds: str, lazy: bool = False, check: Callable[[Operation], object] | None = None) -> Callable[[F], F]:
    """Register a function as the meaning of some operations: `add`, `chlo.erf`, or `@name` for a custom call.

    It takes the builder and then the operands, and returns a value or a sequence of them. Its keyword-only parameters
    are the attributes that it reads; an operation that has any other is refused. `dtype` and `shape` receive those of
    the first result, and `bodies` the regions or the functions that it calls. `check` may refuse an operation when
    the module is read.
    """
    return registering(CONVERTERS, kinds, Converter, takes="lazy" if lazy else "whole", check=check)


def elementwise(*kinds: str, in_float32: bool = False) -> Callable[[F], F]:
    """The same for a function whose operands broadcast. With `in_float32`, 16-bit floats are rounded only once."""
    return registering(CONVERTERS, kinds, Converter, takes="elementwise", in_float32=in_float32)
