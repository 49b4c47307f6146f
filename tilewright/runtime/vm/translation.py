"""From a program to bytecode. A file holds the program, and is translated when it is linked or exported.

A host makes a call of these routines:

    size      With the given dimensions and the inputs' bases set: checks the sizes, and makes room for them.
    run       With the outputs' bases set too: the steps, with any copies to a device and back.
    commit    After a run that succeeded: the state takes its next value.
    undo      After one that failed, or is not wanted: the state is put back.

For Python, `run_arrays` is `run` with NumPy's own objects for bases, which spares it asking each for its address.
Between calls a host may `reset` the state or have the frame `adopt` one, and in the end it must `release` the frame.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.runtime import abi
from tilewright.runtime.memory import ARRAY_DATA
from tilewright.runtime.program import CPU, Program, Step, segments
from tilewright.runtime.vm.blocks import Block, fit_working_memory
from tilewright.runtime.vm.bytecode import STEP, ZERO, Assembler, Bytecode, Op, Register, base
from tilewright.runtime.vm.sizes import Sizes
from tilewright.runtime.vm.slots import Slots
from tilewright.runtime.vm.transfers import Transfers


class Translation:
    """A host may add routines of its own to `asm`, before it finishes that."""

    def __init__(self, program: Program) -> None:
        sizing, ports = program.sizing, (*program.inputs, *program.outputs)
        asm = self.asm = Assembler(len(ports), 1 + (sizing.measured if sizing else 0), has_device=program.device != CPU)
        # Kernels write the sizes that they measure into the table of bases, so that table is itself a base.
        asm.hold_address(base(abi.FIRST_PORT + len(ports)), base(0))
        sizes = self.sizes = Sizes(asm, program)
        slots = self.slots = Slots(asm, program, sizes)
        memory = Block(asm, sizes.spelled(" when", sizes.dimensions))
        read = range(len(program.callers_inputs))
        written = range(len(program.inputs), len(program.inputs) + len(program.callers_outputs))
        transfers = Transfers(asm, [*read, *written], read, written)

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
            nbytes = list(map(sizes.nbytes, ports, [*map(sizes.shape, program.inputs), *shapes]))
            sizes.check_overflow(sizes.dimensions)
            count = len(program.callers_outputs)
            self.output_shapes, next_shapes = shapes[:count], shapes[count:]
            slots.make_room(next_shapes)
            fit_working_memory(asm, memory, needs, may_grow=bool(sizing))
        asm.begin("run_arrays")
        for port in range(abi.FIRST_PORT, abi.FIRST_PORT + len(ports)):
            asm.emit(Op.MOVE, base(port), asm.load(base(port), ARRAY_DATA))
        with asm.routine("run"), transfers.around(nbytes):
            _run(asm, program.steps, sizes.values, [needs[1], needs[0], asm.constant(program.weights.nbytes), *nbytes])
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
            transfers.release()


def translate_calls(
    steps: Sequence[Step], ports: Sequence[int], written: Collection[int], scratch: int = 0, thread_scratch: int = 0
) -> Bytecode:
    """For kernels that are no model, with ports of these bytes. It has only `size`, `run` and `release`."""
    asm, every = Assembler(len(ports), has_device=any(step.device != CPU for step in steps)), range(len(ports))
    # Outputs go to a device too: as on the CPU, what a kernel does not write keeps its value.
    memory, transfers = Block(asm, ()), Transfers(asm, every, every, written)
    nbytes = list(map(asm.constant, ports))
    with asm.routine("size"):
        fit_working_memory(asm, memory, [ZERO, asm.constant(scratch), asm.constant(thread_scratch)], may_grow=False)
    with asm.routine("run"), transfers.around(nbytes):
        _run(asm, steps, [ZERO], [asm.constant(scratch), ZERO, ZERO, *nbytes])
    with asm.routine("release"):
        memory.release()
        transfers.release()
    return asm.finish()


def _run(asm: Assembler, steps: Sequence[Step], values: Sequence[Register], nbytes: Sequence[Register]) -> None:
    """`nbytes` has those of each region that a device is given: scratch memory, and then the bases."""
    starts = [Register(abi.SCRATCH), *map(base, range(1, len(nbytes)))]
    regions = [(register, 0, ZERO) for region in zip(starts, nbytes) for register in region]
    for first, run in segments(steps):
        if run[0].device == CPU:
            for position, step in enumerate(run, first):
                if step.undoes is None:
                    _call_if(asm, values[step.when], position, step, values)
            asm.emit(Op.WAIT, 0, first)
        else:
            asm.launch(None, first, regions)
            asm.ask(Op.WAIT, 0, first)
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
        asm.launch(step.kernel, position, arguments)
    else:
        with asm.if_less(asm.constant(-1), when):
            asm.launch(step.kernel, position, arguments)
