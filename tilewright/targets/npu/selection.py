"""Instruction selection for the vector unit: from an expression to the passes that compute it.

The fused instructions are declared by their meaning, with the very formulas that the graph's operators use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tilewright import dtypes, te
from tilewright.errors import ScheduleError
from tilewright.relay_like.ops.fixed_point import high_product, shift_right
from tilewright.relay_like.ops.quantized import ADD_HEADROOM, clamp, round_between
from tilewright.runtime.npu.isa import ITEMSIZES, InstructionError
from tilewright.runtime.npu.operations import VECTOR_OPS, check_types
from tilewright.te import loops, nodes
from tilewright.te.index import Opaque
from tilewright.te.nodes import Call, Const, IndexValue, Load, Node

_COMMUTATIVE = ("add", "mul", "min", "max", "bit_and")
_DTYPES = {"i": "int32", "f": "float32", "d": "float64"}


@dataclass(frozen=True)
class Pass:
    """One instruction. An operand is a load, a number, or the result of an earlier pass."""

    op: str
    result: Node
    operands: tuple[Node, ...]


def select(root: Node) -> list[Pass]:
    """The last pass gives `root`."""
    passes: dict[Node, Pass] = {}

    def visit(node: Node) -> None:
        if node not in passes and not is_operand(node):
            op, operands = _instruction(node)
            for operand in operands[op == "lookup" :]:
                visit(operand)
            check_instruction(op, node.dtype, *(operand.dtype for operand in operands))
            passes[node] = Pass(op, node, tuple(operands))

    visit(root)
    return list(passes.values()) or [Pass("copy", root, (root,))]


def check_instruction(op: str, *types: str) -> None:
    """The types are those of the result, and then of each operand."""
    try:
        check_types(op, types)
    except InstructionError:
        raise ScheduleError(f"the vector unit has no {op} from {', '.join(types[1:])} to {types[0]}") from None


def is_operand(node: Node) -> bool:
    return isinstance(node, Const | IndexValue | Load) and not node.children


def _instruction(node: Node) -> tuple[str, Sequence[Node]]:
    if node.dtype not in ITEMSIZES:
        raise ScheduleError(f"the NPU has no {node.dtype}")
    narrowed = node.args[0] if _is_cast(node, "int32", None) and isinstance(node, Call) else node
    for op, meaning, operands in _fused():
        if (found := _unify(meaning, narrowed, {}, frozenset(operands))) is not None:
            return op, [_unwidened(found.get(each, each)) for each in operands]
    match node:
        case Load():
            looked_up = [(term, scale) for term, scale in loops.offset(node).terms.items() if term[-1].opaque]
            match looked_up:
                case [((Opaque(value=Node(dtype="uint8") as index),), 1)]:
                    return "lookup", [node, index]
        case Call("cast", args):
            return "copy", args
        case Call("fma", (a, b, c)):
            return "add", [nodes.call("mul", a, b), c]
        case Call(op, args) if op in VECTOR_OPS:
            return op, args
        case Call(op):
            raise ScheduleError(f"the vector unit has no {op}")
    raise ScheduleError("an index depends on data, and the NPU can only look bytes up in a table of 256")


def _is_cast(node: Node, source: str | None, result: str | None) -> bool:
    """Between integers, from or to a given dtype, the other having no more than 32 bits."""
    if not (isinstance(node, Call) and node.op == "cast"):
        return False
    ends = node.args[0].dtype, node.dtype
    small = all(dtypes.is_integer(dtype) and dtypes.BITS[dtype] <= 32 for dtype in ends)
    return small and source in (None, ends[0]) and result in (None, ends[1])


def _unwidened(node: Node) -> Node:
    """A fused instruction widens its integer operands itself."""
    return node.children[0] if _is_cast(node, None, "int32") else node


def _unify(meaning: Node, node: Node, found: dict[Node, Node], free: frozenset[Node]) -> dict[Node, Node] | None:
    if meaning.dtype != node.dtype:
        return None
    if meaning in found or isinstance(meaning, Const):
        return found if found.get(meaning, meaning) is node else None
    if meaning in free:
        return found | {meaning: node}
    if not (isinstance(meaning, Call) and isinstance(node, Call) and meaning.op == node.op):
        return None
    for args in (node.args, node.args[::-1]) if node.op in _COMMUTATIVE else (node.args,):
        attempt: dict[Node, Node] | None = found
        for pair in zip(meaning.args, args):
            attempt = None if attempt is None else _unify(*pair, attempt, free)
        if attempt is not None:
            return attempt | {meaning: node}
    return None


def _rescale(x: Any, left: Any, multiplier: Any, right: Any, mask: Any) -> Any:
    return shift_right(high_product(x if left is None else x * left, multiplier), right, mask)


def _requantize(x: Any, bias: Any, scale: Any, *rest: Any) -> Any:
    return round_between(
        (x if bias is None else x + bias).astype(scale.dtype) * scale, *rest, away=scale.dtype == "float64"
    )


def _requantize_twice(x: Any, bias: Any, *rest: Any) -> Any:
    return clamp(_rescale(x if bias is None else x + bias, *rest[:4]), *rest[4:])


def _add_float32(*operands: Any) -> Any:
    terms = operands[:3], operands[3:6]
    a, b = ((q if zero is None else q - zero).astype("float32") * scale for q, zero, scale in terms)
    return round_between(a + b, *operands[6:], away=False)


def _add_fixed(*operands: Any) -> Any:
    a, b = (_rescale(q - zero << ADD_HEADROOM, None, *rest) for q, zero, *rest in (operands[:5], operands[5:10]))
    return clamp(_rescale(a + b, *operands[10:14]), *operands[14:])


# Each with a letter for the dtype of each operand. A hyphen is a bias or a zero point that the expression lacks.
# The largest go first.
_FUSED: list[tuple[str, Callable[..., Any], Sequence[str]]] = [
    ("add_fixed", _add_fixed, ["i" * 17]),
    ("add_float32", _add_float32, ["iifiifffi", "i-fi-fffi"]),
    ("requantize_float32", _requantize, ["iifffi", "i-fffi"]),
    ("requantize_once", _requantize, ["iidddi", "i-dddi"]),
    ("requantize_twice", _requantize_twice, ["i" * 9, "i-" + "i" * 7]),
    ("rescale", _rescale, ["i" * 5]),
    ("round_even", partial(round_between, away=False), ["fffi", "dddi"]),
    ("round_away", partial(round_between, away=True), ["fffi", "dddi"]),
]


@cache
def _fused() -> list[tuple[str, Node, list[Node]]]:
    def forms() -> Iterator[tuple[str, Node, list[Node]]]:
        for op, formula, signatures in _FUSED:
            for letters in signatures:
                operands = [te.placeholder((), _DTYPES[each])[()] if each in _DTYPES else None for each in letters]
                yield op, formula(*operands).node, [nodes.const(0, "int32") if x is None else x.node for x in operands]

    return list(forms())
