"""From text to a graph. Nothing is taken on trust: each node is typed again by its operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.dtypes import Array
from tilewright.errors import ModelError, TilewrightError
from tilewright.relay_like.control import ATTRIBUTES, REGIONS, control_node
from tilewright.relay_like.graph import FUSED, IF, WHILE, Graph, Node, Value
from tilewright.relay_like.registry import find_operator
from tilewright.relay_like.text.container import MAGIC, block_elements, located, unpack
from tilewright.relay_like.text.interface import InterfaceParser
from tilewright.relay_like.text.numbers import parse_elements
from tilewright.relay_like.text.terms import TermParser, agrees, check_product
from tilewright.relay_like.text.tokens import MAX_NESTING, RESERVED, Label, Line, quote
from tilewright.relay_like.types import TensorType
from tilewright.te.index import Var


def from_text(text: str, *, origin: str = "<text>") -> Graph:
    """The graph that `text` describes. An error starts with `origin` and the number of the line."""
    contents = unpack(text, origin)
    parser = _Parser(contents.blocks, contents.version)
    for number, statement in contents.statements:
        with located(origin, number):
            parser.statement(Line(statement), number)
    with located(origin, contents.last_line):
        return parser.finish()


@dataclass(frozen=True)
class _Call:
    """A node as it is written, before its results are typed."""

    results: list[tuple[Label, TensorType | None]]
    op: str
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    sources: tuple[str, ...]
    line_number: int


@dataclass
class _Scope:
    """A graph that is being read: the whole one, or a body or region of `owner`."""

    owner: _Call | None = None
    earlier: tuple[Graph, ...] = ()  # The owner's regions before this one.
    values: dict[Label, Value] = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    _ports: set[tuple[str, str]] = field(default_factory=set)

    def define(self, label: Label, type_: TensorType, data: Array | None = None) -> Value:
        if label in self.values:
            raise ModelError(f"{label.as_value()} is defined twice")
        if type_.layout and self.owner and self.owner.op == FUSED:
            raise ModelError(f"{label.as_value()} is inside a fused node, so it cannot have a layout")
        self.values[label] = Value(label.name or "", type_, data)
        return self.values[label]

    def find(self, label: Label) -> Value:
        if label not in self.values:
            where = " in this body, which sees only its own values" if self.owner else ""
            raise ModelError(f"{label.as_value()} is not defined above{where}")
        return self.values[label]

    def claim(self, kind: str, name: str) -> None:
        """Callers tell a graph's inputs and outputs apart by name. A body's go by position."""
        if (kind, name) in self._ports and not self.owner:
            raise ModelError(f"two {kind}s are called {quote(name)}")
        self._ports.add((kind, name))

    def graph(self) -> Graph:
        if not (self.outputs or (self.owner and self.owner.op == IF)):
            raise ModelError('a graph needs at least one output, such as `output "y" = %y`')
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(self.outputs), tuple(self.output_names))


class _Parser:
    def __init__(self, blocks: dict[int, bytes], version: int) -> None:
        self._blocks = blocks
        self._arrays: dict[tuple[int, TensorType], Array] = {}
        self._symbols: dict[Label, Var] = {}
        self._scopes = [_Scope()]
        self._interface = InterfaceParser(self._symbols) if version > 1 else None

    @property
    def _scope(self) -> _Scope:
        return self._scopes[-1]

    def statement(self, line: Line, number: int) -> None:
        keywords = {
            "size": self._size,
            "input": self._input,
            "const": self._constant,
            "output": self._output,
            "guard": lambda line: self._top_level("guard").guard(line),
            "state": lambda line: self._top_level("state").state(line, self._scope.find),
            "}": self._close_body,
        }
        if line.next.kind == "value" or line.next.text in ATTRIBUTES:
            self._node(line, number)
        elif line.next.text in keywords:
            keywords[line.advance()](line)
        else:
            raise line.unexpected(
                "`size`, `input`, `const`, `output`, `guard`, `state`, or a node such as `%y = relu(%x)`"
            )
        line.finish()

    def finish(self) -> Graph:
        if owner := self._scope.owner:
            raise ModelError(f"the body that opens in line {owner.line_number} has no closing `}}`")
        return self._interface.finish(self._scope.graph()) if self._interface else self._scope.graph()

    def _top_level(self, keyword: str) -> InterfaceParser:
        if self._interface is None:
            raise ModelError(f"`{keyword}` needs the first line to be `{MAGIC} 2`")
        if self._scope.owner:
            raise ModelError(f"`{keyword}` cannot stand inside a fused node or a region")
        return self._interface

    def _size(self, line: Line) -> None:
        spelling = line.take("word", "the name of a size")
        label = Label.read(spelling)
        if spelling in RESERVED:
            raise ModelError(f"{spelling} is a reserved word; as a size it is written {label.as_size()}")
        if label in self._symbols:
            raise ModelError(f"the size {spelling} is declared twice")
        if line.next.text in ("range", "role", "element", "decided", "signed"):
            self._top_level(line.next.text)
        name = label.name or ""
        self._symbols[label] = self._interface.size(line, name) if self._interface else Var(name)

    def _input(self, line: Line) -> None:
        label, type_ = self._declaration(line, "an input")
        if label.name is None and not self._scope.owner:
            raise ModelError(f'an input needs a name, such as %x or %"{label.copy}"')
        self._scope.claim("input", label.name or "")
        if owner := self._scope.owner:
            position = len(self._scope.inputs)
            given = owner.inputs[position].type if position < len(owner.inputs) else None
            given = type_ if given and owner.op == WHILE else given  # The loop is checked as a whole.
            if not given or not agrees(type_, given):
                raise ModelError(f"{label.as_value()} is declared as {type_}, but the node passes {given or 'no more'}")
            type_ = replace(given, layout=None)
        self._scope.inputs.append(value := self._scope.define(label, type_))
        if self._interface and not owner:
            self._interface.input(line, value)

    def _constant(self, line: Line) -> None:
        label, type_ = self._declaration(line, "a constant")
        line.expect("=")
        if line.accept("elided"):
            raise ModelError(
                f"the elements of {label.as_value()} were left out when this text was printed, so it cannot be read "
                "back. Write the graph with save_text(), or with to_text() and no elide_constants"
            )
        if line.accept("data"):
            number = line.integer("the number of a block of data")
            if number not in self._blocks:
                raise ModelError(f"there is no block called data {number}")
            if (number, type_) not in self._arrays:
                self._arrays[number, type_] = _shaped(block_elements(self._blocks[number], type_.dtype), type_)
            array = self._arrays[number, type_]
        else:
            array = _shaped(parse_elements(line, type_.dtype), type_)
        self._scope.define(label, type_, array)

    def _declaration(self, line: Line, what: str) -> tuple[Label, TensorType]:
        label = line.value()
        line.expect(":")
        type_ = TermParser(line, self._symbols).type()
        if type_.layout:
            raise ModelError(f"{label.as_value()} is {what}, so it cannot have a layout")
        return label, type_

    def _output(self, line: Line) -> None:
        name = line.string("the name of the output")
        line.expect("=")
        label = line.value()
        value = self._scope.find(label)
        if value.type.layout:
            raise ModelError(f"{label.as_value()} has a layout, so it cannot be an output")
        self._scope.claim("output", name)
        self._scope.outputs.append(value)
        self._scope.output_names.append(name)

    def _node(self, line: Line, number: int) -> None:
        call = self._call(line, number)
        if call.op in ATTRIBUTES and self._interface is None:
            raise ModelError(f"`{call.op}` needs the first line to be `{MAGIC} 2`")
        if call.op in ATTRIBUTES and any(scope.owner and scope.owner.op == FUSED for scope in self._scopes):
            raise ModelError(f"`{call.op}` cannot stand inside a fused node")
        if call.op not in (FUSED, *REGIONS):
            line.finish()
            self._add_control(call, ()) if call.op in ATTRIBUTES else self._add(*_infer(call))
            return
        line.expect("{")
        if len(self._scopes) > MAX_NESTING:
            raise ModelError(f"fused nodes and regions nest deeper than {MAX_NESTING}")
        self._scopes.append(_Scope(call))

    def _call(self, line: Line, number: int) -> _Call:
        terms = TermParser(line, self._symbols)
        inputs: list[Value] = []
        attrs: dict[str, Any] = {}

        def argument() -> None:
            if line.next.kind == "value" and not attrs:
                inputs.append(self._scope.find(line.value()))
                return
            name = line.take("word", "an attribute" if attrs else "a value such as %x, or an attribute")
            line.expect("=")
            if name in attrs:
                raise ModelError(f"the attribute {name} is given twice")
            attrs[name] = terms.attribute()

        results = []
        if line.next.kind == "value":
            results = line.separated(lambda: (line.value(), terms.type() if line.accept(":") else None))
            line.expect("=")
        op = line.take("word", "an operator")
        line.enclosed("()", argument)
        sources = line.separated(lambda: line.string("the name of a source node")) if line.accept("from") else []
        return _Call(results, op, tuple(inputs), attrs, tuple(sources), number)

    def _close_body(self, line: Line) -> None:
        call = self._scope.owner
        if call is None:
            raise ModelError("this `}` closes nothing")
        scope = self._scopes.pop()
        body = scope.graph()
        if call.op == IF and line.accept("else"):
            line.expect("{")
            self._scopes.append(_Scope(call, (*scope.earlier, body)))
            return
        try:
            if call.op != FUSED:
                self._add_control(call, (*scope.earlier, body))
                return
            if len(call.inputs) != len(body.inputs):
                raise ModelError(f"its body takes {len(body.inputs)} of its {len(call.inputs)} inputs")
            self._add(call, [value.type for value in body.outputs], body)
        except ModelError as error:
            raise ModelError(f"the {call.op} node in line {call.line_number}: {error}") from None

    def _add_control(self, call: _Call, regions: Sequence[Graph]) -> None:
        if untyped := [label for label, declared in call.results if declared is None]:
            raise ModelError(f"{untyped[0].as_value()} needs a type, as each result of {call.op} does")
        types = [declared for _, declared in call.results if declared]
        node = control_node(call.op, call.inputs, types, regions, call.sources, **call.attrs)
        assert self._interface is not None
        self._interface.check_defined(node.defines)
        outputs = tuple(self._scope.define(label, each) for (label, _), each in zip(call.results, types))
        self._scope.nodes.append(replace(node, outputs=outputs))

    def _add(self, call: _Call, types: Sequence[TensorType], body: Graph | None = None) -> None:
        if len(types) != len(call.results):
            raise ModelError(f"{call.op} has {len(types)} result{'s' * (len(types) > 1)}, not {len(call.results)}")
        outputs = []
        for (label, declared), inferred in zip(call.results, types):
            check_product(inferred.shape)
            if declared and not agrees(declared, inferred):
                raise ModelError(f"{label.as_value()} is declared as {declared}, but {call.op} gives {inferred}")
            layout = declared.layout if declared else None
            outputs.append(self._scope.define(label, replace(inferred, layout=layout) if layout else inferred))
        self._scope.nodes.append(Node(call.op, call.inputs, call.attrs, tuple(outputs), call.sources, body))


def _infer(call: _Call) -> tuple[_Call, tuple[TensorType, ...]]:
    """The call with its default attributes filled in, and the types of its results."""
    operator = find_operator(call.op)
    attrs = operator.complete(len(call.inputs), call.attrs)
    try:
        return replace(call, attrs=attrs), operator.infer([value.type for value in call.inputs], attrs)
    except TilewrightError:
        raise
    except Exception as error:
        # An operator is ordinary Python, which fails in any number of ways on a string where it wants an axis.
        arguments = [*(value.type for value in call.inputs), *(f"{name}={value!r}" for name, value in attrs.items())]
        raise ModelError(f"{call.op} cannot take ({', '.join(map(str, arguments))}): {error}") from None


def _shaped(elements: Array, type_: TensorType) -> Array:
    if not type_.is_static:
        raise ModelError(f"a constant cannot have a symbolic size, as in {type_}")
    if elements.size != type_.size:
        raise ModelError(f"{type_} has {type_.size} elements, but {elements.size} are given")
    try:
        array = elements.reshape([dim for dim in type_.shape if isinstance(dim, int)])
    except ValueError:
        raise ModelError(f"{type_} is too large for an array, even an empty one") from None
    array.flags.writeable = False
    return array
