"""Control flow, and sizes that values decide: the nodes that are no tensor expressions.

    measure(x, at=, limit=, defines=[n])    n is the integer at a position in x, which is read in row-major order.
    define(value=, limit=, defines=[n])     n is a formula of other sizes, which kernels are then spared.
    require(holds=, message=, assumed=)     Stops the model unless `holds >= 0`. If that is only `assumed`, the
                                            source model might have gone on.
    refit(x)                                x in a shape that has as many elements, as is checked when it runs.
    if(*operands, holds=, defines=)         Its first region if `holds >= 0`, and otherwise its second.
    while(going, *carried, *invariant, carried=, count=, defines=[trips, ...])

A *region* is a graph that takes a node's operands by position. It reads no other value from outside but constants, so
every pass works on it as on a whole graph. It may use any size that is defined where its node stands.

The region of a loop takes the number of the trip in place of `going`, which is a bool. It returns `going` and the
carried values for the next trip, and then one row of each stacked result. The loop ends when `going` is false, or after
`count` trips if that is given. It returns the carried values and the stacked results.

Where branches differ in a size, or trips do, the node defines a new one, which stands alone in the types of its
results. A size that a carried value has is the current one inside the loop, and the last one behind it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.relay_like.graph import DEFINE, IF, MEASURE, REFIT, REQUIRE, WHILE, Graph, Node, Value
from tilewright.relay_like.types import Dim, TensorType
from tilewright.runtime.sizing import MAX_VALUE
from tilewright.te.index import Index, Var, as_index

NUMBER, TRUTH = TensorType((), "int64"), TensorType((), "bool")
REGIONS = {IF: 2, WHILE: 1}
# Each attribute with its default, or with `...` if it has none.
ATTRIBUTES: dict[str, dict[str, Any]] = {
    MEASURE: {"at": 0, "limit": MAX_VALUE, "defines": ...},
    DEFINE: {"value": ..., "limit": MAX_VALUE, "defines": ...},
    REQUIRE: {"holds": ..., "message": "a guard fails", "assumed": False},
    REFIT: {},
    IF: {"holds": ..., "defines": ()},
    WHILE: {"carried": ..., "count": None, "defines": ...},
}


def as_signed(symbol: Var) -> Var:
    """Such a symbol may stand in formulas that the runtime works out, but in no type and no operator."""
    symbol.lo = -math.inf
    return symbol


def control_node(
    op: str,
    inputs: Sequence[Value] = (),
    results: Sequence[TensorType] = (),
    regions: Sequence[Graph] = (),
    sources: tuple[str, ...] = (),
    /,
    **given: Any,
) -> Node:
    """It is checked against the rules above."""
    attrs = {**ATTRIBUTES[op], **given}
    if stray := attrs.keys() - ATTRIBUTES[op].keys():
        raise ModelError(f"{op} has no attribute {min(stray)}")
    if missing := [name for name, value in attrs.items() if value is ...]:
        raise ModelError(f"{op} needs the attribute {missing[0]}")
    attrs = {name: _stored(op, name, value) for name, value in attrs.items()}
    node = Node(op, tuple(inputs), attrs, tuple(Value("", each) for each in results), sources, None, tuple(regions))
    if complaint := next(_complaints(node), None):
        raise ModelError(f"{op}: {complaint}")
    return node


def is_counted(loop: Node) -> bool:
    """Whether it makes all of its `count` trips."""
    conditions = loop.inputs[0], loop.regions[0].outputs[0]
    return loop.attrs["count"] is not None and all(x.data is not None and x.data.all() for x in conditions)


def bindings(node: Node, general: Sequence[Value], actual: Sequence[Sequence[Dim]]) -> dict[Var, Index]:
    """What the sizes that the node defines are, if the `general` values have these shapes."""
    pairs = [pair for value, shape in zip(general, actual) for pair in zip(value.shape, shape)]
    return {symbol: as_index(size) for dim, size in pairs if (symbol := as_index(dim).atom) in node.defines}


def row_shapes(loop: Node) -> list[Value]:
    """Values with the types of the rows of its stacked results."""
    stacked = loop.outputs[loop.attrs["carried"] :]
    return [Value("", TensorType(value.shape[1:], value.dtype)) for value in stacked]


def _stored(op: str, name: str, value: Any) -> Any:
    if name == "defines" and isinstance(value, tuple | list):
        value = tuple(as_index(each) if isinstance(each, Var) else each for each in value)
        if all(isinstance(each, Index) and isinstance(each.atom, Var) for each in value):
            return value
    elif name in ("value", "holds", "count") and isinstance(value, Index):
        return value if value.terms else value.const
    elif name in ("at", "limit", "carried"):
        if type(value) is int and 0 <= value <= MAX_VALUE:
            return value
    elif type(value) is {"message": str, "assumed": bool, "defines": tuple}.get(name, int):
        return value
    elif name == "count" and value is None:
        return None
    raise ModelError(f"the attribute {name} of {op} cannot be {value!r}")


def _complaints(node: Node) -> Iterator[str]:
    inputs, outputs, regions = node.inputs, node.outputs, node.regions
    if len(regions) != REGIONS.get(node.op, 0):
        yield f"it has {len(regions)} regions, and needs {REGIONS.get(node.op, 0)}"
    if any(value.type.layout for value in (*inputs, *outputs)):
        yield "its operands and results cannot have a layout"
    if any(symbol.lo < 0 for symbol in node.defines) and node.op not in (MEASURE, DEFINE):
        yield "a size that it defines is signed"
    if node.op in REGIONS:
        yield from (_of_branches if node.op == IF else _of_loop)(node)
        return
    wanted = {MEASURE: (1, 0, 1), DEFINE: (0, 0, 1), REQUIRE: (0, 0, 0), REFIT: (1, 1, 0)}[node.op]
    if (len(inputs), len(outputs), len(node.defines)) != wanted:
        yield "it takes {} operands, has {} results, and defines {} sizes".format(*wanted)
    if node.op == MEASURE and (
        dtypes.is_float(inputs[0].dtype) or as_index(inputs[0].type.size).lo <= node.attrs["at"]
    ):
        yield f"{inputs[0].type} has no integer at position {node.attrs['at']}"
    if node.op == REFIT and inputs[0].dtype != outputs[0].dtype:
        yield f"{inputs[0].type} cannot become {outputs[0].type}"


def _of_branches(node: Node) -> Iterator[str]:
    for region in node.regions:
        yield from _differences(node, "operands", region.inputs, node.inputs, {})
        sizes = bindings(node, node.outputs, [value.shape for value in region.outputs])
        yield from _differences(node, "results", node.outputs, region.outputs, sizes)
        if sizes.keys() != set(node.defines):
            yield "each size that it defines must stand alone in the type of a result"


def _of_loop(node: Node) -> Iterator[str]:
    [body], count = node.regions, node.attrs["carried"]
    if min(len(node.inputs), len(body.inputs), len(body.outputs)) <= count or not node.defines:
        yield f"it needs a condition, {count} carried values, and a size for its trips"
    if (node.inputs[0].type, body.inputs[0].type, body.outputs[0].type) != (TRUTH, NUMBER, TRUTH):
        yield "its conditions must be bool[], and the number of a trip int64[]"
    carried, rows, trips = body.inputs[1 : count + 1], row_shapes(node), node.defines[0]
    yield from _differences(node, "operands", body.inputs[count + 1 :], node.inputs[count + 1 :], {})
    yield from _differences(node, "results", node.outputs[:count], carried, {})
    defined = {trips}
    for what, general, actual in (
        ("carried values", carried, node.inputs[1 : count + 1]),
        ("carried values", carried, body.outputs[1 : count + 1]),
        ("rows", rows, body.outputs[count + 1 :]),
    ):
        sizes = bindings(node, general, [value.shape for value in actual])
        yield from _differences(node, what, general, actual, sizes)
        if trips in sizes or (what == "rows" and not defined.isdisjoint(sizes)):
            yield f"its {what} need sizes of their own"
        defined |= sizes.keys()
    lengths = [as_index(trips), *[node.attrs["count"]] * is_counted(node)]
    if defined != set(node.defines) or not all(x.shape and x.shape[0] in lengths for x in node.outputs[count:]):
        yield "a stacked result needs a row for each trip, and each other size that it defines a place in a result"


def _differences(
    node: Node, what: str, general: Sequence[Value], actual: Sequence[Value], sizes: Mapping[Var, Index]
) -> Iterator[str]:
    if len(general) != len(actual):
        yield f"it has {len(general)} {what} in one place, and {len(actual)} in another"
    for ours, theirs in zip(general, actual):
        shape = [as_index(dim).substitute(sizes) for dim in ours.shape]
        is_mixed = any(as_index(d).atom not in sizes and as_index(d).free & sizes.keys() for d in ours.shape)
        if is_mixed or (ours.dtype, shape) != (theirs.dtype, list(theirs.shape)):
            yield f"among its {what}, {theirs.type} does not fit {ours.type}"
