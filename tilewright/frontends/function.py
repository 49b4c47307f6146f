"""A model as every importer presents it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.frontends.folding import FoldingBuilder
from tilewright.relay_like import Value
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension
from tilewright.runtime.state import StateSlot


@dataclass(frozen=True)
class Function:
    """What builds a model's outputs from inputs of any shapes that the ports allow."""

    inputs: tuple[Port, ...]
    build: Callable[[FoldingBuilder, Sequence[Value]], Sequence[Value]]
    output_names: tuple[str, ...]
    state: tuple[StateSlot, ...] = ()  # The last inputs and outputs are its own.
    ranges: Mapping[str, Dimension] = field(default_factory=dict)
    draws: bool = False  # Whether its builder must be given a generator of random numbers.
    names_bind: bool = True  # Whether two axes with one name must have one size. ONNX Runtime does not check that.
