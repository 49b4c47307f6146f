"""The table of converters. A converter's signature says what it supports, so that is known before it runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.converter import BaseConverter, F, registering
from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.tflite.operands import ACTIVATIONS, Grid, Operand, clipped, dequantized, quantized
from tilewright.frontends.tflite.resources import Resources
from tilewright.frontends.tflite.tensors import COMPLEX, Tensor
from tilewright.relay_like.ops.quantized import BYTES

# What a converter of plain values is given where tensors are quantised:
#   "refused"  nothing, unless the operator has a second converter
#   "stored"   the integers as they are, since it only moves or orders them; complex numbers go part by part
#   "real"     the real numbers, and its result is quantised
#   "weights"  the real numbers, if only weights are quantised, to int8
Quantized: TypeAlias = Literal["refused", "stored", "real", "weights"]

ACTIVATION = "fused_activation_function"
# These repeat what the tensors say, or matter only to kernels that are not matched.
REDUNDANT = {
    *("depth_multiplier", "in_data_type", "out_data_type", "out_type", "output_type", "quantized_bias_type"),
    *("num", "num_splits", "values_count", "asymmetric_quantize_inputs", "pot_scale_int16"),
}
WITH_INT16 = (*BYTES, "int16")
_FROM_CONTEXT = ("output", "output_count", "dtype", "resources")


@dataclass(frozen=True)
class Converter(BaseConverter):
    quantized: Quantized = "refused"
    takes_operands: bool = False
    exact: bool = True  # Whether quantised results equal those of LiteRT's reference kernels, or may be a step off.
    dtypes: Sequence[str] = BYTES  # Of the quantised tensors that it takes as operands.
    updates: Sequence[int] = ()  # The positions of the inputs whose new values follow its results.

    @property
    def takes_resources(self) -> bool:
        return "resources" in self.keywords

    def check(self, inputs: Sequence[Tensor | None], options: Mapping[str, Any], changed: Collection[str]) -> None:
        """`changed` are the options that differ from their defaults."""
        for name in changed:
            if name not in self.keywords and name not in REDUNDANT and name != ACTIVATION:
                raise UnsupportedError(f"the option {name} = {options[name]} is not supported")
        if ACTIVATION not in self.keywords and options.get(ACTIVATION, "NONE") not in ACTIVATIONS:
            raise UnsupportedError(f"the fused activation {options[ACTIVATION]} is not supported")
        if missing := self.missing({*options, *_FROM_CONTEXT}):
            raise ModelError(f"the option {missing[0]} is missing")
        slots = self.inputs
        if self.max_inputs is not None and len(inputs) > self.max_inputs:
            raise ModelError(f"it has {len(inputs)} inputs, and takes {len(slots)}")
        for position in range(max(len(inputs), len(slots) - (self.takes_resources and self.max_inputs is None))):
            slot = slots[min(position, len(slots) - 1)]
            optional = slot.default is None or "None" in str(slot.annotation)
            if not optional and (position >= len(inputs) or inputs[position] is None):
                raise ModelError(f"its input number {position + 1} is missing")

    def run(
        self, b: FoldingBuilder, inputs: Sequence[Operand | None], outputs: Sequence[Tensor], options: Mapping[str, Any]
    ) -> tuple[list[Operand], dict[int, Operand]]:
        """The outputs, and by position the new values of the inputs that it updates."""
        updated: dict[int, Operand] = {}
        ends = ACTIVATIONS["NONE" if ACTIVATION in self.keywords else options.get(ACTIVATION, "NONE")]
        keywords = {**options, "output_count": len(outputs), "dtype": outputs[0].dtype}
        if "output" in self.keywords:
            is_hybrid = self.quantized == "weights" and outputs[0].dtype == "float32"
            keywords["output"] = None if is_hybrid else Grid.of(outputs[0], ends)

        def call(operands: Sequence[Any]) -> list[Any]:
            result = self.call(b, *operands, **self.accepted(keywords))
            results = list(result) if isinstance(result, list | tuple) else [result]
            for n in reversed(self.updates):
                if (new := results.pop()) and (old := inputs[n]):
                    [updated[n]] = _typed([old.tensor], [new])
            return results

        if self.takes_operands:
            results = call(inputs)
            if outputs[0].dtype == "float32":
                results[0] = clipped(b, results[0], ends)
            parts = (results[:1], results[1:]) if outputs[0].dtype == COMPLEX else (results, [])
            return _typed(outputs, *parts), updated
        if self.quantized == "stored":
            results = call([x and x.value for x in inputs])
        else:
            results = call([x and (dequantized(b, x) if x.tensor.is_quantized else x.value) for x in inputs])
        if not outputs[0].is_quantized:
            results[0] = clipped(b, results[0], ends)
        elif self.quantized != "stored":
            results[0] = quantized(b, results[0], Grid.of(outputs[0], ends))
        elif ends != ACTIVATIONS["NONE"]:
            grid = Grid.of(outputs[0], ends)
            results[0] = clipped(b, results[0], (grid.low, grid.high))
        is_complex = outputs[0].dtype == COMPLEX
        imaginary = call([x and (x.imaginary or x.value) for x in inputs]) if is_complex else ()
        return _typed(outputs, results, imaginary), updated

    def run_with(
        self,
        b: FoldingBuilder,
        inputs: Sequence[Operand | None],
        outputs: Sequence[Tensor],
        options: Mapping[str, Any],
        resources: Resources,
    ) -> tuple[list[Operand], Resources]:
        """As `run`, for a converter that `takes_resources`."""
        keywords = self.accepted({**options, "resources": resources})
        results, resources = resources.split(self.call(b, *[x and x.value for x in inputs], **keywords))
        return _typed(outputs, results), resources


def _typed(outputs: Sequence[Tensor], results: Sequence[Any], imaginary: Sequence[Any] = ()) -> list[Operand]:
    if len(results) != len(outputs):
        raise ModelError(f"it lists {len(outputs)} outputs, and has {len(results)}")
    found = []
    for tensor, value, part in zip(outputs, results, imaginary or [None] * len(results)):
        if tensor.dtype != (COMPLEX if part and value.dtype == "float32" else value.dtype):
            raise ModelError(f'the tensor "{tensor.name}" is declared as {tensor.dtype}, but is {value.dtype}')
        found.append(Operand(tensor, value, part))
    return found


CONVERTERS: dict[str, Converter] = {}
QUANTIZED_CONVERTERS: dict[str, Converter] = {}


def converter(
    *operators: str,
    quantized: Quantized = "refused",
    takes_operands: bool = False,
    updates: Sequence[int] = (),
    draws: bool = False,
) -> Callable[[F], F]:
    """Register a function as the meaning of some operators.

    It takes the builder and then the inputs, with None for one that is left out, and returns a value or a sequence
    of them. Its keyword-only parameters are the options that it reads; a node that sets any other is refused. `dtype`
    receives that of the first output, and `output_count` their number. A fused activation is applied to its result.
    With `takes_operands` the inputs are `Operand`s, and a complex result is returned as its two parts.
    The new values of the inputs that it `updates` follow its results. So do those of `resources.changing`, if it has
    the keyword `resources`. `intermediates` receives the tensors that hold the scales of its inner steps.
    """
    traits = {"quantized": quantized, "takes_operands": takes_operands, "exact": quantized != "real"}
    return registering(CONVERTERS, operators, Converter, updates=updates, draws=draws, **traits)


def quantized_converter(
    *operators: str,
    exact: bool = True,
    hybrid: bool = False,
    dtypes: Sequence[str] = BYTES,
    updates: Sequence[int] = (),
) -> Callable[[F], F]:
    """The same for quantised tensors. The inputs are `Operand`s, and `output` is the result's activated `Grid`.

    With `hybrid` it also takes float32 activations with int8 weights, and `output` then is None.
    """
    traits = {"quantized": "weights" if hybrid else "refused", "takes_operands": True, "exact": exact}
    return registering(QUANTIZED_CONVERTERS, operators, Converter, dtypes=dtypes, updates=updates, **traits)


def find_converter(operator: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Converter:
    plain, special = CONVERTERS.get(operator), QUANTIZED_CONVERTERS.get(operator)
    tensors = [each for each in (*inputs, *outputs) if each]
    if not outputs and not (plain and plain.takes_resources):
        raise UnsupportedError("it has no outputs")
    if any(each.dtype == COMPLEX for each in tensors):
        moved = plain and plain.quantized == "stored" and not plain.takes_resources and outputs[0].dtype == COMPLEX
        if not (plain and (plain.takes_operands or moved)):
            raise UnsupportedError("it is not supported on complex numbers")
    coded = sorted({each.dtype for each in tensors if each.is_quantized})
    if plain and not coded:
        return plain
    if plain and plain.quantized == "weights" and outputs[0].dtype == "float32":
        special = None
    found = special or plain
    assert found is not None
    if found.quantized == "weights" and outputs[0].dtype == "float32":
        supported = coded == ["int8"]
    elif special or found.quantized == "real":
        supported = set(coded) <= set(found.dtypes)
    else:
        supported = found.quantized == "stored"
    if not supported:
        raise UnsupportedError(f"it is not supported on quantised {' and '.join(coded)}")
    return found
