"""What the small functions inside reductions, sorts and scatters compute, where that has a faster form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.stablehlo.blocks import Block, Body, Operation
from tilewright.frontends.stablehlo.operands import Operand, compact, stretched, whole
from tilewright.relay_like import Value

MAX_SCALAR_OPERATIONS = 250

_ON_BOOLS = {"or": "maximum", "add": "maximum", "and": "minimum", "multiply": "minimum"}


class SortKey(NamedTuple):
    name: str  # Of the value that the comparator computes from its left element.
    descending: bool
    total_order: bool


def spelled(block: Block, name: str, depth: int = 1) -> Any:
    """A value as nested tuples such as `("add", 0, 1)`, for `match`. An argument is its position.

    A comparison goes by its direction. What lies deeper than `depth`, or outside the block, is its name.
    """
    if name in block.arguments:
        return block.arguments.index(name)
    if not depth or (operation := block.producers.get(name)) is None:
        return name
    kind = operation.attributes["comparison_direction"] if operation.kind == "compare" else operation.kind
    return (kind, *[spelled(block, each, depth - 1) for each in operation.operands])


def check_scalar_regions(operation: Operation) -> None:
    """A function of scalars is run on whole tensors, for which all that it does must be elementwise."""
    for block in operation.regions:
        if block.size > MAX_SCALAR_OPERATIONS:
            raise UnsupportedError(f"its body has more than {MAX_SCALAR_OPERATIONS} operations")
        for kind, converter in block.converters.items():
            if converter.takes != "elementwise" and kind not in ("constant", "call"):
                raise UnsupportedError(f"its body uses {kind}, which is not elementwise")


def promoted(b: FoldingBuilder, body: Body, values: Sequence[Value]) -> list[Value]:
    """A reduction may work in wider dtypes than its operands have."""
    if len(body.block.types) != 2 * len(values) or len(body.block.results) != len(values):
        raise ModelError(f"its body does not combine {len(values)} pairs of values")
    return [b.convert(x, declared.dtype) for x, declared in zip(values, body.block.types)]


def applied(b: FoldingBuilder, body: Body, arguments: Sequence[Value]) -> list[Value]:
    """The body at each element of its arguments. Those have one shape, or are scalars."""
    shape = max(map(shape_of, arguments), key=len)
    results: list[Operand] = [stretched(compact(x), shape) for x in body.run(b, arguments)]
    return [whole(b, x) for x in results]


def combiner(block: Block, position: int = 0) -> str | None:
    """The operator that makes one result from the old and the new value alone: `new`, `old`, `add` and so on."""
    old, new = position, position + len(block.results)
    match spelled(block, block.results[position]):
        case int(only) if only in (old, new):
            return "old" if only == old else "new"
        case ("subtract", left, right) if (left, right) == (old, new):
            return "subtract"
        case ("add" | "multiply" | "minimum" | "maximum" | "and" | "or" as kind, *both) if set(both) == {old, new}:
            return _ON_BOOLS.get(kind, kind) if block.types[position].dtype == "bool" else kind
    return None


def extreme_of(block: Block) -> str | None:
    """`maximum` or `minimum` if this is the body of JAX's argmax or argmin, whose arguments are two (value, index)."""
    if any(each.attributes.get("compare_type") == "TOTALORDER" for each in block.operations):
        return None
    found = [spelled(block, name, 4) for name in block.results]
    for direction, extreme in (("GT", "maximum"), ("LT", "minimum")):
        # No integer is a NaN, so for those the test may have been folded away.
        plain = [] if "float" in block.types[0].dtype else [(direction, 0, 2)]
        for wins in (("or", (direction, 0, 2), ("NE", 0, 0)), *plain):
            if found == [("select", wins, 0, 2), ("select", ("or", wins, ("and", ("EQ", 0, 2), ("LT", 1, 3))), 1, 3)]:
                return extreme
    return None


def sort_keys(block: Block) -> list[SortKey]:
    """The keys, the most significant first, of a comparator `a0 < b0 or (a0 == b0 and (a1 < b1 or ...))`."""

    @cache
    def mirrors(left: str, right: str) -> bool:
        """Whether `right` is to the right element what `left` is to the left one. Arguments alternate."""
        if left in block.arguments:
            return (at := block.arguments.index(left)) % 2 == 0 and block.arguments[at + 1] == right
        first, second = block.producers.get(left), block.producers.get(right)
        if first is None or second is None:
            return left == right
        same = [
            (x.kind, x.types, x.regions, _attributes(x), x.results.index(y))
            for x, y in ((first, left), (second, right))
        ]
        return same[0] == same[1] and all(map(mirrors, first.operands, second.operands))

    def comparison(name: str, *directions: str) -> Operation:
        found = block.producers.get(name)
        if not (found and found.attributes.get("comparison_direction") in directions and mirrors(*found.operands)):
            raise UnsupportedError("its comparator does not compare keys of the two elements with < or >")
        return found

    def key(test: Operation) -> SortKey:
        descending = test.attributes["comparison_direction"] == "GT"
        return SortKey(test.operands[0], descending, test.attributes.get("compare_type") == "TOTALORDER")

    keys, rest = [], block.results[0]
    while (either := block.producers.get(rest)) and either.kind == "or":
        strict, tie = comparison(either.operands[0], "LT", "GT"), block.producers.get(either.operands[1])
        equal = comparison(tie.operands[0] if tie and tie.kind == "and" else "", "EQ")
        if not tie or not mirrors(equal.operands[0], strict.operands[1]) or key(equal)[2] != key(strict)[2]:
            raise UnsupportedError("its comparator breaks ties of other keys than it compares")
        keys.append(key(strict))
        rest = tie.operands[1]
    return [*keys, key(comparison(rest, "LT", "GT"))]


def _attributes(operation: Operation) -> dict[str, Any]:
    """In a form that can be compared. A constant in a function of scalars is small."""
    return {name: x.tobytes() if hasattr(x, "tobytes") else x for name, x in operation.attributes.items()}
