"""A StableHLO function that has been read and checked, and can become a graph for any shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.errors import ModelError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.function import Function
from tilewright.frontends.problems import blame
from tilewright.frontends.stablehlo.blocks import Block, Body, Declared
from tilewright.frontends.stablehlo.operands import whole
from tilewright.frontends.stablehlo.parsing import BYTECODE
from tilewright.frontends.stablehlo.reading import read_entry
from tilewright.frontends.stablehlo.rehearsal import rehearse
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port

if TYPE_CHECKING:
    from tilewright.frontends.stablehlo.exports import ExportedCall


@dataclass(frozen=True, eq=False)
class StablehloModel:
    name: str  # What messages call the model.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    block: Block = field(repr=False)
    call: ExportedCall | None = None

    @classmethod
    def load(cls, source: Any, entry: str | None = None) -> StablehloModel:
        """`source` is a `jax.export.Exported`, or the path of text, bytecode, or a serialised export."""
        if not isinstance(source, str | os.PathLike):
            return cls._of_export(source.fun_name, source, entry)
        name = os.fspath(source)
        try:
            content = Path(source).read_bytes()
        except OSError as error:
            raise ModelError(f"{name}: the file cannot be read: {error.strerror or error}") from None
        if content.find(BYTECODE) > 0:  # An export has no mark of its own, but holds bytecode, which no text can.
            from tilewright.frontends.stablehlo.exports import deserialized

            with blame(name):
                exported = deserialized(content)
            rehearse(exported.mlir_module_serialized, entry, name)
            return cls._of_export(name, exported, entry)
        if content.startswith(BYTECODE):
            rehearse(content, entry, name)
        return cls._of_module(name, content, entry)

    @classmethod
    def _of_module(cls, name: str, content: bytes, entry: str | None) -> StablehloModel:
        found = read_entry(content, entry, name)
        inputs = _ports("arg", found.input_names, found.block.types)
        return cls(name, inputs, _ports("result", found.output_names, found.output_types), found.block)

    @classmethod
    def _of_export(cls, name: str, exported: Any, entry: str | None) -> StablehloModel:
        from tilewright.frontends.stablehlo.exports import ExportedCall

        if entry not in (None, "main", "@main"):
            return cls._of_module(name, exported.mlir_module_serialized, entry)
        found, call = read_entry(exported.mlir_module_serialized, entry, name), ExportedCall.of(exported)
        first = int(call.platform is not None)
        if (len(found.block.types), len(found.output_types)) != (first + len(call.kept), len(exported.out_avals)):
            raise ModelError(f"{name}: its module does not take and return what its signature says")
        inputs = _ports("arg", found.input_names[first:], found.block.types[first:], list(call.kept.values()))
        outputs = _ports("result", found.output_names, found.output_types, exported.out_avals)
        return cls(name, inputs, outputs, found.block, call)

    @property
    def function(self) -> Function:
        return Function(self.inputs, self._build, tuple(port.name for port in self.outputs))

    def _build(self, b: FoldingBuilder, inputs: Sequence[Value]) -> list[Value]:
        if self.call and self.call.platform is not None:
            inputs = [b.constant(self.call.platform, self.block.types[0].dtype), *inputs]
        with blame(self.name):
            return [whole(b, x) for x in Body(self.block).run(b, inputs)]


def _ports(stem: str, names: Sequence[str], types: Sequence[Declared], avals: Sequence[Any] = ()) -> tuple[Port, ...]:
    """A dynamic size has the name that it has in `avals`, JAX's types, or else one of its own."""
    ports: dict[str, Port] = {}
    for position, (given, declared, aval) in enumerate(zip_longest(names, types, avals)):
        name = given or f"{stem}{position}"
        while name in ports:
            name += f"#{position}"
        labels = dict(enumerate(aval.shape if aval else ()))
        dims = [str(labels.get(n, f"{name}_{n}")) if size is None else size for n, size in enumerate(declared.shape)]
        ports[name] = Port(name, tuple(dims), declared.dtype)
    return tuple(ports.values())
