"""From a program to bytecode. A file holds the program, and is translated when it is linked or exported.

A host makes a call of these routines:

    size      With the given dimensions and the inputs' bases set: checks the sizes, and makes room for them.
    run       With the outputs' bases set too: the steps. It pauses at each that is for another device.
    commit    After a run that succeeded: the state takes its next value.
    undo      After one that failed, or is not wanted: the state is put back.

Between calls it may `reset` the state or have the frame `adopt` one, and in the end it must `release` the frame.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.runtime import abi
from tilewright.runtime.program import Program, Step
from tilewright.runtime.vm.blocks import Block, fit_working_memory
from tilewright.runtime.vm.bytecode import STEP, ZERO, Assembler, Bytecode, Op, Register, base
from tilewright.runtime.vm.sizes import Sizes
from tilewright.runtime.vm.slots import Slots


class Translation:
    """A host may add routines of its own to `asm`, before it finishes that."""

    def __init__(self, program: Program) -> None:
        sizing, table = program.sizing, abi.FIRST_PORT + len(program.inputs) + len(program.outputs)
        asm = self.asm = Assembler(table + 1 + (sizing.measured if sizing else 0))
        # Kernels write the sizes that they measure into the table of bases, so that table is itself a base.
        asm.hold_address(base(table), base(0))
        sizes = self.sizes = Sizes(asm, program)
        slots = self.slots = Slots(asm, program, sizes)
        memory = Block(asm, sizes.spelled(" when", sizes.dimensions))

        with asm.routine("size"):
            for dimension in sizes.given:
                sizes.check_range(dimension, sizes.registers[dimension.name])
            slots.measure()
            sizes.read_elements()
            sizes.evaluate()
            if sizing:
                shapes = [[sizes.values[formula] for formula in shape] for shape in sizing.outputs]
                needs = [sizes.values[formula] for formula in sizing.memory]
            else:
                shapes = list(map(sizes.shape, program.outputs))
                needs = list(
                    map(asm.constant, (program.arena_bytes, program.scratch_bytes, program.thread_scratch_bytes))
                )
            for port, shape in zip(program.outputs, shapes):
                sizes.nbytes(port, shape)
            sizes.check_overflow(sizes.dimensions)
            count = len(program.callers_outputs)
            self.output_shapes, next_shapes = shapes[:count], shapes[count:]
            slots.make_room(next_shapes)
            fit_working_memory(asm, memory, needs, may_grow=bool(sizing))
        with asm.routine("run"):
            _run(asm, program.steps, sizes.values)
        with asm.routine("commit"):
            slots.commit(next_shapes)
            asm.emit(Op.SET, STEP, 0)
        with asm.routine("undo"):
            _undo(asm, program.steps, sizes.values)
        with asm.routine("adopt"):
            slots.adopt()
        with asm.routine("reset"):
            slots.reset()
        with asm.routine("release"):
            slots.reset()
            memory.release()


def translate_calls(steps: Sequence[Step], ports: int, scratch: int = 0, thread_scratch: int = 0) -> Bytecode:
    """For kernels that are no model. It has only `size`, `run` and `release`."""
    asm = Assembler(abi.FIRST_PORT + ports)
    memory = Block(asm, ())
    with asm.routine("size"):
        fit_working_memory(asm, memory, [ZERO, asm.constant(scratch), asm.constant(thread_scratch)], may_grow=False)
    with asm.routine("run"):
        _run(asm, steps, [ZERO])
    with asm.routine("release"):
        memory.release()
    return asm.finish()


def resumption(step: int) -> str:
    """The routine that goes on with a run, once another device has done this step."""
    return f"after {step}"


def _run(asm: Assembler, steps: Sequence[Step], values: Sequence[Register]) -> None:
    for position, step in enumerate(steps):
        if step.device != "cpu":
            asm.emit(Op.STOP)
            asm.begin(resumption(position))
        elif step.undoes is None:
            _call_if(asm, values[step.when], position, step, values)
    asm.emit(Op.SET, STEP, len(steps))


def _undo(asm: Assembler, steps: Sequence[Step], values: Sequence[Register]) -> None:
    asm.emit(Op.MOVE, reached := asm.register(), STEP)
    for position, step in enumerate(steps):
        if step.undoes is not None:
            with asm.if_less(asm.constant(step.undoes), reached):
                _call_if(asm, values[steps[step.undoes].when], position, step, values)
    asm.emit(Op.SET, STEP, 0)


def _call_if(asm: Assembler, when: Register, position: int, step: Step, values: Sequence[Register]) -> None:
    added = step.added or [0] * len(step.arguments)
    arguments = [(base(number), offset, values[formula]) for (number, offset), formula in zip(step.arguments, added)]
    if when == ZERO:
        asm.call(step.kernel, position, arguments)
    else:
        with asm.if_less(asm.constant(-1), when):
            asm.call(step.kernel, position, arguments)
