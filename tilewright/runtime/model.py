"""A compiled model, as users hold it."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.dtypes import Array
from tilewright.errors import InputError, OptionError
from tilewright.files import PathLike
from tilewright.runtime import twm
from tilewright.runtime.arrays import check_names, check_shapes, to_array, to_native
from tilewright.runtime.executable import Executable
from tilewright.runtime.host import resolve_threads
from tilewright.runtime.ports import Port
from tilewright.runtime.program import Program

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A model with open dimensions keeps the code for this many shapes, and drops that which was used longest ago.
MAX_SPECIALISATIONS = 64
MAX_SPECIALISED_BYTES = 2 << 30


@dataclass(frozen=True)
class CompileReport:
    """What `compile` did."""

    kernels: int  # Calls of kernels in one inference.
    tuned: int  # Those whose schedule came from the tuning log.
    arena_bytes: int  # Memory for all activations.
    weight_bytes: int
    misses: tuple[tuple[str, str], ...] = ()  # Each distinct kernel that has its default schedule, and why.

    def __str__(self) -> str:
        return (
            f"{self.tuned} of {self.kernels} kernels matched the tuning log; "
            f"weights {self.weight_bytes / 1e6:.1f} MB, activations {self.arena_bytes / 1e6:.1f} MB"
        )


class Model:
    """Made by `tilewright.compile` and `tilewright.load`. It can be called from several threads at once."""

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        threads: int,
        compile_for: Callable[[Shapes], tuple[Program, CompileReport | None]],
    ) -> None:
        self.inputs, self.outputs, self.threads = tuple(inputs), tuple(outputs), threads
        self.report: CompileReport | None = None  # Of the latest compilation; None for a loaded model.
        self._compile_for = compile_for
        self._names = frozenset(port.name for port in inputs)
        self._program: Program | None = None
        self._executables: dict[tuple[tuple[int, ...], ...], Executable] = {}
        self._compiling = threading.Lock()  # Held to change `_executables`, and never to run.

    @classmethod
    def of(cls, program: Program, threads: int, report: CompileReport | None = None) -> Model:
        """The model that runs one program. It is linked on first use, so one for another CPU can still be saved."""
        model = cls(program.inputs, program.outputs, threads, lambda _: (program, report))
        model._program, model.report = program, report
        return model

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Run on arrays given by input name. Returns new arrays, in the order of `outputs`."""
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"run takes a dict of arrays by name, not a {type(inputs).__name__}; or call model(*arrays)"
            )
        if inputs.keys() != self._names:
            check_names(self.inputs, list(inputs))
        return self._run([inputs[port.name] for port in self.inputs])

    def __call__(self, *inputs: Any) -> Any:
        """Run on arrays given in the order of `inputs`. Returns one array, or a tuple if there are several."""
        if len(inputs) != len(self.inputs):
            wanted = ", ".join(map(str, self.inputs))
            raise InputError(f"the model takes {len(self.inputs)} inputs ({wanted}), but got {len(inputs)}")
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: PathLike) -> None:
        """Write the model as one `.twm` file."""
        if self._program is None:
            raise open_shapes_error(self.inputs, "be saved")
        twm.write(self._program, path)

    def __repr__(self) -> str:
        return f"Model({', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))})"

    def _run(self, values: Sequence[Any]) -> list[Array]:
        executable, arrays = self._bind(values)
        return executable.run(arrays)

    def _bind(self, values: Sequence[Any]) -> tuple[Executable, list[Array]]:
        arrays = [to_array(value, f"input {port.name!r}", port.dtype) for port, value in zip(self.inputs, values)]
        shapes = tuple([array.shape for array in arrays])
        executable = self._executables.get(shapes) or self._prepare(shapes)
        executable.last_used = time.monotonic()
        return executable, [to_native(array) for array in arrays]

    def _prepare(self, shapes: tuple[tuple[int, ...], ...]) -> Executable:
        by_name = {port.name: shape for port, shape in zip(self.inputs, shapes)}
        check_shapes(self.inputs, by_name)
        with self._compiling:
            if found := self._executables.get(shapes):
                return found
            program, self.report = self._compile_for(by_name)
            held = program.weights.nbytes
            newest_first = sorted(self._executables.items(), key=lambda entry: -entry[1].last_used)
            for age, (key, other) in enumerate(newest_first, start=2):
                held += other.program.weights.nbytes + other.program.arena_bytes
                if age > MAX_SPECIALISATIONS or held > MAX_SPECIALISED_BYTES:
                    del self._executables[key]
            self._executables[shapes] = executable = Executable(program, self.threads)
            return executable


def bind(model: Model, inputs: Mapping[str, Any]) -> tuple[Executable, list[Array]]:
    """The executable that `model.run(inputs)` calls, and the arrays that it hands to it."""
    check_names(model.inputs, list(inputs))
    return model._bind([inputs[port.name] for port in model.inputs])


def open_shapes_error(inputs: Sequence[Port], purpose: str) -> OptionError:
    """Says which shapes to give, in the words of both the command line and Python."""
    ports = [port for port in inputs if not port.is_static]
    dims = {p.name: ["D0", "D1"] if p.shape is None else [str(d).upper() for d in p.shape] for p in ports}
    flags = " ".join("--shape " + shlex.quote(f"{name}={'x'.join(shape)}") for name, shape in dims.items())
    items = ", ".join(f"{name!r}: ({', '.join(shape)}{',' * (len(shape) == 1)})" for name, shape in dims.items())
    return OptionError(
        f"the model has open dimensions ({'; '.join(map(str, ports))}), and needs fixed shapes to {purpose}.\n"
        f"  Put numbers in for the names: {flags}\n  In Python: shapes={{{items}}}"
    )


def load(path: PathLike, threads: int | None = None) -> Model:
    """Open a `.twm` file. It holds native code, so load only files from people whose programs you would run."""
    count = resolve_threads(threads)
    program = twm.read(path)
    program.machine.check_host()
    return Model.of(program, count)
