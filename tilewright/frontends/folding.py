"""The builder that converters use. It knows the value of whatever depends only on constants and shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, SizeMismatch, UnsupportedError
from tilewright.frontends.decided_sizes import BROADCASTS, DecidedSizes
from tilewright.frontends.scopes import Scope, close_regions
from tilewright.frontends.shorthands import ShorthandBuilder
from tilewright.frontends.symbolic.integers import (
    Condition,
    NeedsFixedSizes,
    Undecided,
    as_size,
    assume,
    is_exact,
    is_symbolic,
)
from tilewright.frontends.symbolic.shape_arithmetic import compute_sizes, fits
from tilewright.frontends.symbolic.size_facts import Claims, SizeFacts
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.control import control_node
from tilewright.relay_like.graph import REQUIRE, Graph, Node
from tilewright.relay_like.ops.broadcasting import broadcast_dims
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.passes.eliminate_dead_code import eliminate_dead_code
from tilewright.relay_like.patterns import expression
from tilewright.relay_like.registry import Trait, find_operator
from tilewright.runtime.model import Answer
from tilewright.runtime.sizing import MAX_SIZE
from tilewright.te.evaluate import can_evaluate, evaluate
from tilewright.te.index import Index, Var, as_index

SMALL = 64  # Nodes on constants of up to this many elements are folded at once. That covers shape arithmetic.
MAX_ASKED = 1 << 16  # Elements of a value for which code is specialised at run time.
MAX_REGIONS = 20_000  # That an import tries, which nested loops multiply.
MAX_ELEMENTS = 1 << 38  # A larger tensor, of a terabyte in float32, is taken for a mistake.
LARGEST = 1 << 26  # The importer computes no tensor with more elements.


def shape_of(value: Value) -> tuple[int, ...]:
    """The sizes, to compute with. One that is dynamic is a `SymInt`, which stands in for an integer."""
    return cast(tuple[int, ...], value.shape if value.type.is_static else tuple(map(as_size, value.shape)))


def size_of(value: Value) -> int:
    return math.prod(shape_of(value))


def _check_shape(value: Value, what: str) -> None:
    if value.type.is_static and size_of(value) > MAX_ELEMENTS:
        raise ModelError(f"{what} is {value.type}, which has {size_of(value)} elements; the limit is {MAX_ELEMENTS}")
    if not value.type.is_static and not all(assume(size >= 0) for size in shape_of(value)):
        raise ModelError(f"{what} is {value.type}, which has a negative size")


def check_table(count: int, of: str = "positions") -> int:
    """`count`, if the importer may work out a table of so many entries."""
    if count > LARGEST:
        raise UnsupportedError(f"it needs a table of {count} {of}; the limit is {LARGEST}")
    return count


def is_short_list(value: Value) -> bool:
    """Whether it is a number, or a vector of a fixed and modest length."""
    return value.type.is_static and value.type.rank <= 1 and size_of(value) <= MAX_ASKED


def _is_small(value: Value, *others: Value) -> bool:
    return not others and value.type.is_static and size_of(value) <= SMALL


def _could_hold_sizes(value: Value) -> bool:
    return _is_small(value) and not dtypes.is_float(value.dtype)


def _has_expression(node: Node) -> bool:
    return can_evaluate(expression(node)[1])


class Unanswered(Exception):
    """Ends an import for values at the first that is not known yet. The graph computes it."""

    def __init__(self, graph: Graph, question: str) -> None:
        self.graph, self.question = graph, question


class FoldingBuilder(ShorthandBuilder):
    """Large constant subgraphs are computed only if a converter asks; otherwise they are left to constant folding."""

    def __init__(self, facts: SizeFacts | None = None, answers: Sequence[Answer] | None = None) -> None:
        """With `facts`, the graph is for all the sizes that those allow, and may have regions.

        With `answers`, whatever a value decides outside a loop is asked for: see `specialising.py`.
        """
        self.facts, self._answers, self._asked = facts, answers, 0
        super().__init__()
        self.scope = Scope(facts.begin(self._check_size) if facts else Claims(), nodes=self.nodes)
        self._outermost, self._parameters, self._regions = self.scope, set[Value](), 0
        self._computed: dict[Value, Array] = {}
        self._from_constants: set[Value] = set()
        self._opaque: set[Value] = set()  # Those that are known to be no formulas of sizes.
        self._known: set[Value] = set()  # Those, the values that have been asked for, and what follows from both.

    @property
    def is_symbolic(self) -> bool:
        """Whether a size that values decide becomes a symbol here."""
        return bool(self.facts and (self._answers is None or self.scope.claims.depth))

    @cached_property
    def decided(self) -> DecidedSizes:
        assert self.facts is not None
        return DecidedSizes(self, self.facts)

    @property
    def generator(self) -> Value | None:
        return self.scope.generator

    @generator.setter
    def generator(self, value: Value | None) -> None:
        self.scope.generator = value

    def input(self, name: str, shape: Iterable[Any], dtype: Any = "float32") -> Value:
        _check_shape(value := super().input(name, shape, dtype), f"the input {name!r}")
        return value

    def append(self, node: Node) -> None:
        for value in node.outputs:
            _check_shape(value, "a result")
        # A tensor that control makes may have to be copied, which is a kernel too.
        if (
            self.facts
            and not self.facts.in_kernels
            and (not node.is_control or any(is_symbolic(shape_of(x)) for x in node.outputs))
            and (node.symbols or node.defines)
        ):
            raise NeedsFixedSizes("this target's kernels cannot take their sizes as they run")
        super().append(node)

    def graph(self, outputs: Sequence[Value], names: Sequence[str]) -> Graph:
        """Less the nodes that served only to work out constants. A value may be an output twice."""
        return eliminate_dead_code(
            Graph(tuple(self.inputs), tuple(self._outermost.nodes), tuple(outputs), tuple(names))
        )

    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Value)), None)  # As a number would take.
        operands = [self.constant(x, dtype) if is_symbolic(x) else self._value(x, dtype) for x in inputs]
        if self.is_symbolic:
            attrs = {name: self.decided.plain(x) if is_symbolic(x) else x for name, x in attrs.items()}
        try:
            result = super().call(op, *operands, **attrs)
        except SizeMismatch as error:
            if not (self.is_symbolic and any(map(is_exact, error.sizes))):
                raise
            return self._reconciled(op, operands, attrs, error)
        node = self.nodes[-1]
        if self.facts and any(is_symbolic(x) for x in (*node.attrs.values(), *(x.shape for x in node.inputs))):
            return result
        if any(x in self.scope.sizes for x in node.inputs) and (sizes := self._shape_arithmetic(node)) is not None:
            if any(isinstance(x, Condition) for x in sizes.flat):
                self.scope.sizes[result] = sizes
                return result
            return self.constant(sizes.tolist(), result.dtype) if sizes.size else result
        # NumPy cannot run hand-written loops, so what those make of constants is computed by a kernel.
        if not all(x.data is not None or x in self._known for x in node.inputs) or not _has_expression(node):
            return result
        self._known.update(node.outputs)
        if all(map(self.is_constant, node.inputs)):
            self._from_constants.update(node.outputs)
        large = any(x.data is None for x in node.inputs) or not all(map(_is_small, (*node.inputs, *node.outputs)))
        if large or op == "dequantize":  # Quantised weights must still be bytes when their product is folded.
            return result
        constants = tuple(map(self.constant, self._evaluate(node)))
        return constants if isinstance(result, tuple) else constants[0]

    def _reconciled(self, op: str, operands: Sequence[Value], attrs: Mapping[str, Any], error: SizeMismatch) -> Any:
        """An operator on sizes that may well agree, or broadcast, when the model runs."""
        decided = self.decided
        if op == "reshape":
            return decided.refit(operands[0], attrs["shape"])
        if op == "broadcast_to" and operands[0].type.rank <= len(shape := tuple(map(as_index, attrs["shape"]))):
            for own, size in zip(map(as_size, operands[0].shape[::-1]), shape[::-1]):
                if not assume((own == 1) | (own == as_size(size)), BROADCASTS):
                    raise error
            return self.expanded(decided.stretched(operands[0], shape), shape)
        if Trait.ELEMENTWISE in find_operator(op).traits or (op == "matmul" and "broadcast" in str(error)):
            kept = 2 * (op == "matmul")
            shape = decided.broadcast(*[x.shape[: max(x.type.rank - kept, 0)] for x in operands])
            fitted = [decided.stretched(x, (*shape, *x.shape[max(x.type.rank - kept, 0) :])) for x in operands]
            return self.call(op, *fitted, **attrs)
        respelled = decided.equate(error, operands)
        return self.call(op, *[respelled.get(x, x) for x in operands], **attrs)

    def suppose(self, condition: Any) -> bool:
        """As `assume`, where the source model can do without."""
        if self.facts and isinstance(condition, Condition):
            self.facts.narrow(condition.index)
        return isinstance(condition, Condition) or bool(condition)

    def is_defined(self, size: Any) -> bool:
        return self.facts is None or self.facts.is_visible(as_index(size))

    def broadcast_shape(self, *shapes: Sequence[Any]) -> tuple[Index, ...]:
        return self.decided.broadcast(*shapes) if self.is_symbolic else broadcast_dims(*shapes)

    def reshape_to(self, x: Value, shape: Sequence[Any]) -> Value:
        """As `reshaped`, even if it is only the model's word that the counts agree."""
        return (
            self.decided.refit(x, shape) if self.facts and is_symbolic([*x.shape, *shape]) else self.reshaped(x, shape)
        )

    # Regions.

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        """Nodes go to that scope, and it decides what is known."""
        outer, sources, is_kept = self.scope, self.sources, False
        self._regions += scope.claims.depth > outer.claims.depth
        if self._regions > MAX_REGIONS:
            raise UnsupportedError(f"its branches and loops take more than {MAX_REGIONS} regions to work out")
        self._enter(scope)
        try:
            yield scope
            is_kept = scope.claims.depth == outer.claims.depth
        except Undecided as undecided:  # It may be about a size of that scope.
            raise NeedsFixedSizes(str(undecided)) from None
        finally:
            self._enter(outer)
            self.sources = sources
            if self.facts and not is_kept:
                self.facts.forget_guards()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block that leaves no trace if it raises a `ModelError`, and that may not ask for values."""
        outer, trial = self.scope, self.scope.inner(is_region=False)
        with self.inside(trial), self.facts.tentatively() if self.facts else nullcontext():
            yield
        outer.nodes += trial.nodes
        outer.claims, outer.generator, outer.sizes, outer.decided = (
            trial.claims,
            trial.generator,
            trial.sizes,
            trial.decided,
        )
        self._enter(outer)

    def _enter(self, scope: Scope) -> None:
        self.scope, self.nodes = scope, scope.nodes
        if self.facts:
            self.facts.enter(scope.claims)

    def parameter(self, type_: TensorType) -> Value:
        """A value that a region is given."""
        self._parameters.add(value := Value("", type_))
        return value

    def owns(self, value: Value) -> bool:
        return value in self._parameters or super().owns(value)

    def close(self, parts: Sequence[tuple[Scope, Sequence[Value], Sequence[Value]]]) -> tuple[list[Graph], list[Value]]:
        return close_regions(parts, self.producers, self.is_constant)

    def settled(self, value: Value) -> Value:
        """A result of a loop. Where sizes are asked for, so are those that it has."""
        if self.is_symbolic or value.type.is_static:
            return value
        empty = self.decided.refit(self.constant(np.empty(0, bool)), (0, *value.shape), always=True)
        return self.decided.refit(value, self._ask(empty, "the shape of its result")[0][1:], always=True)

    def _check_size(self, holds: Index, message: str, assumed: bool) -> None:
        self.append(control_node(REQUIRE, (), (), (), self.sources, holds=holds, message=message, assumed=assumed))

    # Contents.

    @property
    def sources(self) -> tuple[str, ...]:
        return self._sources

    @sources.setter
    def sources(self, names: tuple[str, ...]) -> None:
        self._sources = names
        if names and self.facts:
            self.facts.place = f'node "{names[-1]}"'

    def constant(self, data: Any, dtype: Any = None, name: str = "") -> Value:
        """Among its numbers may be dynamic sizes. The result is then no constant, but converters can still read it."""
        if not is_symbolic(data):
            return super().constant(data, dtype, name)
        sizes = np.array(data, object)
        sizes.flat[:] = [as_size(size) for size in sizes.flat]
        if not is_symbolic(sizes.ravel().tolist()):
            return super().constant(sizes.tolist(), dtype, name)
        value = self._node("sizes", values=list(map(self.decided.as_difference, sizes.flat)))
        value = value if sizes.ndim == 1 else self._node("reshape", value, shape=sizes.shape)
        value = value if dtype in (None, "int64") else self._node("cast", value, dtype=dtype)
        if dtypes.is_integer(value.dtype) and all(fits(size, value.dtype) for size in sizes.flat):
            self.scope.sizes[value] = sizes
        return value

    def _node(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        """A node that is not folded."""
        return cast(Value, super().call(op, *inputs, **attrs))

    def _shape_arithmetic(self, node: Node) -> Array | None:
        operands = [self.scope.sizes.get(x, x.data) for x in node.inputs]
        if len(node.outputs) > 1 or not _could_hold_sizes(node.output) or any(x is None for x in operands):
            return None
        with suppress(NeedsFixedSizes):
            return compute_sizes(node, cast(list[Array], operands))
        return None

    def dynamic_sizes(self, value: Value) -> Array | None:
        """Its contents, if those are known to be dynamic sizes."""
        return self.scope.sizes.get(value)

    def known_sizes(self, value: Value) -> Array | None:
        """Its contents, if they follow from constants and sizes with nothing to be read as the model runs."""
        if self.is_constant(value):
            return self.array(value, "a size")
        if value not in self.scope.sizes and value not in self._opaque and _could_hold_sizes(value):
            try:
                with self.trial():
                    self.scope.sizes[value] = self._from_sizes(value)
            except (NeedsFixedSizes, RecursionError):
                self._opaque.add(value)
        return self.scope.sizes.get(value)

    def sizes_in(self, value: Value, what: str) -> Array:
        """As `array`, for integers that may be dynamic sizes, or that values decide."""
        if not self.is_symbolic or self.is_constant(value) or not _could_hold_sizes(value):
            return self.array(value, what)
        sizes = np.empty(shape_of(value), object)
        for at in np.ndindex(*sizes.shape):
            sizes[at] = self.decided.element(value, at)
        return sizes

    def element(self, value: Value, position: int, like: Var, limit: int) -> Any:
        """The integer at a position in row-major order. If the symbol is not signed, it is known to be a count."""
        if not self.is_symbolic or self.is_constant(value):
            return int(self.array(value, "a size").flat[position])
        at = np.unravel_index(position, shape_of(value)) if position else (0,) * value.type.rank
        return self.decided.measure(value, tuple(map(int, at)), limit if like.lo == 0 else None)

    def count(self, value: Value, limit: Any, what: str) -> Any:
        """As `number`, for a scalar that is known to be from 0 to `limit`."""
        if not self.is_symbolic or self.is_constant(value):
            return self.number(value, what)
        assert self.facts is not None
        size = self.decided.measure(value, limit=limit if isinstance(limit, int) else MAX_SIZE)
        self.facts.note(as_index(limit - size))
        return size

    def truth(self, value: Value, what: str) -> Any:
        """Whether one element is not zero: a bool, or a `Condition`."""
        if size_of(value) != 1:
            raise ModelError(f"{what} must be one value, not {value.type}")
        value = self.convert(value, "bool")
        if not self.is_symbolic or self.is_constant(value):
            return bool(self.array(value, what).item())
        if value not in self.scope.sizes:
            return self.decided.measure(value) > 0
        known = self.scope.sizes[value].item()
        return as_size(known.index) >= 0 if isinstance(known, Condition) else known

    def _from_sizes(self, value: Value) -> Array:
        """Where guards may be assumed, an element of an input is a dimension too."""
        assert self.facts is not None
        if self.is_constant(value) or value in self.scope.sizes:
            return self.array(value, "a size") if self.is_constant(value) else self.scope.sizes[value]
        if value in self.inputs and dtypes.is_integer(value.dtype) and not self.facts.is_exact(as_index(0)):
            elements = _Elements(self.facts, self.inputs.index(value), shape_of(value))
            if not value.type.is_static:
                return cast(Array, elements)
            if _is_small(value):
                return np.array([elements.item(*at) for at in np.ndindex(*elements.shape)], object).reshape(
                    elements.shape
                )
        if (node := self.producers.get(value)) is None or value in self._opaque or not _is_small(*node.outputs):
            raise NeedsFixedSizes("a size is known only when the model runs")
        sizes = compute_sizes(node, list(map(self._from_sizes, node.inputs)))
        if not dtypes.is_float(value.dtype):
            self.scope.sizes[value] = sizes
        return sizes

    def is_constant(self, value: Value) -> bool:
        """Whether `value` depends on the contents of no input."""
        return value.data is not None or value in self._from_constants

    def positions(self, count: int, trailing_axes: int = 0) -> Value:
        """The int64 constant 0, 1, ..., `count - 1`, followed by axes of size 1."""
        if is_symbolic(count):
            return cast(Value, self.reshape(self.arange(count=count), shape=(count, *[1] * trailing_axes)))
        table = np.arange(check_table(count), dtype=np.int64).reshape(count, *[1] * trailing_axes)
        table.flags.writeable = False  # Otherwise it would be copied.
        return self.constant(table)

    def array(self, value: Value, what: str) -> Array:
        """The contents of `value`. If they depend on those of an input, the model is compiled for each that occurs."""
        if self._lookup(value) is None and value not in self._known:
            if not self.is_symbolic and size_of(value) > MAX_ASKED:
                raise UnsupportedError(f"{what} must be constant, or have at most {MAX_ASKED} elements")
            answer = self._ask(value, what)[1]
            self._computed[value] = np.frombuffer(answer, dtypes.to_numpy(value.dtype)).reshape(shape_of(value))
            self._known.add(value)
        pending = [value]
        while pending:
            wanted = pending.pop()
            if self._lookup(wanted) is not None:
                continue
            if size_of(wanted) > LARGEST:
                raise UnsupportedError(f"{what} is computed from a tensor of {size_of(wanted)} elements")
            node = self.producers[wanted]
            if missing := [x for x in node.inputs if self._lookup(x) is None]:
                pending += [wanted, *missing]
            else:
                self._computed.update(zip(node.outputs, self._evaluate(node)))
        return np.asarray(self._lookup(value))

    def _ask(self, value: Value, what: str) -> Answer:
        if self._answers is None or self.scope is not self._outermost:
            raise NeedsFixedSizes(f"{what} is known only when the model runs")
        if self._asked == len(self._answers):
            raise Unanswered(self.graph([value], ["answer"]), self.origin(f"{what} depends on values"))
        self._asked += 1
        return self._answers[self._asked - 1]

    def integers(self, value: Value, what: str) -> tuple[int, ...]:
        if not (dtypes.is_integer(value.dtype) and is_short_list(value)):
            raise ModelError(f"{what} must be a short list of integers, not {value.type}")
        return tuple(self.sizes_in(value, what).reshape(-1).tolist())

    def number(self, value: Value, what: str) -> Any:
        if size_of(value) != 1:
            raise ModelError(f"{what} must be one number, not {value.type}")
        return (self.sizes_in if dtypes.is_integer(value.dtype) else self.array)(value, what).item()

    def take(self, x: Value, index: Value, axis: int = 0) -> Value:
        """As `numpy.take`. One known index is a slice, which needs no check and which passes can see through."""
        if index.data is None or index.data.size != 1 or not dtypes.is_integer(index.dtype):
            return cast(Value, self.call("gather", x, index, axis=axis))
        at, size = index.data.item(), shape_of(x)[axis]
        if not assume(size > at if at >= 0 else size >= -at):
            raise ModelError(f"the index {at} is out of range for axis {axis} of {x.type}")
        row = self.slice_along(x, axis, at + size * (at < 0), 1)
        return cast(Value, self.reshape(row, shape=replaced(x.shape, axis, *index.shape)))

    def origin(self, why: str) -> str:
        return f'node "{self.sources[-1]}": {why}' if self.sources else why

    def _lookup(self, value: Value) -> Array | None:
        if value.data is None and value.type.size == 0 and value.type.is_static:
            return np.empty(shape_of(value), dtypes.to_numpy(value.dtype))
        return self._computed.get(value, value.data)

    def _evaluate(self, node: Node) -> list[Array]:
        placeholders, results = expression(node)
        return evaluate(results, {tensor: np.asarray(self._lookup(x)) for tensor, x in zip(placeholders, node.inputs)})


@dataclass(frozen=True)
class _Elements:
    """An input of dynamic size, of which only the elements that are read become sizes."""

    facts: SizeFacts
    position: int
    shape: tuple[int, ...]

    def item(self, *at: int) -> Any:
        number = sum(index * math.prod(self.shape[axis + 1 :]) for axis, index in enumerate(at) if index)
        return as_size(self.facts.element(self.position, operator.index(number)))
