"""Writing LLVM IR as text: typed values, instructions and control flow. No name from a user ever gets here."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright import dtypes

# In registers a bool is one bit, and a 16-bit float is its bit pattern.
_TYPES = {
    **{name: f"i{bits}" for name, bits in dtypes.BITS.items()},
    "bool": "i1",
    "float32": "float",
    "float64": "double",
    "half": "half",
    "bfloat": "bfloat",
    "pointer": "ptr",
    "global": "ptr addrspace(1)",  # A GPU's pointers.
    "shared": "ptr addrspace(3)",
}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0", "ptr addrspace(1)": "p1", "ptr addrspace(3)": "p3"}
_NAME = re.compile(r"%[\w.]+")
USUAL_ODDS = 4  # The first side of a branch is mostly that for whole tiles, and for those away from a border.

PASSING_ODDS = 1 << 20  # So that what reports a failure lies out of the way, and takes no registers.


class Value(NamedTuple):
    """A scalar if `lanes` is 0, and otherwise a vector."""

    text: str
    dtype: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell the type."""
        scalar = _TYPES[self.dtype]
        return f"v{self.lanes}" * bool(self.lanes) + _SUFFIXES.get(scalar, scalar)

    @property
    def is_literal(self) -> bool:
        return not self.text.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand: TypeAlias = Value | int | float


def type_name(dtype: str, lanes: int = 0) -> str:
    return f"<{lanes} x {_TYPES[dtype]}>" if lanes else _TYPES[dtype]


def literal(number: bool | int | float, dtype: str) -> Value:
    if dtype == "bool":
        return Value("true" if number else "false", dtype)
    if dtype in ("float32", "float64"):
        # Both are written as the bits of a double, which loses nothing.
        exact = float(np.float32(number)) if dtype == "float32" else number
        return Value(f"0x{struct.pack('>d', exact).hex()}", dtype)
    if dtypes.is_float(dtype):
        return Value(str(int(np.array(number, dtypes.to_numpy(dtype)).view(np.int16))), dtype)
    half = 1 << dtypes.BITS[dtype] - 1
    return Value(str((int(number) + half) % (2 * half) - half), dtype)


def _odds(taken: int) -> str:
    return f'!prof !{{!"branch_weights", i32 {taken}, i32 1}}'


@dataclass
class Scope:
    """A stretch of code, and the values that it has computed, which all code nested in it can reuse."""

    lines: list[str] = field(default_factory=list)
    known: dict[Any, Value] = field(default_factory=dict)


class Assembler:
    """Writes the body of one function.

    An inner scope's lines join its parent's only when it closes. Until then, `hoisted` can add to any enclosing
    scope, and the code lands just before the loop or branch that is being written.
    """

    def __init__(self, declarations: dict[str, str], features: frozenset[str] = frozenset()) -> None:
        self.declarations, self.features = declarations, features  # Those of a CPU, in LLVM's words.
        self.prologue: list[str] = []
        self.scopes = [Scope()]
        self._current = self.scopes[0]
        self._count = 0

    def text(self) -> str:
        return "\n".join(line if line.endswith(":") else f"  {line}" for line in self.prologue + self.scopes[0].lines)

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._current.lines.append(text)

    def emit(self, instruction: str, dtype: str, lanes: int = 0) -> Value:
        name = self.fresh()
        self._current.lines.append(f"{name} = {instruction}")
        return Value(name, dtype, lanes)

    def stack_slot(self, nbytes: int) -> Value:
        name = self.fresh()
        self.prologue.append(f"{name} = alloca [{nbytes} x i8], align 64")
        return Value(name, "pointer")

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        self._current = inner = Scope()
        self.scopes.append(inner)
        yield inner
        self.scopes.pop()
        self._current = self.scopes[-1]
        self._current.lines += inner.lines

    @contextmanager
    def in_turns(self) -> Iterator[None]:
        """Order these instructions, which write no memory, by how long a chain leads to each. Branches prevent that."""
        lines, depths = self._current.lines, dict[str, int]()
        start = len(lines)
        yield
        if all(line.startswith("%") for line in lines[start:]):
            for name, *operands in map(_NAME.findall, lines[start:]):
                depths[name] = 1 + max((depths.get(each, 0) for each in operands), default=0)
            lines[start:] = sorted(lines[start:], key=lambda line: depths[line.partition(" ")[0]])

    def hoisted(self, depth: int, key: Any, compute: Callable[[], Value]) -> Value:
        """A value that is computed once, in the scope at `depth`. It must have no effect and be unable to fault."""
        scope = self.scopes[depth]
        if key not in scope.known:
            before, self._current = self._current, scope
            scope.known[key] = compute()
            self._current = before
        return scope.known[key]

    # Instructions. Their operands may be scalars, vectors or Python numbers, and are brought to one shape.

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.is_literal:
            return Value(f"splat ({value})", value.dtype, lanes)
        known, key = self._current.known, (value, lanes)
        if key not in known:
            vector = type_name(value.dtype, lanes)
            first = self.emit(f"insertelement {vector} poison, {value}, i32 0", value.dtype, lanes)
            known[key] = self.emit(
                f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", value.dtype, lanes
            )
        return known[key]

    def alike(self, *operands: Operand, lanes: int = 0) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *[value.lanes for value in values])
        return [self.splat(x if isinstance(x, Value) else literal(x, values[0].dtype), lanes) for x in operands]

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        a, b = self.alike(left, right)
        return self.emit(f"{opcode} {a}, {b.text}", "bool" if "cmp" in opcode else a.dtype, a.lanes)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        a, b = self.alike(then, otherwise, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def convert(self, opcode: str, value: Value, dtype: str) -> Value:
        if _TYPES[dtype] == _TYPES[value.dtype]:
            return Value(value.text, dtype, value.lanes)
        return self.emit(f"{opcode} {value} to {type_name(dtype, value.lanes)}", dtype, value.lanes)

    def call(self, name: str, result: Value | None, *args: Value, flags: str = "") -> Value:
        """Call an external function. `result` is any value of the type that it returns, or None for void."""
        returned = result.type if result else "void"
        self.declarations[name] = f"declare {returned} @{name}({', '.join(arg.type for arg in args)})"
        opcode = f"call {flags}" if flags else "call"
        instruction = f"{opcode} {returned} @{name}({', '.join(map(str, args))})"
        if result is None:
            self.line(instruction)
            return Value("poison", "bool")
        return self.emit(instruction, result.dtype, result.lanes)

    def intrinsic(self, name: str, *operands: Operand, flags: str = "") -> Value:
        """One of LLVM's intrinsics whose operands and result all have one type."""
        args = self.alike(*operands)
        return self.call(f"llvm.{name}.{args[0].suffix}", args[0], *args, flags=flags)

    def any_lane(self, mask: Value) -> Value:
        return self.call(f"llvm.vector.reduce.or.{mask.suffix}", Value("", "bool"), mask) if mask.lanes else mask

    def pick(self, vector: Value, lanes: Sequence[int]) -> Value:
        """A vector of these lanes of another."""
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(f"shufflevector {vector}, {vector.type} poison, {order}", vector.dtype, len(lanes))

    def per_lane(self, dtype: str, lanes: int, compute: Callable[[int], Value]) -> Value:
        vector = Value("poison", dtype, lanes)
        for lane in range(lanes):
            vector = self.emit(f"insertelement {vector}, {compute(lane)}, i32 {lane}", dtype, lanes)
        return vector

    def lane(self, value: Value, lane: int) -> Value:
        return self.emit(f"extractelement {value}, i32 {lane}", value.dtype) if value.lanes else value

    # Control flow.

    @contextmanager
    def loop(self, start: Value, stop: Value, trips: int) -> Iterator[Value]:
        """`trips` is a guess. Without it LLVM takes the deepest loop for the hottest, and gives that the registers."""
        label, counter = self.fresh("loop"), Value(self.fresh(), stop.dtype)
        with self.scope():
            if start.is_literal and stop.is_literal:
                # No pass folds the comparison, and a way round the loop costs a second copy of its accumulators.
                entered = literal(int(start.text) < int(stop.text), "bool")
            else:
                entered = self.binary("icmp slt", start, stop)
            self.line(f"br label %{label}.enter")
            self.line(f"{label}.enter:")
            self.line(f"br {entered}, label %{label}, label %{label}.exit")
            self.line(f"{label}:")
            sources = f"[{start.text}, %{label}.enter], [{counter.text}.next, %{label}.latch]"
            self.line(f"{counter.text} = phi {counter.type} {sources}")
            yield counter
            self.line(f"br label %{label}.latch")
            self.line(f"{label}.latch:")
            self.line(f"{counter.text}.next = add nsw {counter}, 1")
            again = self.binary("icmp slt", Value(f"{counter.text}.next", stop.dtype), stop)
            self.line(f"br {again}, label %{label}, label %{label}.exit, {_odds(max(trips - 1, 1))}")
            self.line(f"{label}.exit:")

    def branch(
        self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any], odds: int = USUAL_ODDS
    ) -> Any:
        """Run one side. If both return a value, so does this."""
        label, results = self.fresh("if"), []
        with self.scope():
            self.line(f"br {condition}, label %{label}.then, label %{label}.else, {_odds(odds)}")
            for side, write in (("then", then), ("else", otherwise)):
                with self.scope():
                    self.line(f"{label}.{side}:")
                    results.append(write())
                    self.line(f"br label %{label}.{side}.end")
                    self.line(f"{label}.{side}.end:")
                    self.line(f"br label %{label}.exit")
            self.line(f"{label}.exit:")
            if not isinstance(a := results[0], Value):
                return None
            return self.emit(
                f"phi {a.type} [{a.text}, %{label}.then.end], [{results[1].text}, %{label}.else.end]", a.dtype, a.lanes
            )

    def return_if(self, condition: Value, status: Value | str, before: Callable[[], object] = lambda: None) -> None:
        label = self.fresh("check")
        with self.scope():
            passes = self.binary("xor", condition, True)
            self.line(f"br {passes}, label %{label}.passed, label %{label}.failed, {_odds(PASSING_ODDS)}")
            self.line(f"{label}.failed:")
            before()
            self.line(f"ret {status}")
        self.line(f"{label}.passed:")
