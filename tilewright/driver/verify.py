"""`tilewright verify`: compare a compiled model with its source framework, and find where they part."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright import dtypes
from tilewright.driver.bench import missing_ports
from tilewright.driver.compile import Compiler
from tilewright.driver.dump import Dump
from tilewright.driver.formats import Format, recognize
from tilewright.driver.opening import TfliteSource, open_source
from tilewright.driver.sources import Source
from tilewright.driver.verify_errors import Comparison, compare
from tilewright.driver.verify_search import Arrays, Divergence, Reference, Subject, first_divergence
from tilewright.driver.verify_tensorflow import TensorflowReference
from tilewright.driver.verify_tflite import TfliteSubject
from tilewright.dtypes import Array
from tilewright.errors import ExecutionError, ModelError, OptionError, TilewrightError
from tilewright.files import PathLike
from tilewright.runtime.model import Model
from tilewright.runtime.ports import Port
from tilewright.targets import parse_target


@dataclass(frozen=True)
class Verdict:
    reference: str  # The framework, and how it was run.
    outputs: tuple[Comparison, ...]
    divergence: Divergence | None = None  # None if the outputs match, or if no node could be blamed.

    @property
    def matches(self) -> bool:
        return all(output.matches for output in self.outputs)


def verify(
    path: Path,
    read_inputs: Callable[[Sequence[Port]], Arrays] = lambda ports: {},
    target: str = "cpu",
    *,
    signature: str | None = None,
    entry: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    opt_level: int = 2,
    log: PathLike | bool | None = None,
    require_tuned: bool = False,
    dump_ir: PathLike | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> Verdict:
    """`read_inputs` gives arrays for some of the model's inputs, and the others are drawn from `seed`."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise OptionError(f"the tolerance is a finite number from 0, not {tolerance}")
    if seed < 0:
        raise OptionError(f"the seed is a whole number from 0, not {seed}")
    machine = parse_target(target, threads)
    compiler = Compiler(machine, opt_level, log, require_tuned, Dump(dump_ir))
    subject = _open_reference(path, signature, entry)
    ports = subject.source.with_shapes(shapes)
    given = read_inputs(ports)
    candidates = _candidates(given, missing_ports(ports, given, "be verified"), seed)
    inputs, actual, expected = _run_both(compiler.model(subject.source, ports), subject, candidates)
    names = [port.name for port in subject.source.outputs]
    outputs = tuple(compare(*each, tolerance) for each in zip(names, actual, expected, strict=True))
    for name, array in zip(names, expected):
        if array.size and dtypes.is_float(array.dtype.name) and not np.isfinite(array).any():
            warnings.warn(f"the output {name!r} has no finite value, so these inputs show little", stacklevel=2)
    if (verdict := Verdict(subject.framework, outputs)).matches or not isinstance(subject, Subject):
        return verdict

    # The variants have kernels that were never tuned, and must not overwrite the model's dump.
    variants = Compiler(machine, opt_level, log, False, Dump(None))

    def run(source: Source, arrays: Arrays) -> list[Array]:
        return variants.model(source, source.inputs).run(arrays)

    try:
        return Verdict(verdict.reference, outputs, first_divergence(subject, inputs, run, tolerance))
    except TilewrightError as error:
        warnings.warn(f"the search for the node stopped: {error}", stacklevel=2)
        return verdict


def _open_reference(path: Path, signature: str | None, entry: str | None) -> Reference:
    source = open_source(path, signature=signature, entry=entry)
    if isinstance(source, TfliteSource):
        return TfliteSubject(source)
    kind, file = recognize(path)
    match kind:
        case Format.ONNX:
            from tilewright.driver.verify_onnx import OnnxSubject

            return OnnxSubject(path, source)
        case Format.PYTORCH:
            from tilewright.driver.verify_torch import TorchSubject

            return TorchSubject(path, source)
        case Format.STABLEHLO:
            from tilewright.driver.verify_jax import JaxReference

            return JaxReference(path, source, entry)
        case Format.SAVED_MODEL:
            return TensorflowReference(file, source, signature)
    raise ModelError(f"{path} is in our own text form, which no other framework runs; verify the file it came from")


def _candidates(given: Arrays, missing: Sequence[Port], seed: int) -> Iterator[Arrays]:
    """Sets of inputs. A model may refuse random integers as indices or divisors, so ones and then zeros follow."""

    def draw(port: Port, rng: np.random.Generator, integer: int | None) -> Array:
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

    for integer in (None, 1, 0) if any(not dtypes.is_float(port.dtype) for port in missing) else (None,):
        rng = np.random.default_rng(seed)
        yield {**given, **{port.name: draw(port, rng, integer) for port in missing}}


def _run_both(
    model: Model, subject: Reference, candidates: Iterator[Arrays]
) -> tuple[Arrays, list[Array], list[Array]]:
    """The first inputs that both sides accept, and their outputs. Ours runs first, since it checks every index."""
    errors = []
    for inputs in candidates:
        try:
            return inputs, model.run(inputs), subject.outputs(inputs)
        except (ExecutionError, ModelError) as error:
            errors.append(error)
    raise errors[0]
