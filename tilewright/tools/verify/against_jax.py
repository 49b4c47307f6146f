"""A StableHLO module under verification, against XLA on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend, mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.frontends.stablehlo.exports import ExportedCall, deserialized
from tilewright.frontends.stablehlo.parsing import BYTECODE, parse_module
from tilewright.runtime.arrays import to_native
from tilewright.tools.verify.search import Arrays, Reference, running


class JaxReference(Reference):
    def __init__(self, path: Path, source: Source, entry: str | None) -> None:
        self.source, self.framework = source, f"XLA on the CPU, from JAX {jax.__version__}"
        self._path, self._entry, self._content = path, entry, path.read_bytes()
        if self._content.find(BYTECODE) > 0:
            self._content = deserialized(self._content).mlir_module_serialized

    def outputs(self, inputs: Arrays) -> list[Array]:
        arrays = [to_native(inputs[port.name]) for port in self.source.inputs]
        if isinstance(call := self.source.convention, ExportedCall) and call.platform is not None:
            arrays.insert(0, np.array(call.platform, np.int32))
        module, device = parse_module(self._content, ()), jax.devices("cpu")[0]
        with running("XLA", self._path, ir.MLIRError, RuntimeError, ValueError), module.context, jax.enable_x64():
            code = _with_shapes(module, _make_main(module, self._entry), arrays)
            program = device.client.compile_and_load(code, [device], backend.get_compile_options(1, 1))
            return list(map(np.asarray, program.execute([jax.device_put(x, device) for x in arrays])))


def _make_main(module: Any, entry: str | None) -> Any:
    """XLA runs the function of that name. The importer has checked that there is no doubt which is meant."""
    functions = {x.sym_name.value: x for x in module.body if x.operation.name == "func.func" and len(x.body.blocks)}
    public = [name for name, each in functions.items() if "private" not in str(each.sym_visibility)]
    chosen = entry.removeprefix("@") if entry else "main" if "main" in functions else (public or list(functions))[0]
    renamings = {} if chosen == "main" else {"main": "main.before", chosen: "main"}
    for old, new in renamings.items():
        if old in functions:
            ir.SymbolTable.replace_all_symbol_uses(old, new, module.operation)
            ir.SymbolTable.set_symbol_name(functions[old], new)
    for name, function in functions.items():
        function.attributes["sym_visibility"] = ir.StringAttr.get("public" if name == chosen else "private")
    return functions[chosen]


def _with_shapes(module: Any, main: Any, arrays: Sequence[Array]) -> bytes:
    """XLA compiles for fixed sizes."""
    if all(each.has_static_shape for each in main.type.inputs):
        return bytes(module.operation.get_asm(binary=True))
    types = (f"tensor<{''.join(f'{n}x' for n in x.shape)}{t.element_type}>" for x, t in zip(arrays, main.type.inputs))
    stablehlo.register_stablehlo_passes()
    refine = f"builtin.module(stablehlo-refine-arguments{{types='{','.join(types)}'}})"
    passmanager.PassManager.parse(refine).run(module.operation)
    return bytes(mlir.refine_polymorphic_shapes(module.operation.get_asm(binary=True)))
