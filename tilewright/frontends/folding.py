"""The builder that converters use. It knows the value of whatever depends only on constants and shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.partitioning import Function, Partition, Partitioner, Unanswered
from tilewright.frontends.shorthands import ShorthandBuilder
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, as_size, assume, is_symbolic
from tilewright.frontends.symbolic.shape_arithmetic import compute_sizes, fits
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.relay_like import TensorType, Value
from tilewright.relay_like.graph import Node
from tilewright.relay_like.ops.stages import replaced
from tilewright.relay_like.patterns import expression
from tilewright.runtime.partitions import Look
from tilewright.te.evaluate import can_evaluate, evaluate

SMALL = 64  # Nodes on constants of up to this many elements are folded at once. That covers shape arithmetic.
MAX_ASKED = 1 << 16  # Elements of a value for which code is specialised at run time.
MAX_ELEMENTS = 1 << 38  # A larger tensor, of a terabyte in float32, is taken for a mistake.
LARGEST = 1 << 26  # The importer computes no tensor with more elements.


def shape_of(value: Value) -> tuple[int, ...]:
    """The sizes, to compute with. One that is dynamic is a `SymInt`, which stands in for an integer."""
    return cast(tuple[int, ...], value.shape if value.type.is_static else tuple(map(as_size, value.shape)))


def size_of(value: Value) -> int:
    return math.prod(shape_of(value))


def _check_size(value: Value, what: str) -> None:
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


class FoldingBuilder(ShorthandBuilder):
    """Large constant subgraphs are computed only if a converter asks; otherwise they are left to constant folding."""

    def __init__(self, answers: Sequence[Hashable] = (), facts: SizeFacts | None = None) -> None:
        """With `facts`, the graph is for all the sizes that those allow."""
        self.partitioner, self.facts = Partitioner(self, answers), facts
        super().__init__()
        self.generator: Value | None = None  # Of random numbers, as it is after those that have been drawn.
        self._sizes: dict[Value, Array] = {}  # The contents of the values that hold dynamic sizes.
        self._computed: dict[Value, Array] = {}
        self._from_constants: set[Value] = set()
        self._known: set[Value] = set()  # Those, the values that have been asked for, and what follows from both.

    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Value)), None)  # As a number would take.
        result = super().call(op, *[self.constant(x, dtype) if is_symbolic(x) else x for x in inputs], **attrs)
        node = self.nodes[-1]
        self._note(node)
        if self.facts and any(is_symbolic(x) for x in (*node.attrs.values(), *(x.shape for x in node.inputs))):
            return result
        if any(x in self._sizes for x in node.inputs) and (sizes := self._shape_arithmetic(node)) is not None:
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
        value = self._node("sizes", values=list(sizes.flat))
        value = value if sizes.ndim == 1 else self._node("reshape", value, shape=sizes.shape)
        value = value if dtype in (None, "int64") else self._node("cast", value, dtype=dtype)
        if dtypes.is_integer(value.dtype) and all(fits(size, value.dtype) for size in sizes.flat):
            self._sizes[value] = sizes
        return value

    def _node(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        """A node that is not folded."""
        result: Value = super().call(op, *inputs, **attrs)
        self._note(self.nodes[-1])
        return result

    def adopt(self, node: Node) -> None:
        """Add a node of another graph as it is."""
        self.append(node)
        self._note(node)

    def _note(self, node: Node) -> None:
        for value in node.outputs:
            _check_size(value, "a result")
        self.partitioner.note(node)

    def _shape_arithmetic(self, node: Node) -> Array | None:
        operands = [self._sizes.get(x, x.data) for x in node.inputs]
        if len(node.outputs) > 1 or not _could_hold_sizes(node.output) or any(x is None for x in operands):
            return None
        with suppress(NeedsFixedSizes):
            return compute_sizes(node, cast(list[Array], operands))
        return None

    def dynamic_sizes(self, value: Value) -> Array | None:
        """Its contents, if those are known to be dynamic sizes."""
        return self._sizes.get(value)

    def sizes_in(self, value: Value, what: str) -> Array:
        """As `array`, for integers that may be dynamic sizes. An element of an input becomes one."""
        if self.facts is None or self.is_constant(value) or not _could_hold_sizes(value):
            return self.array(value, what)
        if value not in self._sizes and value in self.inputs:
            position = self.inputs.index(value)
            elements = [as_size(self.facts.element(position, n)) for n in range(size_of(value))]
            self._sizes[value] = np.array(elements, object).reshape(shape_of(value))
        elif value not in self._sizes and len((node := self.producers[value]).outputs) == 1:
            self._sizes[value] = compute_sizes(node, [self._operand_sizes(x, what) for x in node.inputs])
        return self._sizes[value] if value in self._sizes else self.array(value, what)

    def _operand_sizes(self, value: Value, what: str) -> Array:
        if self.facts and value in self.inputs and dtypes.is_integer(value.dtype) and not value.type.is_static:
            return cast(Array, _Elements(self.facts, self.inputs.index(value), shape_of(value)))
        node = self.producers.get(value)
        if node and dtypes.is_float(value.dtype) and not self.is_constant(value) and _is_small(*node.outputs):
            return compute_sizes(node, [self._operand_sizes(x, what) for x in node.inputs])
        return self.sizes_in(value, what)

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
        """The contents of `value`. If they depend on those of an input, the rest is compiled for each that occurs."""
        if self._lookup(value) is None and value not in self._known:
            if self.facts:
                raise NeedsFixedSizes(f"{what} is known only when the model runs")
            if size_of(value) > MAX_ASKED:
                raise UnsupportedError(f"{what} must be constant, or have at most {MAX_ASKED} elements")
            answer = self.partitioner.ask(
                [value], lambda: Look(self.origin(f"{what} depends on values"), self.partitioner.slots[value])
            )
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

    def outside_value(self, type_: TensorType) -> Value:
        """A value that the runtime puts in the next slot."""
        self.inputs.append(Value("", type_))
        self.partitioner.give_slots(self.inputs[-1:])
        return self.inputs[-1]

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


def import_partition(
    function: Function, shapes: Mapping[str, Sequence[Any]], answers: Sequence[Hashable], facts: SizeFacts | None = None
) -> Partition:
    """The partition that follows these answers, for inputs of these shapes."""
    b = FoldingBuilder(answers, facts)
    inputs = [b.input(port.name, shapes[port.name], port.dtype) for port in function.inputs]
    for value in inputs:
        _check_size(value, f"the input {value.name!r}")
    b.partitioner.give_slots(inputs)
    try:
        return b.partitioner.finish(function.build(b, inputs), function.output_names)
    except Unanswered as stop:
        return stop.partition
