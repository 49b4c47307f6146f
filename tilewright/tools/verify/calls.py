"""The calls that `verify` makes of both sides: several if the model has dynamic shapes, or state to carry along."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import dtypes
from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, InputError, ModelError, TilewrightError
from tilewright.frontends.recipes.randomness import GENERATOR
from tilewright.relay_like.dimensions import DynamicShapes
from tilewright.runtime.arrays import check_shapes
from tilewright.runtime.model import Model, first_program
from tilewright.runtime.ports import Port
from tilewright.runtime.state import State
from tilewright.tools.profile.bench import missing_ports, with_sizes
from tilewright.tools.verify.search import Arrays, Reference

MAX_CALLS = 3
MAX_ELEMENTS = 1 << 24  # Of an input, in a call beyond the smallest.


@dataclass(frozen=True)
class Call:
    sizes: Mapping[str, int]  # Of the dynamic dimensions.
    inputs: Arrays  # These three end with the state.
    actual: Sequence[Array]
    expected: Sequence[Array]


@dataclass(frozen=True)
class Caller:
    model: Model
    source: Source
    ports: Sequence[Port]  # The source's inputs as they were compiled, with those of the state.
    dynamic_sizes: DynamicShapes | None
    reference: Reference  # It takes the state as inputs, and returns the next as outputs.

    def calls(self, given: Arrays, seed: int) -> list[Call]:
        """A model may refuse random integers as indices or divisors, so ones and then zeros are tried too."""
        has_integers = any(port.name not in given and not dtypes.is_float(port.dtype) for port in self.model.inputs)
        attempts = []
        for integer in (None, 1, 0) if has_integers else (None,):
            attempts.append(self._attempt(given, np.random.default_rng(seed), integer))
            if not attempts[-1][1]:
                break
        calls, errors = max(attempts, key=lambda attempt: (len(attempt[0]), not attempt[1]))
        if not calls:
            raise errors[0]
        for error in errors:
            warnings.warn(f"a further call could not be compared: {error}", stacklevel=2)
        return calls

    def _attempt(
        self, given: Arrays, rng: np.random.Generator, integer: int | None
    ) -> tuple[list[Call], list[TilewrightError]]:
        self.model.reset()
        calls: list[Call] = []
        errors: list[TilewrightError] = []
        state: Arrays = {}
        for number in range(MAX_CALLS):
            choices = self._choices(given, state)
            # With state, the same sizes make a new test, for as long as there is room for them.
            if number and len(choices) <= (0 if self.source.state else number):
                break
            sized = with_sizes(self.model.inputs, choices[: number + 1][-1] if choices else {})
            drawn = {port.name: _draw(port, rng, integer) for port in missing_ports(sized, given, "be verified")}
            try:
                calls.append(self._call({**given, **drawn}, state))
            except (ExecutionError, InputError, ModelError) as error:
                errors.append(error)
                if self.source.state:  # One side may have moved on without the other.
                    break
            else:
                first = len(self.model.outputs)
                state = {port.name: x for port, x in zip(self._state_ports, calls[-1].expected[first:])}
        return calls, errors

    @property
    def _state_ports(self) -> Sequence[Port]:
        """The reference has a generator of its own."""
        return [port for port in self.ports[len(self.model.inputs) :] if port != GENERATOR]

    def _choices(self, given: Arrays, state: Arrays) -> list[dict[str, int]]:
        """Sizes from small to large, for the dimensions that neither the given inputs nor the state have settled."""
        known = check_shapes(self.ports, {name: array.shape for name, array in given.items()})
        if (sizes := self.dynamic_sizes) is None:
            return [{}]
        histories = [each for each in sizes.dimensions.values() if each.role == "history" and not each.element]
        known = {each.name: each.least for each in histories} | self._sizes(state) | known
        narrowed = {
            s: replace(d, least=known[d.name], most=known[d.name]) for s, d in sizes.usual.items() if d.name in known
        }
        samples = replace(sizes, usual={**sizes.usual, **narrowed}).samples()
        fitting = [each for each in samples if all(each.get(name, size) == size for name, size in known.items())]
        return fitting[:1] + [each for each in fitting[1:] if self._most_elements(each) <= MAX_ELEMENTS]

    def _most_elements(self, sizes: Mapping[str, int]) -> int:
        return max((math.prod(map(int, port.shape or ())) for port in with_sizes(self.model.inputs, sizes)), default=0)

    def _sizes(self, arrays: Arrays) -> dict[str, int]:
        shapes = ((port.shape or (), arrays[port.name].shape) for port in self.ports if port.name in arrays)
        return {dim: size for dims, shape in shapes for dim, size in zip(dims, shape) if isinstance(dim, str)}

    def _call(self, inputs: Arrays, state: Arrays) -> Call:
        """Ours runs first, since it checks every index. Each side carries its own state along."""
        actual, kept = self.model.run(inputs), self.model.state
        actual += [kept[port.name] for port in self._state_ports]
        inputs = {**inputs, **(state or self._first_state(inputs))}
        expected = self.reference.outputs(inputs)
        if (outputs := compared_outputs(self.source)) != self.reference.source.outputs:  # Pairing has moved some.
            by_name = {port.name: array for port, array in zip(self.reference.source.outputs, expected)}
            expected = [by_name[port.name] for port in outputs]
        return Call(self._sizes(inputs), inputs, actual, expected)

    def _first_state(self, inputs: Arrays) -> Arrays:
        """A program may know more of its shape than the source says, and has another order of its axes."""
        program = first_program(self.model)
        slots, ports = (program.state, program.inputs) if program and program.state else (self.source.state, self.ports)
        state = State(slots, ports, list(self.source.ranges.values()))
        arrays = zip(self._state_ports, slots, state.initial([inputs[port.name] for port in self.model.inputs]))
        return {port.name: np.moveaxis(x, 0, slot.axis) if slot.axis else x for port, slot, x in arrays}


def compared_outputs(source: Source) -> tuple[Port, ...]:
    return tuple(port for port in source.outputs if port != GENERATOR)


def _draw(port: Port, rng: np.random.Generator, integer: int | None) -> Array:
    shape, dtype = tuple(map(int, port.shape or ())), dtypes.to_numpy(port.dtype)
    if dtypes.is_float(port.dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if integer is not None:
        return np.full(shape, integer, dtype)
    # Bytes are pixels or quantised values. Wider integers are mostly indices and masks, which 0 and 1 both suit.
    if port.dtype in ("int8", "uint8"):
        return np.asarray(rng.integers(*dtypes.integer_range(port.dtype), shape, endpoint=True)).astype(dtype)
    bits = np.asarray(rng.integers(0, 2, shape))
    if shape:
        bits[..., :1] = 1  # No row of a mask is empty.
    return bits.astype(dtype)
