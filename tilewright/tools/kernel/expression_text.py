"""A task's tensor expression as the `te` code that makes it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.relay_like.planning.kernels import Task
from tilewright.te.expr import is_unbounded
from tilewright.te.index import Index, Var
from tilewright.te.nodes import Call, Combiner, Const, Load, Node, Reduce, Storage, conjuncts
from tilewright.te.printer import ATOMIC, INFIX, Printer
from tilewright.te.reducers import BUILT_IN
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations
from tilewright.tools.kernel.identifiers import Identifiers

WIDTH = 116
_WRAPPER = textwrap.TextWrapper(WIDTH, " " * 4, " " * 8, break_long_words=False, break_on_hyphens=False)
_BITWISE = {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "shl": "<<", "shr": ">>"}
_UNARY = ("abs", "exp", "log", "sqrt", "erf", "tanh", "sin", "cos", "floor", "ceil", "trunc", "round")
_FUNCTIONS = {**{op: op for op in (*_UNARY, "min", "max", "truncdiv", "truncmod")}, "pow": "power", "or": "any"}


class Unspellable(Exception):
    """The message says what the task has that `te.compute` cannot."""


class ExpressionText(Printer):
    """Checks on reads are left out, since `te.compute` puts them in again."""

    prefix = "te."

    def __init__(self, task: Task, tensors: Mapping[Tensor, str]) -> None:
        super().__init__()
        self._task, self._globals = task, Identifiers(tensors.values())
        self._names: dict[Var | Storage, str] = dict(tensors.items())
        self._reducers: dict[Combiner, str] = {}

    def lines(self) -> Iterator[str]:
        if not self._task.is_tunable:
            raise Unspellable("it is an assertion" if self._task.asserts else "it updates a state in place")
        for symbol in self._task.symbols:
            yield f'{self._declare(symbol, self._globals)} = te.var("{self.name(symbol)}")'
        for op in operations(tensor.op for tensor in self._task.outputs):
            first, name = op.outputs[0], self.name(op.outputs[0])
            if isinstance(op, PlaceholderOp):
                constant = ", constant=True" * op.constant
                yield f'{name} = te.placeholder({self._shape(first.dims)}, "{first.dtype}", "{name}"{constant})'
            elif isinstance(op, ComputeOp):
                yield from self._compute(op, name)
            else:
                raise Unspellable("it has hand-written loops or a scan")

    def _compute(self, op: ComputeOp, name: str) -> Iterator[str]:
        for axis in op.reduce_axis:
            if is_unbounded(axis.extent):
                raise Unspellable("the range of a reduction comes from data")
            if axis.var not in self._names:
                own = self._declare(axis.var, self._globals)
                yield f'{own} = te.reduce_axis((0, {self.index(axis.extent)}), "{own}")'
        if op.reduction and op.reduction.combiner.name not in BUILT_IN and op.reduction.combiner not in self._reducers:
            yield self._declare_reducer(op.reduction.combiner)
        scope = Identifiers(self._globals.taken)
        axes = ", ".join(self._declare(axis.var, scope) for axis in op.axis)
        body = self.nodes(op.body) if len(op.body) == 1 else f"({self.nodes(op.body)})"
        arguments = self._shape(op.outputs[0].dims), f"lambda{' ' * bool(axes)}{axes}: {body}", f'"{name}"'
        head = f"{', '.join(map(self.name, op.outputs))} = te.compute("
        if len(line := f"{head}{', '.join(arguments)})") <= WIDTH:
            yield line
            return
        yield head
        for argument in arguments:
            yield from _WRAPPER.wrap(f"{argument},")
        yield ")"

    def _declare_reducer(self, combiner: Combiner) -> str:
        self._reducers[combiner] = name = self._globals.new(combiner.name.removeprefix("custom_"))
        for side, parameters in (("a", combiner.left), ("b", combiner.right)):
            self._names |= {each.source: f"{side}[{n}]" for n, each in enumerate(parameters)}
        results, identity = self.nodes(combiner.results), self.nodes(combiner.identity)
        return f'{name} = te.comm_reducer(lambda a, b: [{results}], lambda *_: [{identity}], "{name}")'

    def _declare(self, var: Var, scope: Identifiers) -> str:
        self._names[var] = scope.new(var.name)
        return self._names[var]

    def _shape(self, dims: Sequence[Index]) -> str:
        return f"({', '.join(map(self.index, dims))}{',' * (len(dims) == 1)})"

    def name(self, thing: Var | Storage) -> str:
        return self._names[thing]

    def constant(self, node: Const) -> str:
        return f'te.const({_number(node)}, "{node.dtype}")'

    def opaque(self, node: Node) -> str:
        return self._node(node, ATOMIC) + '.astype("int64")' * (node.dtype != "int64")

    def _operands(self, args: Sequence[Node], strengths: Sequence[int] = (0, 0)) -> list[str]:
        """A number needs no dtype beside an operand that has one."""
        is_bare = not all(isinstance(x, Const) for x in args)
        return [_number(x) if is_bare and isinstance(x, Const) else self._node(x, n) for x, n in zip(args, strengths)]

    def _spell(self, node: Node) -> tuple[str, int]:
        match node:
            case Load(source) if not isinstance(source, Tensor):
                return self.name(source), ATOMIC
            case Reduce(combiner, sources, axes, position):
                terms, over = ", ".join(map(self._node, sources)), ", ".join(map(self.name, axes))
                if combiner in self._reducers:
                    return f"{self._reducers[combiner]}([{terms}], axis=[{over}])[{position}]", ATOMIC
                return f"te.{combiner.name}({terms}, axis={over if len(axes) == 1 else f'[{over}]'})", ATOMIC
            case Call("require", args):
                return self._node(args[-1], ATOMIC), ATOMIC
            case Call("select", (condition, *sides)):
                return f"te.select({', '.join([self._node(condition), *self._operands(sides)])})", ATOMIC
            case Call("and"):
                return f"te.all({', '.join(map(self._node, conjuncts(node)))})", ATOMIC
            case Call("not" | "neg" as op, (a,)):
                return f"{'~' if op == 'not' else '-'}{self._node(a, ATOMIC)}", ATOMIC - 1
            case Call("cast", (a,)):
                return f'{self._node(a, ATOMIC)}.astype("{node.dtype}")', ATOMIC
            case Call("bitcast", (a,)):
                return f'te.reinterpret({self._node(a)}, "{node.dtype}")', ATOMIC
            case Call(op, args) if op in _FUNCTIONS:
                return f"te.{_FUNCTIONS[op]}({', '.join(self._operands(args))})", ATOMIC
            case Call(op, args) if op in _BITWISE:
                return f" {_BITWISE[op]} ".join(self._operands(args, (ATOMIC, ATOMIC))), 0
            case Call(op, args) if op in INFIX:
                symbol, strength = INFIX[op]
                left = strength + (node.dtype == "bool")  # Comparisons do not chain.
                return f" {symbol} ".join(self._operands(args, (left, strength + 1))), strength
            case Call(op):
                raise Unspellable(f"it uses the operation {op}")
        return super()._spell(node)


def _number(node: Const) -> str:
    if not math.isfinite(node.value):
        return f'float("{node.value}")'
    return str(np.float32(node.value)) if node.dtype == "float32" else repr(node.value)
