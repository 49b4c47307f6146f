"""Resource variables. `resource_state.py` finds them, and works out their first values."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.subgraphs import Subgraph
from tilewright.frontends.tflite.table import converter
from tilewright.relay_like import Value

converter("VAR_HANDLE")(lambda b, *, resource: b.constant(resource, "int32"))


@converter("CALL_ONCE")
def call_once(b: FoldingBuilder, *, init_subgraph_index: Subgraph, resources: Resources) -> Any:
    """Its subgraph has run as the file was read."""
    return []


@converter("READ_VARIABLE", quantized="stored")
def read_variable(b: FoldingBuilder, handle: Value, *, resources: Resources) -> Any:
    return [resources.find(handle)[1]]


@converter("ASSIGN_VARIABLE", quantized="stored")
def assign_variable(b: FoldingBuilder, handle: Value, x: Value, *, resources: Resources) -> Any:
    number, old = resources.find(handle)
    if x.dtype != old.dtype:
        raise ModelError(f"the variable is {old.dtype}, and is assigned {x.dtype}")
    if number not in resources.changing:
        raise UnsupportedError("which variable it means is known only when the model runs")
    return list({**resources.changing, number: x}.values())
