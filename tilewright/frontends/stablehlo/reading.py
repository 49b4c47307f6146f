"""From an MLIR function to checked blocks. What can be refused without the shapes is refused here."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

import tilewright.frontends.stablehlo.converters  # noqa: F401  # Importing them registers them.
from tilewright.errors import ModelError, OptionError, UnsupportedError
from tilewright.frontends.problems import Refusals, blame
from tilewright.frontends.stablehlo.attributes import named, read_attributes, read_resource, read_type
from tilewright.frontends.stablehlo.blocks import Block, Declared, Operation
from tilewright.frontends.stablehlo.parsing import line_of, parse_module
from tilewright.frontends.stablehlo.table import CONVERTERS

MAX_OPERATIONS = 200_000  # With all calls inlined.
MAX_DEPTH = 64  # Of calls and regions.
MAX_LISTED = 20

_CHLO = [kind for kind in CONVERTERS if kind.startswith("chlo.")]


@dataclass(frozen=True, eq=False)
class Entry:
    """The function to compile. A name that the module does not give is empty."""

    block: Block
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    output_types: tuple[Declared, ...]


def read_entry(content: bytes, entry: str | None, name: str) -> Entry:
    """`name` is what messages call the model."""
    try:
        with blame(name):
            module = parse_module(content, _CHLO)
            functions = _functions(module.operation)
            function, reader = functions[_choose(functions, entry, name)], _Reader(functions)
            block = reader.function(function.attributes["sym_name"].value)
        reader.refusals.raise_if_any(name)
        with blame(name):
            return _entry(function, block)
    except (UnicodeDecodeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "conversion error" not in str(error):
            raise
        raise ModelError(f"{name}: a name in it is not UTF-8") from None


def _functions(module: Any) -> dict[str, Any]:
    """Those that have a body."""
    found = [each.operation for each in module.regions[0].blocks[0].operations]
    functions = [each for each in found if each.name == "func.func" and len(each.regions[0].blocks)]
    return {each.attributes["sym_name"].value: each for each in functions}


def _choose(functions: dict[str, Any], wanted: str | None, name: str) -> str:
    if not functions:
        raise ModelError("the module has no functions")
    public = [
        key for key, each in functions.items() if "private" not in str(named(each.attributes).get("sym_visibility"))
    ]
    if wanted is None and ("main" in functions or len(public or functions) == 1):
        return "main" if "main" in functions else next(iter(public or functions))
    if isinstance(wanted, str) and (found := wanted.removeprefix("@")) in functions:
        return found
    names = list(dict.fromkeys([*public, *functions]))
    listed = ", ".join(map(repr, names[:MAX_LISTED])) + f" and {len(names) - MAX_LISTED} more" * (
        len(names) > MAX_LISTED
    )
    raise OptionError(
        f"{name} has no function {wanted or 'main'!r}; it has {listed}. Choose one with entry= or --entry"
    )


def _entry(function: Any, block: Block) -> Entry:
    attributes = named(function.attributes)
    types = tuple(map(read_type, attributes["function_type"].value.results))
    if not types:
        raise ModelError("the function returns nothing")

    def noted(side: str, key: str, position: int) -> str:
        note = named(attributes[side][position]).get(key) if side in attributes else None
        return note.value if isinstance(note, ir.StringAttr) else ""

    arguments = enumerate(function.regions[0].blocks[0].arguments)
    inputs = (noted("arg_attrs", "jax.arg_info", n) or _name_in(x.location) for n, x in arguments)
    return Entry(
        block, tuple(inputs), tuple(noted("res_attrs", "jax.result_info", n) for n in range(len(types))), types
    )


def _name_in(location: Any) -> str:
    return location.name_str if isinstance(location, ir.NameLoc) else ""


class _Reader:
    """Reads only the functions that are called."""

    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self._blocks: dict[str, Block | None] = {}  # None while it is being read.
        self._values: dict[Any, str] = {}
        self._names: Counter[str] = Counter()
        self._depth = 0
        self._unread = 0  # Operations that are being read, or were refused. A block that lacks some is not judged.
        self.refusals = Refusals()

    def function(self, name: str) -> Block:
        if name not in self._functions:
            raise UnsupportedError(f"the function @{name} has no body")
        if name not in self._blocks:
            self._blocks[name] = None
            try:
                self._blocks[name] = self._block(self._functions[name].regions[0])
            except UnsupportedError:
                del self._blocks[name]
                raise
        if (block := self._blocks[name]) is None:
            raise UnsupportedError(f"the function @{name} calls itself")
        return block

    def _block(self, region: Any) -> Block:
        if len(region.blocks) != 1:
            raise UnsupportedError("it branches between blocks")
        if self._depth >= MAX_DEPTH:
            raise UnsupportedError(f"calls and regions are nested more than {MAX_DEPTH} deep")
        source, operations, unread = region.blocks[0], [], self._unread
        *body, last = (each.operation for each in source.operations)
        if last.name not in ("func.return", "stablehlo.return"):
            raise UnsupportedError(f"it ends in {last.name}")
        self._depth += 1
        for each in body:
            kind = _kind(each)
            name = self._name(each, kind)
            self._unread += 1
            with self.refusals.watch(name, kind):
                if operation := self._operation(each, name, kind):
                    operations.append(operation)
                self._unread -= 1
        self._depth -= 1
        types = tuple(read_type(x.type) for x in source.arguments) if self._unread == unread else ()
        values = [*last.operands, *(x for each in body for x in each.results)]
        is_open = any(not getattr(x.type, "has_static_shape", True) for x in values) or any(
            inner.has_open_sizes for each in operations for inner in each.regions
        )
        block = Block(self._named(source.arguments), types, tuple(operations), self._named(last.operands), is_open)
        if block.size > MAX_OPERATIONS or block.depth > MAX_DEPTH:
            raise UnsupportedError(
                f"with its calls inlined it exceeds {MAX_OPERATIONS} operations or {MAX_DEPTH} levels"
            )
        return block

    def _operation(self, source: Any, name: str, kind: str) -> Operation | None:
        """None if it only gives another name to its operand."""
        if kind not in CONVERTERS:
            raise UnsupportedError("a custom call" if kind.startswith("@") else "")
        unread = self._unread
        regions, attributes = [self._block(region) for region in source.regions], read_attributes(source.attributes)
        match source.name:
            case "func.call":
                regions.append(self.function(attributes.pop("callee")))
            case "stablehlo.composite" if kind == "call":
                regions.append(self.function(attributes["decomposition"]))
                attributes = {}
            case "stablehlo.composite":
                attributes = {k: v for k, v in attributes.items() if k not in ("name", "decomposition", "version")}
            case "stablehlo.custom_call":
                del attributes["call_target_name"]
                regions += map(self.function, attributes.pop("called_computations", ()))
            case "stablehlo.constant" if isinstance(attributes["value"], str):
                attributes["value"] = read_resource(source)
        operand_types = [read_type(x.type) for x in source.operands]
        types = tuple(read_type(x.type) for x in source.results)
        if kind in ("reshape", "broadcast_in_dim") and not types[0].shape and not operand_types[0].shape:
            [self._values[source.result]] = self._named(source.operands)
            return None
        operands, results = self._named(source.operands), self._named(source.results)
        operation = Operation(name, kind, CONVERTERS[kind], operands, results, types, attributes, tuple(regions))
        if self._unread == unread:
            operation.converter.check_operation(operation)
        return operation

    def _named(self, values: Any) -> tuple[str, ...]:
        return tuple(self._values.setdefault(value, f"%{len(self._values)}") for value in values)

    def _name(self, operation: Any, kind: str) -> str:
        """Such as `Dense_0/dot_general`, `add#2` or `add at line 7`."""
        line = line_of(operation.location)
        given = re.sub(r"^(jit\([^/]*\)/)+(?=.)", "", _name_in(operation.location))
        name = given or (f"{kind} at line {line}" if line else kind)
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"


def _kind(operation: Any) -> str:
    """A composite means its decomposition, unless it stands for an operator of CHLO that has a converter."""
    match operation.name:
        case "stablehlo.custom_call":
            return f"@{operation.attributes['call_target_name'].value}"
        case "stablehlo.composite" if operation.attributes["name"].value in _CHLO:
            return str(operation.attributes["name"].value)
        case "stablehlo.composite" | "func.call":
            return "call"
        case "stablehlo.bitcast_convert" if _width(operation.operands[0]) != _width(operation.result):
            return "bitcast_convert to another width"  # Only the other kind is elementwise.
    return str(operation.name.removeprefix("stablehlo."))


def _width(value: Any) -> int | None:
    return getattr(value.type.element_type, "width", None)
