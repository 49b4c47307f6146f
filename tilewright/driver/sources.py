"""What can be compiled: each kind of source, behind one interface."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from types import MappingProxyType
from typing import Any

from tilewright.driver.dump import Dump
from tilewright.errors import InputError, ModelError, OptionError, ScheduleError
from tilewright.frontends.any_size import import_for_any_size
from tilewright.frontends.folding import FoldingBuilder, shape_of
from tilewright.frontends.function import Function
from tilewright.frontends.replay import replay
from tilewright.frontends.specialising import Imported, import_for_values
from tilewright.frontends.symbolic.integers import NeedsFixedSizes, as_size, assume
from tilewright.frontends.symbolic.size_facts import SizeFacts, facts_about
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.relay_like.graph import Graph, Value
from tilewright.relay_like.passes.fix_sizes import fix_sizes, fixed
from tilewright.relay_like.planning.kernel_names import with_unique_names
from tilewright.relay_like.planning.kernels import KernelGraph, expression_kernels
from tilewright.relay_like.planning.shape_buckets import with_shape_buckets
from tilewright.relay_like.sampling import DEFAULTS
from tilewright.relay_like.types import Dim
from tilewright.runtime.arrays import check_names, check_shapes
from tilewright.runtime.model import Answer, Convention, Shapes
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.runtime.state import StateSlot
from tilewright.schedule import Schedule, trace
from tilewright.targets import Target
from tilewright.targets.base import Planner
from tilewright.targets.lowered import Rule
from tilewright.te.index import Index, Var, as_index
from tilewright.te.printer import format_index
from tilewright.te.sizes import size_symbols, solve_sizes, with_sizes
from tilewright.te.tensor import PlaceholderOp, Tensor, operations


class Source(ABC):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    convention: Convention | None = None
    state: tuple[StateSlot, ...] = ()  # The last inputs and outputs are its own.
    ranges: Mapping[str, Dimension] = MappingProxyType({})
    weights: str | None = None  # What float weights are to be quantised to.
    names_bind = True  # As a `Function` has it.
    schedule: Rule | None = None  # For all of it, if the user has written one.

    @abstractmethod
    def for_values(self, shapes: Shapes, answers: Sequence[Answer] = (), facts: SizeFacts | None = None) -> Imported:
        """The model for these shapes, or as far as the first value that it needs beyond the answers."""

    @abstractmethod
    def for_any_size(self, facts: SizeFacts) -> Imported:
        """The model for all the sizes that the facts allow. Raises `NeedsFixedSizes` if there is none."""

    def planner(self, imported: Imported, target: Target, opt_level: int, dump: Dump) -> Planner | None:
        """None unless it is a graph."""
        if (graph := imported.graph) is None:
            return None
        dump.graph("imported", graph)
        return target.planner(
            graph, opt_level, dump.graph, [f"quantize_weights={self.weights}"] if self.weights else []
        )

    def kernels(self, imported: Imported, target: Target, opt_level: int, dump: Dump) -> list[KernelGraph]:
        """Those that it has by default. Further entries are other ways to divide the same work."""
        planner = self.planner(imported, target, opt_level, dump)
        return [planner.plan(DEFAULTS, dump.graph)] if planner else []

    def rule(self, function: Rule) -> Rule:
        """A user's function of a schedule, as it applies to the last of the `kernels`."""
        return function

    def use_schedule(self, schedule: Any) -> None:
        raise OptionError(
            "schedule= is for a list of tensor expressions; give one kernel of a model its own with "
            "schedules={name: function}"
        )

    def facts(self, inputs: Sequence[Port], *, exact: bool = False) -> SizeFacts:
        count = len(inputs) - len(self.state)
        given, kept = ({str(dim) for port in ports for dim in port.shape or ()} for ports in (inputs[:count], inputs))
        return SizeFacts(inputs, self.ranges, kept - given, exact=exact)

    def with_shapes(self, shapes: Mapping[str, Any] | None) -> tuple[Port, ...]:
        """The inputs, narrowed by the `shapes` option. A size given for one input holds for all that share it."""
        if not isinstance(shapes, Mapping | None):
            raise OptionError(f"shapes maps input names to shapes, such as {{'x': (1, 3, 224, 224)}}, not {shapes!r}")
        given = {name: _shape(name, shape) for name, shape in (shapes or {}).items()}
        check_names(self.inputs, list(given), complete=False)
        check_shapes(self.inputs, given, list(self.ranges.values()))
        sizes: dict[int | str, int] = {
            name: each.least for name, each in self.ranges.items() if each.least == each.most
        }
        sizes |= {
            dim: n
            for port in self.inputs
            for dim, n in zip(port.shape or (), given.get(port.name, ()))
            if n is not None
        }

        def narrow(port: Port) -> Port:
            if port.shape is None:
                dims = given.get(port.name)
                open_dims = dims and tuple(f"{port.name}_{n}" if size is None else size for n, size in enumerate(dims))
                return Port(port.name, open_dims, port.dtype)
            return Port(port.name, tuple(sizes.get(dim, dim) for dim in port.shape), port.dtype)

        return tuple(map(narrow, self.inputs))


class ImportedSource(Source):
    """What a frontend has read."""

    def __init__(self, function: Function, outputs: Sequence[Port] = (), convention: Convention | None = None) -> None:
        self.function, self.inputs, self.outputs = function, function.inputs, tuple(outputs)
        self.convention, self.state, self.ranges = convention, function.state, function.ranges
        self.names_bind = function.names_bind

    def for_values(self, shapes: Shapes, answers: Sequence[Answer] = (), facts: SizeFacts | None = None) -> Imported:
        return import_for_values(self.function, shapes, answers, facts)

    def for_any_size(self, facts: SizeFacts) -> Imported:
        return Imported(import_for_any_size(self.function, facts))


class IrSource(ImportedSource):
    """A graph, which is imported again for the sizes that are asked for, so that none of its claims is trusted."""

    def __init__(self, graph: Graph) -> None:
        self.symbolic, port = graph, _PortMaker()
        self._dynamic = sizes = graph.sizes or DynamicShapes(())
        if graph.sizes:
            symbols = {dimension.name: symbol for symbol, dimension in sizes.dimensions.items()}
            shapes = {p.name: [symbols[d] if isinstance(d, str) else d for d in p.shape or ()] for p in sizes.ports}
            self._dims = {name: [as_index(dim) for dim in shape] for name, shape in shapes.items()}
        else:
            self._dims = {value.name: [as_index(dim) for dim in value.shape] for value in graph.inputs}
        inputs = tuple(port(value.name, self._dims[value.name], value.dtype) for value in graph.inputs)
        names = graph.output_names
        outputs = tuple(port(name, x.shape, x.dtype) for name, x in zip(names, graph.outputs))
        ranges = {dimension.name: dimension for dimension in sizes.dimensions.values() if not dimension.element}
        super().__init__(Function(inputs, self._build, names, graph.state, ranges), outputs)

    def for_values(self, shapes: Shapes, answers: Sequence[Answer] = (), facts: SizeFacts | None = None) -> Imported:
        graph = self.symbolic
        if self.state or graph.sizes or any(node.is_control for node in graph.nodes):
            return super().for_values(shapes, answers, facts)
        sizes, is_static = _sizes(self._dims, shapes), all(x.type.is_static for x in (*graph.inputs, *graph.producers))
        return Imported(graph if is_static else fix_sizes(graph, sizes))

    def for_any_size(self, facts: SizeFacts) -> Imported:
        """Dimensions that follow from others must be known as such before the inputs get their types."""
        if forms := self._dynamic.forms:
            sizes = self._solve({port.name: facts.shape(port) for port in facts.ports}, facts.element)
            for symbol, form in forms.items():
                if sizes[symbol].terms and form.free <= sizes.keys():
                    facts.equate(symbol.name, form.substitute(sizes))
        return super().for_any_size(facts)

    def _solve(self, shapes: Mapping[str, Sequence[Dim]], element: Callable[[int, int], Index]) -> dict[Var, Index]:
        """The value of each symbol, under the graph's guards. `element` reads a number from the input at a position."""
        sizes, names = _sizes(self._dims, shapes), list(shapes)
        for symbol, dimension in self._dynamic.dimensions.items():
            if dimension.element:
                position, number = dimension.element
                sizes[symbol] = element(names.index(self.symbolic.inputs[position].name), number)
                for slack in (sizes[symbol] - dimension.least, dimension.most - sizes[symbol]):
                    _guard(slack, f"{symbol.name} must be at least {dimension.least} and at most {dimension.most}")
        for index, message in self._dynamic.guards.items():
            _guard(index.substitute(sizes), message)
        return sizes

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        def element(position: int, number: int) -> Index:
            if b.facts and b.is_symbolic:
                return b.facts.element(position, number)
            if number >= (array := b.array(b.inputs[position], "a size")).size:
                raise InputError(f"input {b.inputs[position].name!r} has no element at position {number}")
            return as_index(int(array.flat[number]))

        sizes, given = self._solve({value.name: value.shape for value in b.inputs}, element), []
        for old, new in zip(self.symbolic.inputs, inputs):
            if (shape := fixed(old.shape, sizes)) != new.shape:  # They must be equal, but may be spelled differently.
                if not all(assume(as_size(first) == second) for first, second in zip(shape, shape_of(new))):
                    raise InputError(f"input {new.name!r} has shape {new.shape}, but the graph needs {shape}")
                new = b.slice(new, starts=(0,) * new.type.rank, sizes=shape)
            given.append(new)
        return replay(b, self.symbolic, given, sizes)


def _guard(index: Index, message: str) -> None:
    if index.terms:
        facts_about(index).require(index, message=message)
    elif index.const < 0:
        raise InputError(message)


@dataclass(frozen=True)
class _Expressions(Imported):
    """Tensor expressions in place of a graph."""

    tensors: Sequence[Tensor] = ()
    sizes: DynamicShapes | None = None


class ExpressionSource(Source):
    def __init__(self, tensors: Sequence[Any]) -> None:
        check_tensors(tensors)
        if constants := [t.name for t in tensors if isinstance(t.op, PlaceholderOp) and t.op.constant]:
            raise ModelError(f"the placeholder {constants[0]} is constant, but a list of tensors gives it no values")
        self._tensors: Sequence[Tensor] = tensors
        self._computed = [tensor for tensor in tensors if not isinstance(tensor.op, PlaceholderOp)]
        # Tensors that were left with a default name get distinct ones.
        counts = Counter(tensor.name for tensor in tensors)
        self._names = [t.name if counts[t.name] == 1 else f"{t.name}_{n}" for n, t in enumerate(tensors)]
        named = list(zip(self._names, tensors))
        self._dims = {name: t.dims for name, t in named if isinstance(t.op, PlaceholderOp)}
        port = _PortMaker()
        self.inputs = tuple(port.input(name, t.dims, t.dtype) for name, t in named if name in self._dims)
        self.outputs = tuple(port(name, t.dims, t.dtype) for name, t in named if name not in self._dims)

    def for_values(self, shapes: Shapes, answers: Sequence[Answer] = (), facts: SizeFacts | None = None) -> Imported:
        return _Expressions(None, tensors=self._with_shapes(shapes))

    def for_any_size(self, facts: SizeFacts) -> Imported:
        tensors = self._with_shapes({port.name: facts.shape(port) for port in facts.ports})
        for op in operations(tensor.op for tensor in tensors):
            if not all(assume(as_size(dim) >= 0) for dim in op.outputs[0].dims):
                raise NeedsFixedSizes(f"{op.name} has a negative size")
        return _Expressions(None, tensors=tensors, sizes=facts.result())

    def kernels(self, imported: Imported, target: Target, opt_level: int, dump: Dump) -> list[KernelGraph]:
        assert isinstance(imported, _Expressions)
        as_written = expression_kernels(imported.tensors, self._names, as_written=True)
        is_free = self.schedule is None
        groupings = [expression_kernels(imported.tensors, self._names)] if opt_level and is_free else []
        groupings.append(as_written)
        if imported.sizes:
            groupings = [with_shape_buckets(replace(x, sizes=imported.sizes), several=is_free) for x in groupings]
        return list(map(with_unique_names, groupings))

    def rule(self, function: Rule) -> Rule:
        return carried_over(function, self._computed)

    def use_schedule(self, schedule: Any) -> None:
        if not isinstance(schedule, Schedule):
            hint = "; a function goes in schedules={name: function}" * callable(schedule)
            raise OptionError(f"schedule is a schedule from tw.create_schedule, not {schedule!r}{hint}")
        scheduled = [stage.op.outputs[0].op for stage in schedule.output_stages]
        if set(scheduled) != {tensor.op for tensor in self._computed}:
            theirs, ours = (", ".join(each.name for each in side) for side in (scheduled, self._computed))
            twins = ", which are other tensors of those names" * (theirs == ours)
            raise ScheduleError(
                f"the schedule's outputs are {theirs}, but the list computes {ours}{twins}.\n"
                "  Give tw.create_schedule the very tensors of the list that are not placeholders."
            )
        text = _portable_trace(schedule, self._computed)
        self.schedule = lambda fresh: fresh.replay(text)

    def _with_shapes(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Tensor]:
        sizes = _sizes(self._dims, shapes)
        if unknown := size_symbols(self._tensors) - sizes.keys():
            raise ModelError(f"the size {min(each.name for each in unknown)} does not follow from the inputs' shapes")
        return with_sizes(self._tensors, sizes) if sizes else self._tensors


def check_tensors(tensors: Any) -> None:
    is_list = isinstance(tensors, list | tuple) and all(isinstance(tensor, Tensor) for tensor in tensors)
    if not is_list or len(set(tensors)) < len(tensors):
        raise ModelError("a list of tensor expressions holds te tensors, each once, such as [A, B, C]")
    if all(isinstance(tensor.op, PlaceholderOp) for tensor in tensors):
        raise ModelError("the list of tensor expressions has nothing to compute")


def carried_over(function: Rule, outputs: Sequence[Tensor]) -> Rule:
    """A function that names a user's own tensors, as a rule for the copies of them that have other sizes."""
    ops = list(dict.fromkeys(tensor.op for tensor in outputs))

    @wraps(function)
    def rule(schedule: Schedule) -> None:
        if schedule.output_stages[0].op is ops[0]:
            function(schedule)
            return
        theirs = schedule.like(ops)
        try:
            function(theirs)
        finally:  # The tuner tells even refused candidates apart by their traces.
            schedule.replay(_portable_trace(theirs, outputs)).decisions = theirs.decisions

    return rule


def _portable_trace(schedule: Schedule, outputs: Sequence[Tensor]) -> str:
    return trace.to_json(schedule, [schedule[op] for op in operations(tensor.op for tensor in outputs)])


def static_shapes(ports: Sequence[Port]) -> Shapes | None:
    """The shape of every input, if none is dynamic."""
    if not all(port.is_static for port in ports):
        return None
    return {port.name: tuple(map(int, port.shape or ())) for port in ports}


def _shape(name: str, shape: Any) -> Any:
    """None leaves a dimension dynamic."""
    try:
        dims = tuple(None if dim is None else operator.index(dim) for dim in shape)
    except TypeError:
        raise OptionError(f"the shape of {name!r} is a tuple of whole numbers, not {shape!r}") from None
    if any(dim is not None and dim < 0 for dim in dims):
        raise OptionError(f"the shape of {name!r} has a negative size: {dims}; None leaves a dimension dynamic")
    return dims


class _PortMaker:
    """Ports know a dimension by its name alone, so distinct symbols that share a name are numbered."""

    def __init__(self) -> None:
        self._names: dict[Var, str] = {}
        self._formulas: dict[Index, Var] = {}

    def input(self, name: str, dims: Sequence[Index], dtype: str) -> Port:
        """A size such as `n + 1` is a dimension of its own to the caller, named after the first input that has it."""
        own = [
            as_index(self._formulas.setdefault(dim, Var(f"{name}_{n}")))
            if dim.terms and not isinstance(dim.atom, Var)
            else dim
            for n, dim in enumerate(dims)
        ]
        return self(name, own, dtype)

    def __call__(self, name: str, dims: Sequence[Index | int], dtype: str) -> Port:
        sizes = map(as_index, dims)
        return Port(name, tuple(format_index(size, self._name) if size.terms else size.const for size in sizes), dtype)

    def _name(self, symbol: Var) -> str:
        if symbol not in self._names:
            numbered = (f"{symbol.name}_{n}" if n else symbol.name for n in itertools.count())
            self._names[symbol] = next(name for name in numbered if name not in self._names.values())
        return self._names[symbol]


def _sizes(dims: Mapping[str, Sequence[Index]], shapes: Mapping[str, Sequence[Dim]]) -> dict[Var, Index]:
    sizes = solve_sizes([(dim, as_index(n)) for name, each in dims.items() for dim, n in zip(each, shapes[name])])
    for name, each in dims.items():
        for dim, actual in zip(each, shapes[name]):
            if not dim.free <= sizes.keys():
                raise ModelError(
                    f"the symbols in {dim}, a size of input {name!r}, do not follow from the inputs' shapes"
                )
            fits = assume(as_size(dim.substitute(sizes)) == as_size(actual))
            if not (fits and all(assume(as_size(sizes[symbol]) >= 0) for symbol in dim.free)):
                raise InputError(f"input {name!r} has shape {shapes[name]}, but {dim} cannot be {actual}")
    return sizes
