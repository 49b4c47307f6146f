"""From text or bytecode to a verified MLIR module of StableHLO. The parser and the verifier are jaxlib's."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from tilewright.errors import ModelError
from tilewright.files.text import decode_text

BYTECODE = b"ML\xefR"
MAX_BRACKETS = 200  # Inside one another. MLIR's parser recurses, and has no limit of its own.
MAX_MESSAGE = 400

_UNNAMED_FILE = "-"  # What MLIR calls the text that it was given.
_PORTABLE = re.compile(re.escape(BYTECODE) + b".StableHLO_v", re.DOTALL)
_NO_BRACKETS = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|->|[^][(){}<>"/-]++|["/-]')
_LOCATION = re.compile(rb'(?<!= )\bloc\((?:#[\w.$]+|unknown|"[^"\n]*"[ \w:]*)\)')


def parse_module(content: bytes, native: Collection[str]) -> Any:
    """CHLO's operators become StableHLO's, but for the `native` ones, which become composites as in JAX's exports."""
    context = _context()
    module = (_from_bytecode if content.startswith(BYTECODE) else _from_text)(content, context)
    if _holds_chlo(module):
        stablehlo.register_stablehlo_passes()
        wrap = f"stablehlo-wrap-in-composite{{op-names={','.join(native)}}}"
        steps = f"{wrap},func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)"
        with suppress(ir.MLIRError):  # What is left over is refused by name.
            passmanager.PassManager.parse(f"builtin.module({steps})", context).run(module.operation)
    return module


def line_of(location: Any) -> int | None:
    """The line in the text that was parsed, unless that gave the operation a location of its own."""
    location = ir.Location.from_attr(location.attr, location.context)  # That of a diagnostic lacks its subclass.
    is_ours = isinstance(location, ir.FileLineColLoc) and location.filename == _UNNAMED_FILE
    return (location.start_line or None) if is_ours else None


def _context() -> Any:
    registry, context = ir.DialectRegistry(), ir.Context()
    context.enable_multithreading(False)
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return context


def _from_bytecode(content: bytes, context: Any) -> Any:
    messages: list[str] = []

    def note(diagnostic: Any) -> bool:
        messages.append(diagnostic.message)
        return True

    with context.attach_diagnostic_handler(note):
        try:
            if _PORTABLE.match(content):
                return stablehlo.deserialize_portable_artifact(context, content)
            return ir.Module.parse(content, context)
        except ir.MLIRError as error:
            messages += [diagnostic.message for diagnostic in error.error_diagnostics]
        except ValueError as error:
            messages.append(str(error))
    raise ModelError(": ".join(["the bytecode is damaged, or too new for this jaxlib", *messages[:1]])[:MAX_MESSAGE])


def _from_text(content: bytes, context: Any) -> Any:
    try:  # MLIR's comments and strings may hold any bytes.
        content = decode_text(content, "surrogateescape").encode(errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise ModelError(f"it is neither bytecode nor {error.encoding.upper()} text: {error.reason}") from None
    brackets = np.frombuffer(_NO_BRACKETS.sub(b"", content), np.uint8)
    depths = np.where(np.isin(brackets, list(b"([{<")), 1, -1).cumsum()
    if (depths - np.minimum.accumulate(depths)).max(initial=0) >= MAX_BRACKETS:
        raise ModelError(f"its brackets are nested more than {MAX_BRACKETS} deep")
    # The verifier reports an operation's own location, such as JAX gives each. Without those, it reports the line.
    try:
        return ir.Module.parse(content, context)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
    if line_of(first.location) is None:
        try:
            ir.Module.parse(_LOCATION.sub(b"", content), context)
        except ir.MLIRError as error:
            first = next((each for each in error.error_diagnostics if each.message == first.message), first)
    line = line_of(first.location)
    raise ModelError(f"{f'line {line}' if line else first.location}: {first.message}"[:MAX_MESSAGE])


def _holds_chlo(module: Any) -> bool:
    found = []

    def visit(operation: Any) -> Any:
        if not operation.name.startswith("chlo."):
            return ir.WalkResult.ADVANCE
        found.append(operation.name)
        return ir.WalkResult.INTERRUPT

    module.operation.walk(visit)
    return bool(found)
