"""`tilewright verify`: compare a compiled model with its source framework, and find where they part."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tilewright import dtypes
from tilewright.driver.compile_options import CompileOptions
from tilewright.driver.dump import Dump
from tilewright.driver.opening import TfliteSource, open_source
from tilewright.driver.options import with_options
from tilewright.driver.sources import Source
from tilewright.dtypes import Array
from tilewright.errors import ModelError, OptionError, TilewrightError
from tilewright.frontends.formats import Format, recognize
from tilewright.runtime.model import Model, first_program, in_numbers
from tilewright.runtime.ports import Port
from tilewright.tools.anatomy import Recorder
from tilewright.tools.verify.against_tensorflow import TensorflowReference
from tilewright.tools.verify.against_tflite import TfliteSubject
from tilewright.tools.verify.calls import Call, Caller, compared_outputs
from tilewright.tools.verify.errors import Comparison, compare
from tilewright.tools.verify.search import Arrays, Divergence, Reference, Subject, first_divergence


@dataclass(frozen=True)
class Verdict:
    reference: str  # The framework, and how it was run.
    sizes: tuple[Mapping[str, int], ...]  # Of the dynamic dimensions, in each call up to the first that is wrong.
    outputs: tuple[Comparison, ...]  # With the state, in the wrong call, or else each where its error is largest.
    divergence: Divergence | None = None  # None if the outputs match, or if no node could be blamed.

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs)


def verify(
    path: Path,
    read_inputs: Callable[[Sequence[Port]], Arrays],
    options: CompileOptions,
    *,
    seed: int = 0,
    tolerance: float | None = None,
) -> Verdict:
    """`read_inputs` gives arrays for some of the model's inputs, and the others are drawn from `seed`."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise OptionError(f"the tolerance is a finite number from 0, not {tolerance}")
    if seed < 0:
        raise OptionError(f"the seed is a whole number from 0, not {seed}")
    compiler = options.compiler(recorder := Recorder(options.dump_ir))
    subject = _open_reference(path, options.signature, options.entry)
    source = with_options(subject.source, options.dims, options.state, options.weights, options.random_seed)
    ports = source.with_shapes(options.shapes)
    given = read_inputs(ports[: len(ports) - len(source.state)])
    model, dynamic_sizes = compiler.model(source, ports), None
    if (program := first_program(model)) and program.sizing:
        # As a .twm file has it, with no compiler behind it for the sizes that miss its guards.
        model, dynamic_sizes = Model.of(program, model.threads), recorder.latest.sizes
    calls = Caller(in_numbers(model), source, ports, dynamic_sizes, subject).calls(given, seed)
    names, compared = [port.name for port in compared_outputs(source)], []
    for call in calls:
        compared.append([compare(*each, tolerance) for each in zip(names, call.actual, call.expected, strict=True)])
        if not all(each.matches for each in compared[-1]):
            break
    _warn_of_blanks(names, calls)
    sizes = tuple(each.sizes for each in calls[: len(compared)])
    if (verdict := Verdict(subject.framework, sizes, tuple(compared[-1]))).matches:
        return replace(verdict, outputs=tuple(max(each, key=lambda x: x.error) for each in zip(*compared[::-1])))
    if not isinstance(subject, Subject):
        return verdict
    try:
        run = _runner(source, ports, options)
        return replace(verdict, divergence=first_divergence(subject, call.inputs, run, tolerance))
    except TilewrightError as error:
        warnings.warn(f"the search for the node stopped: {error}", stacklevel=2)
        return verdict


def _warn_of_blanks(names: Sequence[str], calls: Sequence[Call]) -> None:
    for name, *arrays in zip(names, *(call.expected for call in calls)):
        floats = [array for array in arrays if array.size and dtypes.is_float(array.dtype.name)]
        if floats and not any(np.isfinite(array).any() for array in floats):
            warnings.warn(f"the output {name!r} has no finite value, so these inputs show little", stacklevel=3)


def _runner(whole: Source, ports: Sequence[Port], options: CompileOptions) -> Callable[[Source, Arrays], list[Array]]:
    """Runs a variant of the model, compiled for the same shapes and ranges."""
    # The variants have kernels that were never tuned, and must not overwrite the model's dump.
    compiler = replace(options, require_tuned=False, schedules=None).compiler(Dump(None))
    narrowed = {port.name: port for port in ports}

    def run(variant: Source, arrays: Arrays) -> list[Array]:
        variant = with_options(variant, weights=whole.weights)
        variant.ranges = whole.ranges
        return compiler.model(variant, [narrowed.get(port.name, port) for port in variant.inputs]).run(arrays)

    return run


def _open_reference(path: Path, signature: str | None, entry: str | None) -> Reference:
    source = open_source(path, signature=signature, entry=entry)
    if isinstance(source, TfliteSource):
        return TfliteSubject(source)
    kind, file = recognize(path)
    match kind:
        case Format.ONNX:
            from tilewright.tools.verify.against_onnx import OnnxSubject

            return OnnxSubject(path, source)
        case Format.PYTORCH:
            from tilewright.tools.verify.against_torch import TorchSubject

            return TorchSubject(path, source)
        case Format.STABLEHLO:
            from tilewright.tools.verify.against_jax import JaxReference

            return JaxReference(path, source, entry)
        case Format.SAVED_MODEL:
            return TensorflowReference(file, source, signature)
    raise ModelError(f"{path} is in our own text form, which no other framework runs; verify the file it came from")
