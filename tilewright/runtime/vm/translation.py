"""From a program to bytecode. A file holds the program, and is translated when it is linked or exported.

A host makes a call of these routines:

    size      With the given dimensions and the inputs' bases set: checks the sizes, and makes room for them.
    run       With the outputs' bases set too: the steps, with any copies to a device and back. An output
              whose shape values decide is the frame's: its shape and its base are set by the run.
    commit    After a run that succeeded: the state takes its next value.
    undo      After one that failed, or is not wanted: the state is put back.

For Python, `run_arrays` is `run` with NumPy's own objects for bases, which spares it asking each for its address.
Between calls a host may `reset` the state or have the frame `adopt` one, and in the end it must `release` the frame.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from tilewright.runtime import abi
from tilewright.runtime.memory import ARRAY_DATA
from tilewright.runtime.program import CPU, Program, Step, segments
from tilewright.runtime.vm.blocks import Block, fit_working_memory
from tilewright.runtime.vm.bytecode import STEP, ZERO, Assembler, Bytecode, Op, base
from tilewright.runtime.vm.sizes import Sizes
from tilewright.runtime.vm.slots import Slots
from tilewright.runtime.vm.steps import Launcher, Steps, launch_segment
from tilewright.runtime.vm.transfers import Transfers


class Translation:
    """A host may add routines of its own to `asm`, before it finishes that."""

    def __init__(self, program: Program, *, pauses: bool = True) -> None:
        """With `pauses`, a long loop returns to the host now and then, as if for a device."""
        sizing, ports, decided = program.sizing, (*program.inputs, *program.outputs), program.decided_outputs
        asm = self.asm = Assembler(
            len(ports), 1 + (sizing.variables if sizing else 0), has_device=program.device != CPU
        )
        # In files of version 2, kernels write variables, and find them through this.
        asm.hold_address(base(program.first_variable - 1), base(0))
        sizes = self.sizes = Sizes(asm, program)
        slots = self.slots = Slots(asm, program, sizes)
        memory = Block(asm, sizes.spelled(" when", sizes.dimensions))
        count, first_output = len(program.callers_outputs), len(program.inputs)
        read, written = range(len(program.callers_inputs)), [first_output + n for n in range(count) if n not in decided]
        transfers = Transfers(asm, [*read, *written], read, written)
        launch = self.launcher(program)
        blocks = {n: Block(asm, ()) if n < count else slots.all[n - count].next_block for n in decided}
        steps = Steps(
            asm, program, sizes, {abi.FIRST_PORT + first_output + n: blocks[n] for n in blocks}, pauses=pauses
        )

        with asm.routine("size"):
            for dimension in sizes.given:
                sizes.check_range(dimension, sizes.registers[dimension.name])
            slots.measure()
            sizes.read_elements()
            sizes.evaluate()
            if sizing:
                shapes = [
                    [asm.register() if n in decided else sizes.value(formula) for formula in shape]
                    for n, shape in enumerate(sizing.outputs)
                ]
                needs = list(map(sizes.value, sizing.memory))
            else:
                shapes = list(map(sizes.shape, program.outputs))
                needs = list(
                    map(asm.constant, (program.arena_bytes, program.scratch_bytes, program.thread_scratch_bytes))
                )
            known = [[ZERO] if n in decided else shape for n, shape in enumerate(shapes)]
            nbytes = list(map(sizes.nbytes, ports, [*map(sizes.shape, program.inputs), *known]))
            sizes.check_overflow(sizes.dimensions)
            self.output_shapes, next_shapes = shapes[:count], shapes[count:]
            slots.make_room({slot: shapes[n] for n, slot in enumerate(slots.all, count) if n not in decided})
            fit_working_memory(asm, memory, needs, may_grow=bool(sizing))
        asm.begin("run_arrays")
        for port in range(abi.FIRST_PORT, abi.FIRST_PORT + len(ports)):
            asm.emit(Op.MOVE, base(port), asm.load(base(port), ARRAY_DATA))
        with asm.routine("run"), transfers.around(nbytes):
            self.begin_run()
            steps.run([needs[1], needs[0], asm.constant(program.weights.nbytes), *nbytes], launch)
            for n in sorted(decided):
                for axis, formula in zip(shapes[n], sizing.outputs[n] if sizing else ()):
                    asm.emit(Op.MOVE, axis, sizes.value(formula))
            if growing := {slot: shapes[n] for n, slot in enumerate(slots.all, count) if n in decided}:
                slots.check_next(growing)
        with asm.routine("commit"):
            slots.commit(next_shapes)
            asm.emit(Op.SET, STEP, 0)
        with asm.routine("undo"):
            steps.undo()
        with asm.routine("adopt"):
            slots.adopt()
        with asm.routine("reset"):
            slots.reset()
        with asm.routine("release"):
            slots.reset()
            memory.release()
            transfers.release()
            steps.release()
            self.release_more()

    def launcher(self, program: Program) -> Launcher:
        """A host may hand a device its work in another way."""
        return partial(launch_segment, self.asm)

    def begin_run(self) -> None:
        """What a host adds before the first step."""

    def release_more(self) -> None:
        """What a host has added."""


def translate_calls(
    steps: Sequence[Step],
    ports: Sequence[int],
    written: Collection[int],
    scratch: int = 0,
    thread_scratch: int = 0,
    values: Sequence[int] = (),
) -> Bytecode:
    """For kernels that are no model, with ports of these bytes. It has only `size`, `run` and `release`.

    `values` are those of the formulas from 1 on.
    """
    asm, every = Assembler(len(ports), has_device=any(step.device != CPU for step in steps)), range(len(ports))
    # Outputs go to a device too: as on the CPU, what a kernel does not write keeps its value.
    memory, transfers = Block(asm, ()), Transfers(asm, every, every, written)
    nbytes, formulas = list(map(asm.constant, ports)), list(map(asm.constant, (0, *values)))
    with asm.routine("size"):
        fit_working_memory(asm, memory, [ZERO, asm.constant(scratch), asm.constant(thread_scratch)], may_grow=False)
    with asm.routine("run"), transfers.around(nbytes):
        for first, run in segments(steps):
            launch_segment(asm, first, run, formulas.__getitem__, [asm.constant(scratch), ZERO, ZERO, *nbytes])
    with asm.routine("release"):
        memory.release()
        transfers.release()
    return asm.finish()
