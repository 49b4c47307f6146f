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

_TOO_DEEP = f"calls and regions are nested more than {MAX_DEPTH} deep"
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
        assert block is not None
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
    """Reads only the functions that are called. A block is None if something in it has been refused."""

    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self._blocks: dict[str, Block | None] = {}
        self._callers: set[str] = set()
        self._values: dict[Any, str] = {}
        self._names: Counter[str] = Counter()
        self._depth = 0
        self.refusals = Refusals()

    def function(self, name: str) -> Block | None:
        if name not in self._functions:
            raise UnsupportedError(f"the function @{name} has no body")
        if name in self._callers:
            raise UnsupportedError(f"the function @{name} calls itself")
        if name not in self._blocks:
            self._blocks[name] = None
            self._callers.add(name)
            try:
                self._blocks[name] = self._block(self._functions[name].regions[0])
            finally:
                self._callers.remove(name)
        return self._blocks[name]

    def _block(self, region: Any) -> Block | None:
        if self._depth >= MAX_DEPTH:
            raise UnsupportedError(_TOO_DEEP)
        source = region.blocks[0]
        operations: list[Operation] = []
        *body, last = (each.operation for each in source.operations)
        if last.name not in ("func.return", "stablehlo.return"):
            raise UnsupportedError(f"it ends in {last.name}")
        steps = [each for each in body if not self._renames(each)]
        self._depth += 1
        for each in steps:
            kind = _kind(each)
            with self.refusals.watch(name := self._name(each, kind), kind):
                operations += filter(None, [self._operation(each, name, kind)])
        self._depth -= 1
        if len(operations) < len(steps):
            return None
        values = [*last.operands, *(x for each in body for x in each.results)]
        inner = [region for each in operations for region in each.regions]
        dynamic = any(None in read_type(x.type).shape for x in values) or any(each.has_dynamic_shapes for each in inner)
        types = tuple(read_type(x.type) for x in source.arguments)
        block = Block(self._named(source.arguments), types, tuple(operations), self._named(last.operands), dynamic)
        if block.depth > MAX_DEPTH:
            raise UnsupportedError(_TOO_DEEP)
        if block.size > MAX_OPERATIONS:
            raise UnsupportedError(f"with its calls inlined it exceeds {MAX_OPERATIONS} operations")
        return block

    def _renames(self, source: Any) -> bool:
        """A scalar that is reshaped to a scalar keeps its name. Otherwise its block could not run on whole tensors."""
        if source.name not in ("stablehlo.reshape", "stablehlo.broadcast_in_dim"):
            return False
        if source.operands[0].type.rank or source.result.type.rank:
            return False
        [self._values[source.result]] = self._named(source.operands)
        return True

    def _operation(self, source: Any, name: str, kind: str) -> Operation | None:
        if kind not in CONVERTERS:
            raise UnsupportedError("a custom call" if kind.startswith("@") else "")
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
        types = tuple(read_type(x.type) for x in source.results)
        if len(blocks := tuple(filter(None, regions))) < len(regions):
            return None
        operands, results = self._named(source.operands), self._named(source.results)
        operation = Operation(name, kind, CONVERTERS[kind], operands, results, types, attributes, blocks)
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
