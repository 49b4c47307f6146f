"""Tensor expressions as text that depends on what they compute and not on any name. Its hash keys tuning records."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.te import loops, nodes
from tilewright.te.builder import ExternOp
from tilewright.te.expr import Unbounded
from tilewright.te.index import Var
from tilewright.te.loops import Allocate, Block, For, Native
from tilewright.te.nodes import Const, Reduce, Storage
from tilewright.te.printer import Printer
from tilewright.te.recurrence import ScanOp, StateOp
from tilewright.te.reducers import BUILT_IN
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor, operations


def canonical_text(outputs: Sequence[Tensor]) -> str:
    printer = _Anonymous()
    text = _print(outputs, printer)
    # A kernel takes its sizes in the order of their making, and is scheduled for their typical values.
    symbols = sorted(printer.symbols, key=lambda symbol: symbol.order)
    return text + "".join(f"\nfor {printer.name(symbol)} near {symbol.typical}" for symbol in symbols)


def symbols_in_order(outputs: Sequence[Tensor]) -> list[Var]:
    """The symbolic integers, in the order in which the text first has them."""
    printer = _Anonymous()
    _print(outputs, printer)
    return printer.symbols


def _print(outputs: Sequence[Tensor], printer: _Anonymous) -> str:
    lines = []
    for op in operations(tensor.op for tensor in outputs):
        head = ", ".join(map(printer.declare, op.outputs))
        if isinstance(op, ComputeOp):
            axes = ", ".join(printer.name(axis.var) for axis in op.axis)
            lines.append(f"{head} = lambda {axes}: {printer.nodes(op.body)}")
        elif isinstance(op, ExternOp):
            lines.append(f"{head} = extern {printer.block(op.body)}")
        elif isinstance(op, ScanOp | StateOp):
            lines.append(f"{head} = {'scan' if op.inputs else 'state'} {', '.join(map(printer.name, op.inputs))}")
        else:
            lines.append(f"{head} = {'constant' if isinstance(op, PlaceholderOp) and op.constant else 'input'}")
    return "\n".join([*lines, f"return {', '.join(map(printer.name, outputs))}"])


class _Anonymous(Printer):
    def __init__(self) -> None:
        super().__init__()
        self._names: dict[Var | Storage, str] = {}
        self._counts = {"x": 0, "i": 0, "n": 0}

    @property
    def symbols(self) -> list[Var]:
        return [thing for thing in self._names if isinstance(thing, Var) and thing.is_size]

    def name(self, thing: Var | Storage) -> str:
        if isinstance(thing, Unbounded):
            return "unbounded"
        if thing not in self._names:
            letter = "x" if isinstance(thing, Storage) else "n" if thing.is_size else "i"
            self._names[thing] = f"{letter}{self._counts[letter]}"
            self._counts[letter] += 1
        return self._names[thing]

    def declare(self, storage: Storage) -> str:
        return f"{self.name(storage)}: {storage.dtype}[{', '.join(map(self.index, storage.dims))}]"

    def constant(self, node: Const) -> str:
        # Python's repr is exact, and unlike NumPy's has no options and does not change between versions.
        return repr(node.value) if node.dtype in ("float32", "int64") else f"{node.dtype}({node.value!r})"

    def reducer(self, node: Reduce) -> str:
        combiner = node.combiner
        if combiner.name in BUILT_IN:
            return combiner.name
        return f"reduce[{_Anonymous().nodes([*combiner.left, *combiner.right, *combiner.results, *combiner.identity])}]"

    def block(self, block: Block) -> str:
        parts = []
        for stmt in block:
            words = [type(stmt).__name__]
            match stmt:
                case For(var, kind=kind):
                    words += [kind, self.name(var), self.nodes([nodes.index_value(var.extent or stmt.stop)])]
                case Allocate(buffers):
                    words += map(self.declare, buffers)
                case Native(function, source):
                    words += [function, repr(source)]
            parts.append(" ".join([*words, self.nodes(loops.expressions(stmt)), *map(self.block, loops.blocks(stmt))]))
        return f"{{{'; '.join(parts)}}}"
