"""Writing loops by hand, for operations that have no tensor expression and for tensor intrinsics."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tilewright import dtypes
from tilewright.errors import ExpressionError
from tilewright.te import loops, nodes
from tilewright.te.expr import Expr, Operand, Size, const, from_index, to_index, to_node
from tilewright.te.functions import to_condition
from tilewright.te.index import ZERO, Index, Var, span
from tilewright.te.loops import Allocate, Block, Buffer, For, If, LoopKind, Native, Stmt, Store
from tilewright.te.nodes import Load, Node, Reduce, Storage
from tilewright.te.races import find_race, updates_by_data
from tilewright.te.safety import check_reads
from tilewright.te.tensor import Operation, Tensor, element, to_dims

_LOOP_KINDS: dict[str, LoopKind] = {
    "serial": "serial",
    "parallel": "parallel",
    "unroll": "unrolled",
    "vectorize": "vectorized",
}


class View:
    """Memory as hand-written loops see it: read `view[i, j]`, or assign to it."""

    def __init__(self, builder: LoopBuilder, storage: Storage, *, writable: bool) -> None:
        self._builder, self.storage, self.writable = builder, storage, writable
        self.dtype = storage.dtype
        self.shape = tuple(map(from_index, storage.dims))

    def __repr__(self) -> str:
        return f"the view of {self.storage.name}"

    @property
    def strides(self) -> tuple[Any, ...]:
        """The distance between neighbours along each dimension, in elements."""
        storage = self.storage
        return tuple(map(from_index, storage.strides if isinstance(storage, Buffer) else loops.row_major(storage.dims)))

    def __getitem__(self, indices: Any) -> Any:
        return element(self.storage, indices)

    def __setitem__(self, indices: Any, value: Operand) -> None:
        target = element(self.storage, indices)
        if not isinstance(target, Expr):
            target.refuse()
        if not self.writable:
            raise ExpressionError(f"{self.storage.name} is an input, and cannot be written")
        node = const(value, self.dtype).node if type(value) in (int, float, bool) else to_node(value)
        if node.dtype != self.dtype and (node.reads or node.dtype != nodes.INDEX_DTYPE):
            raise ExpressionError(f"{target} is a {self.dtype}, but `{node}` is a {node.dtype}; use .astype()")
        self._builder.store(target.node, nodes.cast(node, self.dtype))


@dataclass
class _Scope:
    statements: list[Stmt] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    var: Var | None = None
    facts: tuple[Node, ...] = ()

    def block(self) -> Block:
        body = tuple(self.statements)
        return (Allocate(tuple(self.buffers), body),) if self.buffers and body else body


class LoopBuilder:
    """Records statements in the order in which Python runs them.

    An expression such as `out[i] + 1` reads memory in the statement that uses it. To keep a value while memory
    changes, name it with `let`. Reads and writes that may be out of bounds are checked as the kernel runs.
    """

    def __init__(self, name: str, visible: Sequence[Storage]) -> None:
        self._name, self._visible = name, set(visible)
        self._scopes = [_Scope()]
        self._last_if: tuple[int, _Scope, Node] | None = None

    @contextmanager
    def for_range(self, begin: Size, end: Size, name: str = "i", kind: str = "serial") -> Iterator[Expr]:
        """A loop from `begin` up to `end`. The iterations of a parallel or a vector loop must be independent."""
        if kind not in _LOOP_KINDS:
            raise ExpressionError(f"for_range: the kind {kind!r} is not one of {', '.join(_LOOP_KINDS)}")
        start, stop = (self._settled(to_index(bound, "a loop bound")) for bound in (begin, end))
        length = stop - start
        reach = None if length.opaque else span(length, frozenset(v for v in length.free if not v.is_size))
        if kind == "unroll" and length.value is None:
            raise ExpressionError(f"for_range: a loop of length {length} cannot be unrolled; it is not a constant")
        var = Var(str(name), reach[0] + reach[1] if reach else 1 << 62)
        with self._scope(_Scope(var=var, facts=tuple(nodes.conjuncts(nodes.holds(length - 1 - var))))) as scope:
            yield Expr(nodes.index_value(start + var))
        if (body := scope.block()) and length.hi > 0:
            loop = For(var, length, body, _LOOP_KINDS[kind])
            if kind in ("parallel", "vectorize"):
                self._check_independent(loop, kind)
                if updates_by_data(loop):  # Only one at a time is right for all data.
                    loop = replace(loop, kind="serial")
            self._emit(loop)

    @contextmanager
    def if_scope(self, condition: Operand) -> Iterator[None]:
        [test] = self._checked([to_condition(condition, "if_scope")])
        with self._scope(_Scope(facts=self._lasting(test))) as scope:
            yield
        self._emit(If(test, scope.block()))
        self._last_if = len(self._scopes[-1].statements), self._scopes[-1], test

    @contextmanager
    def else_scope(self) -> Iterator[None]:
        parent = self._scopes[-1]
        if self._last_if is None or self._last_if[0] != len(parent.statements) or self._last_if[1] is not parent:
            raise ExpressionError("else_scope must directly follow an if_scope")
        with self._scope(_Scope(facts=self._lasting(nodes.call("not", self._last_if[2])))) as scope:
            yield
        assert isinstance(parent.statements[-1], If)
        parent.statements[-1] = replace(parent.statements[-1], otherwise=scope.block())
        self._last_if = None

    def allocate(self, dtype: Any, shape: Size | Sequence[Size] = (), name: str = "scratch") -> View:
        """A buffer that lives to the end of the enclosing block. Its contents start out arbitrary."""
        buffer = Buffer(str(name), dtypes.dtype_name(dtype), to_dims(shape, name))
        self._scopes[-1].buffers.append(buffer)
        return View(self, buffer, writable=True)

    def let(self, value: Operand, name: str = "value") -> Expr:
        """The value that an expression has now."""
        cell = self.allocate(to_node(value).dtype, (), name)
        cell[()] = value
        return Expr(nodes.load(cell.storage, ()))

    def call_llvm(self, source: str, function: str, *args: View | Operand) -> None:
        """Call the void `function` that `source` defines in LLVM IR. A view is passed as a pointer to its start.

        Views come first. Other arguments are passed by value: sizes, strides and Python ints as i64. A comment
        line such as `; requires: avx2` makes building for a CPU without that feature an error; without the line,
        LLVM may end the process at an instruction that the CPU lacks.
        """
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", function):
            raise ExpressionError(f"call_llvm: {function!r} is not an identifier")
        views = [arg for arg in args if isinstance(arg, View)]
        values = [arg for arg in args[len(views) :] if not isinstance(arg, View)]
        if len(views) + len(values) != len(args):
            raise ExpressionError(f"call_llvm: the views that {function} takes must come before its other arguments")
        addresses = tuple(nodes.load(view.storage, [ZERO] * len(view.shape)) for view in views)
        scalars = [nodes.const(x, nodes.INDEX_DTYPE) if type(x) is int else to_node(x) for x in values]
        self._check_scope(addresses)
        self._emit(Native(function, source, addresses, tuple(self._checked(scalars))))

    def store(self, target: Node, value: Node) -> None:
        target, value = self._checked([target, value])
        if isinstance(target, nodes.Call):
            # The check on the address moves to the value, which is computed before anything is written.
            value, target = nodes.call("require", *target.args[:-1], value), target.args[-1]
        assert isinstance(target, Load)
        self._emit(Store((target,), (value,)))

    def finish(self) -> Block:
        return self._scopes[0].block()

    @contextmanager
    def _scope(self, scope: _Scope) -> Iterator[_Scope]:
        self._scopes.append(scope)
        try:
            yield scope
        finally:
            self._scopes.pop()

    def _emit(self, stmt: Stmt) -> None:
        self._scopes[-1].statements.append(stmt)

    def _check_independent(self, loop: For, kind: str) -> None:
        outer = [scope.var for scope in self._scopes if scope.var]
        if race := find_race(loop, outer, [fact for scope in self._scopes for fact in scope.facts]):
            raise ExpressionError(
                f"{self._name}: the loop {loop.var.name} cannot be of kind {kind!r}, since its iterations would run at "
                f"once, and {race}.\n  Make it serial, or give each iteration elements of its own: allocate a scalar "
                "inside the loop, and keep partial results apart for a serial loop or te.sum to combine."
            )

    def _settled(self, index: Index) -> Index:
        """A loop bound that reads memory is read once, before the loop."""
        self._check_scope([nodes.index_value(index)])
        return to_index(self.let(index, "bound"), "a loop bound") if index.opaque else index

    @staticmethod
    def _lasting(condition: Node) -> tuple[Node, ...]:
        """What stays known inside a branch. A fact about memory may not, so an unknown stands in for it."""
        return tuple(_UNKNOWN if fact.reads else fact for fact in nodes.conjuncts(condition))

    def _checked(self, roots: Sequence[Node]) -> list[Node]:
        self._check_scope(roots)
        if any(scope.var and scope.var.extent is not None and scope.var.extent.hi <= 0 for scope in self._scopes):
            return list(roots)
        return check_reads(self._name, roots, tuple(fact for scope in self._scopes for fact in scope.facts))

    def _check_scope(self, roots: Sequence[Node]) -> None:
        variables = {scope.var for scope in self._scopes}
        memory = self._visible.union(*[scope.buffers for scope in self._scopes])
        for root in roots:
            strays = [v.name for v in root.free if not v.is_size and v not in variables]
            strays += [storage.name for storage in root.reads - memory]
            if strays:
                raise ExpressionError(f"{self._name}: `{root}` uses {min(strays)}, which is not in scope there")
            if any(isinstance(node, Reduce) for node in nodes.walk([root])):
                raise ExpressionError(f"{self._name}: hand-written loops cannot hold a reduction; write it as a loop")


_UNKNOWN = nodes.load(Buffer("unknown", "bool", ()), ())

Emitter: TypeAlias = Callable[[LoopBuilder, list[View], list[View]], None]


def check_emitter(emitter: Emitter, name: str) -> None:
    try:
        inspect.signature(emitter).bind("builder", "ins", "outs")
    except TypeError:
        raise ExpressionError(f"{name}: its loops come from a function, called as emit(builder, ins, outs)") from None


def write_loops(emitter: Emitter, name: str, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> Block:
    builder = LoopBuilder(name, [*inputs, *outputs])
    ins = [View(builder, storage, writable=False) for storage in inputs]
    emitter(builder, ins, [View(builder, storage, writable=True) for storage in outputs])
    return builder.finish()


class ExternOp(Operation):
    """An operation whose loops are written by hand. A schedule leaves them as they are."""

    body: Block

    def __init__(self, name: str, inputs: Sequence[Tensor], types: Sequence[tuple[Sequence[Index], str]]) -> None:
        self.name, self.inputs = name, tuple(inputs)
        names = [name] if len(types) == 1 else [f"{name}.v{position}" for position in range(len(types))]
        self.outputs = tuple(Tensor(self, n, names[n], dims, dtype) for n, (dims, dtype) in enumerate(types))


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Emitter,
    name: str = "extern",
    dtype: Any = None,
) -> Any:
    """Tensors that `fcompute(builder, ins, outs)` fills with loops of its own. Elements that it skips are zero.

    `shape` is one shape, or a list of shapes for several outputs; `dtype` likewise, and by default the inputs'.
    """
    if not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise ExpressionError(f"{name}: the inputs of te.extern are a list of tensors")
    several = isinstance(shape, list) and bool(shape) and all(isinstance(each, list | tuple) for each in shape)
    shapes = shape if several else [shape]
    if dtype is None and len({tensor.dtype for tensor in inputs}) != 1:
        raise ExpressionError(f"{name}: give dtype=, since the inputs have no one dtype")
    kinds = dtype if isinstance(dtype, list | tuple) else [dtype or inputs[0].dtype] * len(shapes)
    if len(kinds) != len(shapes):
        raise ExpressionError(f"{name} has {len(shapes)} shapes but {len(kinds)} dtypes")
    op = ExternOp(str(name), inputs, [(to_dims(s, name), dtypes.dtype_name(d)) for s, d in zip(shapes, kinds)])
    check_emitter(fcompute, op.name)
    op.body = loops.join(map(_zero_fill, op.outputs)) + write_loops(fcompute, op.name, inputs, op.outputs)
    return op.outputs if len(op.outputs) > 1 else op.outputs[0]


def _zero_fill(tensor: Tensor) -> Block:
    variables = [Var(f"i{n}", dim) for n, dim in enumerate(tensor.dims)]
    block: Block = (loops.store(nodes.load(tensor, [ZERO + var for var in variables]), nodes.const(0, tensor.dtype)),)
    for var in reversed(variables):
        block = loops.loop(var, block, "vectorized" if var is variables[-1] else "serial")
    return block
