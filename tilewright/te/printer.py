"""Expressions and loop nests as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.te import loops, nodes
from tilewright.te.index import Atom, Compound, Index, Opaque, Var
from tilewright.te.loops import Allocate, Block, Buffer, For, Function, If, Native, Prefetch, Store
from tilewright.te.nodes import Call, Const, Holds, IndexValue, Load, Node, Reduce, Storage

ATOMIC, _SUM, _COMPARISON = 9, 6, 3
INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", 7),
    "div": ("/", 7),
    "floordiv": ("//", 7),
    "floormod": ("%", 7),
}


class Printer:
    """Spells nodes. A large subexpression that occurs twice is named with `:=`, so text grows linearly."""

    prefix = ""  # Of `min` and `max` in an index.

    def __init__(self) -> None:
        self._shared: dict[Node, str | None] = {}

    def name(self, thing: Var | Storage) -> str:
        return thing.name

    def nodes(self, roots: Sequence[Node]) -> str:
        uses = Counter(child for node in nodes.walk(roots) for child in nodes.operands(node))
        self._shared = {node: None for node, count in uses.items() if count > 1 and node.depth > 3}
        return ", ".join(self._node(root) for root in roots)

    def index(self, index: Index) -> str:
        def leaf(atom: Var | Opaque) -> str:
            return self.name(atom) if isinstance(atom, Var) else self.opaque(atom.value)

        return format_index(index, leaf, self.prefix)

    def opaque(self, node: Node) -> str:
        return self._node(node, ATOMIC)

    def constant(self, node: Const) -> str:
        if node.dtype == "float32":
            return str(np.float32(node.value))
        return repr(node.value) if node.dtype in ("bool", "int32", "int64") else f"{node.dtype}({node.value!r})"

    def reducer(self, node: Reduce) -> str:
        return node.combiner.name

    def _node(self, node: Node, context: int = 0) -> str:
        if label := self._shared.get(node):
            return label
        text, strength = self._spell(node)
        if node in self._shared:
            self._shared[node] = f"t{sum(label is not None for label in self._shared.values())}"
            return f"({self._shared[node]} := {text})"
        return f"({text})" if strength < context else text

    def _spell(self, node: Node) -> tuple[str, int]:
        match node:
            case Const():
                return self.constant(node), ATOMIC
            case IndexValue(index):
                return self.index(index), ATOMIC if isinstance(index.atom, Var) else _SUM
            case Holds(index):
                return self._inequality(index), _COMPARISON
            case Load(source, indices):
                return f"{self.name(source)}[{', '.join(map(self.index, indices)) or '()'}]", ATOMIC
            case Reduce(_, sources, axes, position):
                ranges = " ".join(f"for {self.name(v)} in range({self.index(v.extent)})" for v in axes if v.extent)
                text = ", ".join(map(self._node, sources))
                if len(sources) > 1:
                    return f"{self.reducer(node)}(({text}) {ranges})[{position}]", ATOMIC
                return f"{self.reducer(node)}({text} {ranges})", ATOMIC
            case Call("select", (condition, a, b)):
                return f"select({self._node(condition)}, {self._node(a)}, {self._node(b)})", ATOMIC
            case Call("cast", (a,)):
                return f"{node.dtype}({self._node(a)})", ATOMIC
            case Call("bitcast", (a,)):
                return f"bitcast({self._node(a)}, {node.dtype})", ATOMIC
            case Call("fma", (a, b, c)):
                return f"{self._node(c, _SUM)} + {self._node(a, 7)} * {self._node(b, 8)}", _SUM
            case Call(op, (a, b)) if op in INFIX:
                symbol, strength = INFIX[op]
                left = self._node(a, strength + (strength == _COMPARISON))
                return f"{left} {symbol} {self._node(b, strength + 1)}", strength
            case Call(op):
                return f"{op}({', '.join(map(self._node, nodes.operands(node)))})", ATOMIC
        raise AssertionError(type(node))

    def _inequality(self, index: Index) -> str:
        loop_part, limit = index.partition({var for var in index.free if not var.is_size} or index.free)
        if all(scale < 0 for scale in loop_part.terms.values()):
            return f"{self.index(-loop_part)} < {self.index(limit + 1)}"
        return f"{self.index(loop_part)} >= {self.index(-limit)}"


def format_index(index: Index, leaf: Callable[[Any], str], prefix: str = "") -> str:
    """Python syntax, with `leaf` spelling the variables and opaque values."""

    def operand(part: Index) -> str:
        text = format_index(part, leaf, prefix)
        return text if isinstance(part.atom, Var) or text.isdigit() else f"({text})"

    def factor(atom: Atom, alone: bool) -> str:
        if not isinstance(atom, Compound):
            return leaf(atom)
        if atom.op in ("min", "max"):
            return (
                f"{prefix}{atom.op}({format_index(atom.left, leaf, prefix)}, {format_index(atom.right, leaf, prefix)})"
            )
        text = f"{operand(atom.left)} {atom.op} {operand(atom.right)}"
        return text if alone else f"({text})"

    parts = []
    for term, scale in sorted(index.sorted_terms(), key=lambda item: (item[1] < 0, -len(item[0]), -abs(item[1]))):
        factors = [factor(atom, len(term) == scale == 1) for atom in term]
        parts.append((scale, " * ".join(factors + [str(abs(scale))] * (abs(scale) != 1))))
    if index.const or not parts:
        parts.insert(0 if parts and parts[0][0] < 0 else len(parts), (index.const, str(abs(index.const))))
    head = "-" * (parts[0][0] < 0) + parts[0][1]
    return head + "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in parts[1:])


def format_node(node: Node) -> str:
    return Printer().nodes([node])


def format_function(function: Function) -> str:
    printer = _LoopPrinter()
    params = ", ".join(f"{printer.declare(buffer)}: {printer.type(buffer)}" for buffer in function.params)
    return "\n".join([f"def {function.name}({params}):", *printer.block(function.body, 1)])


class _LoopPrinter(Printer):
    """Numbers a name that is already in scope, so that two things never read as one."""

    def __init__(self) -> None:
        super().__init__()
        self._scope: dict[Any, str] = {}

    def name(self, thing: Var | Storage) -> str:
        return self._scope.get(thing, thing.name)

    def declare(self, thing: Var | Storage) -> str:
        taken, name, count = set(self._scope.values()), thing.name, 1
        while name in taken:
            name, count = f"{thing.name}_{count}", count + 1
        self._scope[thing] = name
        return name

    def type(self, buffer: Buffer) -> str:
        return f"{buffer.dtype}[{', '.join(map(self.index, buffer.dims))}]"

    def block(self, block: Block, depth: int) -> Iterator[str]:
        indent = "    " * depth
        if not block:
            yield f"{indent}pass"
        for stmt in block:
            outer_scope = dict(self._scope)
            match stmt:
                case Store(targets, values):
                    yield f"{indent}{self.nodes(targets)} = {self.nodes(values)}"
                case For(var, stop, body, kind, start):
                    bounds = self.index(stop) if start == 0 else f"{self.index(start)}, {self.index(stop)}"
                    yield f"{indent}for {self.declare(var)} in {'range' if kind == 'serial' else kind}({bounds}):"
                    yield from self.block(body, depth + 1)
                case If(condition, then, otherwise):
                    yield f"{indent}if {self.nodes([condition])}:"
                    yield from self.block(then, depth + 1)
                    if otherwise:
                        yield f"{indent}else:"
                        yield from self.block(otherwise, depth + 1)
                case Allocate(buffers, body):
                    for buffer in buffers:
                        yield f"{indent}{self.declare(buffer)} = allocate({self._allocation(buffer)})"
                    yield from self.block(body, depth)
                case Prefetch(target):
                    yield f"{indent}prefetch({self.nodes([target])})"
                case Native(function, _, addresses, values):
                    arguments = [f"&{self.nodes([a])}" for a in addresses] + [self.nodes([v]) for v in values]
                    yield f"{indent}{function}({', '.join(arguments)})"
            self._scope = outer_scope

    def _allocation(self, buffer: Buffer) -> str:
        text = self.type(buffer)
        if buffer.scope != "global":
            text += f', "{buffer.scope}"'
        if list(buffer.strides) != loops.row_major(buffer.dims):
            text += f", strides=[{', '.join(map(self.index, buffer.strides))}]"
        return text + f", copies={buffer.copies}" * (buffer.copies > 1) + ", swizzled" * buffer.swizzled
