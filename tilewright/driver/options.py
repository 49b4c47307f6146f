"""The options that change what a source means: ranges of dimensions, state, the seed, and the storage of weights."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tilewright.driver.sources import ImportedSource, Source
from tilewright.errors import OptionError
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.recipes.randomness import GENERATOR, seeded, with_generator
from tilewright.relay_like import Value
from tilewright.relay_like.weight_rounding import check_kind
from tilewright.runtime.sizing import MAX_SIZE, Dimension
from tilewright.runtime.state import StateSlot

MAX_LISTED_NAMES = 12


def with_options(
    source: Source, dims: Any = None, state: Any = None, weights: str | None = None, random_seed: Any = None
) -> Source:
    if not isinstance(dims, Mapping | None):
        raise OptionError(f"dims maps dimensions to ranges, such as {{'sequence_length': (1, 512)}}, not {dims!r}")
    if not isinstance(state, Mapping | None):
        raise OptionError(f"state maps inputs to outputs, such as {{'past': 'present'}}, not {state!r}")
    if weights is not None:
        check_kind(weights)
    source = copy.copy(source)
    if (state or weights) and not isinstance(source, ImportedSource):
        raise OptionError("tensor expressions have neither state nor weights")
    if state and isinstance(source, ImportedSource):
        sides = (ports[: len(ports) - len(source.state)] for ports in (source.inputs, source.outputs))
        _pair(source, _spelled_out(state, *([port.name for port in ports] for ports in sides)))
    _seed(source, random_seed)
    source.weights = weights
    source.ranges = {**source.ranges, **{name: _range(source, name, given) for name, given in (dims or {}).items()}}
    return source


def _seed(source: Source, seed: Any) -> None:
    """A graph has its generator already, if it needs one. Any other source gets it here, as its last state."""
    if not (seed is None or (isinstance(seed, Integral) and 0 <= int(seed) < 1 << 64)):
        raise OptionError(f"random_seed is a whole number from 0 to 2**64 - 1, not {seed!r}")
    if not isinstance(source, ImportedSource):
        return
    function = source.function
    if function.draws:
        function, source.outputs = with_generator(function), (*source.outputs, GENERATOR)
        source.inputs = function.inputs
    if seed is not None:
        slots = zip(function.inputs[len(function.inputs) - len(function.state) :], function.state)
        function = replace(function, state=tuple(seeded(int(seed)) if x == GENERATOR else slot for x, slot in slots))
    source.function, source.state = function, function.state


def _range(source: Source, name: str, given: Any) -> Dimension:
    names = list(dict.fromkeys(dim for port in source.inputs for dim in port.shape or () if isinstance(dim, str)))
    if name not in names:
        raise OptionError(f"there is no dynamic dimension {name!r}; the model has {_listed(names)}")
    try:
        least, most = map(operator.index, given if isinstance(given, tuple | list) else (given, given))
    except (TypeError, ValueError):
        raise OptionError(f"the range of {name} is a whole number or a pair of them, not {given!r}") from None
    allowed = source.ranges.get(name, Dimension(name))
    if not allowed.least <= least <= most <= allowed.most:
        limit = "2**31 - 1" if allowed.most == MAX_SIZE else allowed.most
        raise OptionError(
            f"the range of {name} must rise and lie within {allowed.least} to {limit}, not {least} to {most}"
        )
    return Dimension(name, least, most)


def _spelled_out(state: Mapping[Any, Any], inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """A `*` in both names stands for the same text, so that one pair can name the caches of all layers."""
    pairs: dict[str, str] = {}
    for taken, given in state.items():
        if not (isinstance(taken, str) and isinstance(given, str)):
            raise OptionError(f"state pairs the name of an input with that of an output, not {taken!r} with {given!r}")
        head, star, tail = taken.partition("*")
        found = {taken: given} if taken in inputs else {}
        for name in inputs if star and not found else ():
            if name.startswith(head) and name[len(head) :].endswith(tail):
                found[name] = given.replace("*", name[len(head) : len(name) - len(tail)], 1)
        if not found:
            raise OptionError(f"there is no input {taken!r} to keep as state; the model takes {_listed(inputs)}")
        for name, output in found.items():
            if output not in outputs:
                raise OptionError(f"there is no output {output!r} for the state {name!r}; there are {_listed(outputs)}")
            if name in pairs or output in pairs.values():
                raise OptionError(f"{name if name in pairs else output!r} is paired twice in the state")
            pairs[name] = output
    return pairs


def _pair(source: ImportedSource, pairs: Mapping[str, str]) -> None:
    """Move the paired inputs and outputs to the end, behind any state that the source has of its own."""
    if source.convention:
        raise OptionError("a model that is called as its framework's function has no inputs to pair; use a buffer")
    function, names = source.function, [port.name for port in source.inputs]
    taken, given = [names.index(name) for name in pairs], [function.output_names.index(n) for n in pairs.values()]
    inputs = [n for n in range(len(names)) if n not in taken] + taken
    outputs = [n for n in range(len(function.output_names)) if n not in given] + given
    if len(outputs) == len(given) + len(source.state):
        raise OptionError("every output is state, so the model would return nothing")
    if unranked := [names[n] for n in taken if source.inputs[n].shape is None]:
        raise OptionError(f"the state {unranked[0]!r} has no known number of dimensions")

    def build(b: FoldingBuilder, values: Sequence[Value]) -> list[Value]:
        results = function.build(b, [values[inputs.index(n)] for n in range(len(inputs))])
        return [results[n] for n in outputs]

    source.inputs, source.outputs = tuple(source.inputs[n] for n in inputs), tuple(source.outputs[n] for n in outputs)
    source.state += (StateSlot(),) * len(pairs)
    order = tuple(function.output_names[n] for n in outputs)
    source.function = replace(function, inputs=source.inputs, build=build, output_names=order, state=source.state)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED_NAMES} more" * (len(names) > MAX_LISTED_NAMES)
    return ", ".join(map(repr, names[:MAX_LISTED_NAMES])) + more or "none"
