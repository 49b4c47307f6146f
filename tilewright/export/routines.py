"""The bytecode of an export: the program's own, and routines for what the header adds to it.

A C caller gives sizes or shapes ahead of a call, and reads the ports' shapes from records that lie in the frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.export.devices import Entry, GpuLaunches, NpuLaunches
from tilewright.runtime import abi
from tilewright.runtime.program import Program
from tilewright.runtime.vm.blocks import Block, ample
from tilewright.runtime.vm.bytecode import ARGUMENT, OVERFLOW, ZERO, Bytecode, Cause, Op, Register, base
from tilewright.runtime.vm.steps import Launcher
from tilewright.runtime.vm.translation import Translation

ROUTINES = (
    *("start", "size", "run", "commit", "undo", "reset", "release"),
    *("describe", "set_sizes", "set_shapes", "enter", "publish", "confirm", "report", "upload"),
)
_PORT_FIELDS, _SHAPE, _BYTES = 6, 3, 4  # Of the header's tw_port.


class _Record(NamedTuple):
    shape: list[Register]
    nbytes: Register


class Exported(NamedTuple):
    code: Bytecode
    records: Register  # The first of the ports' records.
    mapped: Register  # The address of the weights on the host.
    entries: Sequence[Entry]  # For a device.
    cycles: Register  # Of the last run on an NPU.


def exported_bytecode(program: Program) -> Exported:
    routines = _Routines(program)
    for name in ROUTINES[ROUTINES.index("describe") :]:
        with routines.asm.routine(name):
            getattr(routines, name)()
    entries = routines.launches.entries if routines.launches else []
    return Exported(routines.asm.finish(), routines.records, routines.mapped, entries, routines.cycles)


class _Routines(Translation):
    """Each takes the caller's list, if it needs one, in ARGUMENT."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, pauses=False)
        asm, self._program, self._ports = self.asm, program, (*program.inputs, *program.outputs)
        self._has_sizes, self.records = asm.register(), asm.register()
        self._fields = [self.records, *(asm.register() for _ in range(_PORT_FIELDS * len(self._ports)))]
        self._records = [
            _Record([asm.register() for _ in port.shape or ()], self._fields[_PORT_FIELDS * n + _BYTES])
            for n, port in enumerate(self._ports)
        ]
        self._outputs = range(len(program.inputs), len(program.inputs) + len(program.callers_outputs))
        self._decided = {len(program.inputs) + n for n in program.decided_outputs}

    def launcher(self, program: Program) -> Launcher:
        asm = self.asm
        self.mapped = asm.register() if asm.has_device else base(abi.WEIGHTS)
        self._uploaded = Block(asm, ())
        self._results = {len(program.inputs) + n: Block(asm, ()) for n in program.decided_outputs if asm.has_device}
        self.cycles = asm.register()
        self.launches: GpuLaunches | NpuLaunches | None = None
        if program.is_simulated or asm.has_device:
            self.launches = (
                NpuLaunches(asm, program, self.cycles) if program.is_simulated else GpuLaunches(asm, program)
            )
        return self.launches or super().launcher(program)

    def begin_run(self) -> None:
        if isinstance(self.launches, NpuLaunches):
            self.asm.emit(Op.SET, self.cycles, 0)

    def release_more(self) -> None:
        if self.launches:
            self.launches.release()
            self._uploaded.release()
        with self.asm.on_host():
            for block in self._results.values():
                block.release()

    def upload(self) -> None:
        """The weights go to the device."""
        if self.asm.has_device:
            self._uploaded.replace(nbytes := self.asm.constant(self._program.weights.nbytes), working=True)
            self.asm.ask(Op.COPY, self._uploaded.address, self.mapped, nbytes)
            self.asm.emit(Op.MOVE, base(abi.WEIGHTS), self._uploaded.address)

    def describe(self) -> None:
        """Copy the ports as the header declares them, and give each a shape of its own."""
        asm, start = self.asm, self.asm.register()
        asm.hold_address(start, self.records)
        asm.emit(Op.COPY, start, ARGUMENT, asm.constant(8 * _PORT_FIELDS * len(self._ports)))
        for n, record in enumerate(self._records):
            self._clear(n)
            if record.shape:
                asm.hold_address(shape := asm.register(), record.shape[0])
                asm.emit(Op.MOVE, self._fields[_PORT_FIELDS * n + _SHAPE], shape)
            if len(self._program.callers_inputs) <= n < len(self._program.inputs):
                asm.emit(Op.SET, record.nbytes, 0)  # No pointer of the caller's can overlap the state.

    def set_sizes(self) -> None:
        self._forget_sizes(needs_list=bool(self.sizes.given))
        for n, dimension in enumerate(self.sizes.given):
            self.sizes.check_range(dimension, size := self.asm.load(ARGUMENT, 8 * n))
            self.asm.emit(Op.MOVE, self.sizes.registers[dimension.name], size)
        self._shape_inputs()

    def set_shapes(self) -> None:
        asm, known = self.asm, dict[str, tuple[Register, str]]()
        self._forget_sizes(needs_list=bool(self._program.callers_inputs))
        for n, port in enumerate(self._program.callers_inputs):
            axes = asm.load(ARGUMENT, 8 * n)
            if not port.is_static:
                asm.require_order(asm.constant(1), axes, Cause.MISUSE)
            with asm.if_less(ZERO, axes):
                self.sizes.check_shape(port, [asm.load(axes, 8 * axis) for axis in range(len(port.shape or ()))], known)
        for name, (size, _) in known.items():
            asm.emit(Op.MOVE, self.sizes.registers[name], size)
        self._shape_inputs()

    def enter(self) -> None:
        """What `size` needs: the sizes, and the inputs that it reads numbers from."""
        asm, count = self.asm, len(self._program.callers_inputs)
        for dimension in self.sizes.given[:1]:
            message = f"the dimension {dimension.name} has no size; call set_sizes or set_shapes"
            asm.require_order(asm.constant(1), self._has_sizes, Cause.UNPREPARED, message)
        for n in sorted({each.element[0] for each in self.sizes.derived if each.element and each.element[0] < count}):
            asm.emit(Op.SET, base(abi.FIRST_PORT + n), 0)
            with asm.if_less(ZERO, ARGUMENT):
                asm.emit(Op.MOVE, base(abi.FIRST_PORT + n), asm.load(ARGUMENT, 8 * n))

    def publish(self) -> None:
        for n, shape in zip(self._outputs, self.output_shapes):
            if n in self._decided:
                self._clear(n, nbytes=-1)
            else:
                self._reshape(n, shape, list(self.sizes.dimensions))

    def report(self) -> None:
        """After a run, the shapes that it has decided. Such outputs come back from a device."""
        for n, shape in zip(self._outputs, self.output_shapes):
            if n in self._decided:
                self._reshape(n, shape, [])
            if block := self._results.get(n):
                with self.asm.on_host():
                    block.fit(nbytes := self._records[n].nbytes, ample(self.asm, nbytes), working=True)
                self.asm.ask(Op.COPY, block.address, base(abi.FIRST_PORT + n), nbytes)
                self.asm.emit(Op.MOVE, base(abi.FIRST_PORT + n), block.address)

    def confirm(self) -> None:
        """The caller's memory is for the shapes that were last published, so no others may be written."""
        for n, shape in zip(self._outputs, self.output_shapes if self._program.sizing else ()):
            if n in self._decided:
                self._clear(n, nbytes=0)  # So the caller's pointer is never looked at.
                continue
            message = f"the shape of output {self._ports[n].name!r} is new; call prepare, and make room for it"
            self.asm.require_order(ZERO, self._records[n].nbytes, Cause.UNPREPARED, message)
            for published, size in zip(self._records[n].shape, shape):
                self.asm.require_equal(published, size, Cause.UNPREPARED, message)

    def _clear(self, n: int, nbytes: int | None = None) -> None:
        for dim, axis in zip(self._ports[n].shape or (), self._records[n].shape):
            self.asm.emit(Op.SET, axis, dim if isinstance(dim, int) else -1)
        if nbytes is not None:
            self.asm.emit(Op.SET, self._records[n].nbytes, nbytes)

    def _forget_sizes(self, needs_list: bool) -> None:
        """A failure leaves none, so that a caller who misses it cannot run with the old ones on new arrays."""
        self.asm.emit(Op.SET, self._has_sizes, 0)
        if needs_list:
            self.asm.require_order(self.asm.constant(1), ARGUMENT, Cause.MISUSE)

    def _shape_inputs(self) -> None:
        for n, port in enumerate(self._program.callers_inputs):
            self._reshape(n, self.sizes.shape(port), [each.name for each in self.sizes.given])
        self.asm.emit(Op.SET, self._has_sizes, 1)

    def _reshape(self, n: int, shape: Sequence[Register], causes: Sequence[str]) -> None:
        asm, record = self.asm, self._records[n]
        asm.emit(Op.SET, record.nbytes, -1)
        asm.emit(Op.SET, OVERFLOW, 0)
        for axis, size in zip(record.shape, shape):
            asm.emit(Op.MOVE, axis, size)
            with asm.if_less(size, ZERO):
                asm.emit(Op.SET, OVERFLOW, 1)
        nbytes = self.sizes.nbytes(self._ports[n], shape)
        self.sizes.check_overflow(causes)
        asm.emit(Op.MOVE, record.nbytes, nbytes)
