"""A compiled model as plain data: what a `.twm` file holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

from tilewright.dtypes import Array
from tilewright.errors import TargetError
from tilewright.runtime import abi
from tilewright.runtime.failures import Check, Stray, explain
from tilewright.runtime.flow import Control
from tilewright.runtime.host import host_cpu
from tilewright.runtime.instruction_sets import used
from tilewright.runtime.libraries import needed_by
from tilewright.runtime.mapping import MappedFile
from tilewright.runtime.npu.hardware import Npu
from tilewright.runtime.ports import Port
from tilewright.runtime.sizing import Dimension, Sizing
from tilewright.runtime.state import StateSlot

CPU = "cpu"

Flow: TypeAlias = Control[int, tuple[int, int]]


@dataclass(frozen=True)
class Machine:
    """The CPU that code was compiled for, or the architecture of a GPU."""

    name: str
    triple: str
    features: frozenset[str]

    @property
    def architecture(self) -> str:
        return _platform(self.triple)[0]

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    def check_host(self) -> None:
        """Refuse to run where an instruction would be illegal."""
        if objection := self.objection():
            raise TargetError(objection)

    def objection(self) -> str:
        """Why this machine cannot run the code, if it cannot."""
        if self.is_gpu:
            return ""  # Any host can launch PTX. The GPU is checked when the code is loaded onto it.
        host = host_cpu()
        if _platform(self.triple) != _platform(host.triple):
            return f"this code is for {self.name} ({self.triple}), but this machine is {host.triple}"
        if lacking := used(self.features & host.missing):
            return f"this code is for {self.name}, and this CPU ({host.name}) lacks {', '.join(lacking)}"
        return ""


def _platform(triple: str) -> tuple[str, bool]:
    return triple.partition("-")[0].replace("arm64", "aarch64"), "linux" in triple


@dataclass(frozen=True)
class Step:
    """One call of a kernel. Each argument is a base, as `abi` numbers them, and an offset in bytes."""

    kernel: str
    arguments: tuple[tuple[int, int], ...]
    name: str
    sources: tuple[str, ...]  # The nodes of the source model that it computes.
    # What a profile divides by the time. A file need not have them.
    flops: int | None = None
    nbytes: int | None = None  # Read and written.
    weight_bytes: int | None = None  # The part of `nbytes` that is weights.
    device: str = CPU  # On the "npu", `kernel` is a whole program of layers, and takes the bases as they are.
    reason: str = ""  # In a model for an accelerator: why this step stays on the CPU.
    macs: int = 0  # In such a model: the multiply-adds of its convolutions and matrix products.
    sizes: tuple[int, ...] = ()  # On a GPU: the bytes of each argument, at typical sizes.
    checks: tuple[Check, ...] = ()  # What can stop it. If there are any, its kernel reports as `abi` says.
    operations: int | None = None  # On the CPU in a model for the NPU: what its simulated cycles are counted from.
    arithmetic: str = ""  # What its float products have been narrowed to, if any have.
    # In a program that has a `Sizing`:
    added: tuple[int, ...] = ()  # For each argument, the formula that is added to its offset.
    when: int = 0  # It runs if this formula is at least 0.
    counted: int = 0  # The formula for `operations`, unless that is fixed.
    undoes: int | None = None  # It runs only if a step fails after that one, and takes back its writes to the state.
    failure: str = ""  # What it means if an index is out of range.


def segments(steps: Sequence[Step], flow: Sequence[Flow] = ()) -> Iterator[tuple[int, Sequence[Step]]]:
    """Each run of steps on one device with no control between them, and the position of its first."""
    changes = {n for n in range(1, len(steps)) if steps[n].device != steps[n - 1].device}
    for first, end in pairwise(sorted({0, len(steps), *changes, *(control.before for control in flow)})):
        yield first, steps[first:end]


def formulas_of(steps: Sequence[Step]) -> list[int]:
    """Those that they use, but for the number 0."""
    return sorted({formula for step in steps for formula in (*step.added, step.when)} - {0})


@dataclass(frozen=True, eq=False)
class Program:
    machine: Machine
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    kernels: Mapping[str, bytes]  # Object code, by the symbol that it defines.
    support: bytes
    weights: Array
    arena_bytes: int
    scratch_bytes: int
    thread_scratch_bytes: int
    others: tuple[Program, ...] = ()  # The same model for other CPUs.
    sizing: Sizing | None = None  # If it has dynamic dimensions or state. The three sizes above are then typical ones.
    state: tuple[StateSlot, ...] = ()
    file: MappedFile | None = None  # That the weights lie in, and that others may write into.
    npu: Npu | None = None  # The description that it was compiled for. A file need not have it.
    flow: tuple[Flow, ...] = ()  # Only with a `Sizing`.
    # For sizes that fail its guards: the same model, compiled without assuming them. The two share their weights.
    general: Program | None = None
    # If it shares weights through a pool, all that it reads. Those of other programs lie outside its own block.
    pooled: tuple[Array, ...] = ()

    @property
    def first_variable(self) -> int:
        """Its base. The one before, behind the ports, holds the address of all bases."""
        return abi.FIRST_PORT + len(self.inputs) + len(self.outputs) + 1

    @property
    def bases(self) -> int:
        return self.first_variable + self.sizing.variables if self.sizing else self.first_variable - 1

    @property
    def decided_outputs(self) -> set[int]:
        """The positions of those whose shapes are known only after a run. The program allocates them."""
        formulas, outputs = (self.sizing.varying, self.sizing.outputs) if self.sizing else (set(), ())
        return {position for position, shape in enumerate(outputs) if not formulas.isdisjoint(shape)}

    @property
    def variants(self) -> list[Program]:
        """This and the others, with those that use the most of a CPU first."""
        return sorted((replace(self, others=()), *self.others), key=_rank)

    @property
    def callers_inputs(self) -> tuple[Port, ...]:
        """Without those that are state."""
        return self.inputs[: len(self.inputs) - len(self.state)]

    @property
    def callers_outputs(self) -> tuple[Port, ...]:
        return self.outputs[: len(self.outputs) - len(self.state)]

    def split_dimensions(self) -> tuple[list[Dimension], list[Dimension]]:
        """Those that the caller gives, and those that are read off the state or from a number in an input."""
        named = {dim for port in self.callers_inputs for dim in port.shape or ()}
        every = self.sizing.dimensions if self.sizing else ()
        given = [each for each in every if each.name in named and not each.element]
        return given, [each for each in every if each not in given]

    @property
    def device(self) -> str:
        """That has its memory, and runs every step that is not the CPU's."""
        unstated = "cuda" if self.machine.is_gpu else CPU  # A program whose outputs are all empty has no steps.
        return next((step.device for step in self.steps if step.device != CPU), unstated)

    @property
    def libraries(self) -> list[str]:
        """Those that must be installed where it runs."""
        return needed_by(self.kernels.values())

    @property
    def is_native(self) -> bool:
        """Whether the interpreter runs all of it, with no Python."""
        return self.device == CPU and bool(self.support)

    @property
    def is_simulated(self) -> bool:
        """Whether it was compiled for the NPU, even if that took none of it."""
        return self.device == "npu" or (bool(self.steps) and all(step.reason for step in self.steps))

    def explain(self, step: Step, stray: Stray | None = None, inputs: Mapping[str, Array] | None = None) -> str:
        """Why a step stopped, as far as its report and the call's inputs are given."""
        nodes = f" (nodes {', '.join(map(repr, step.sources))})" if step.sources else ""
        cause = explain(step.checks, f"{step.name}{nodes}", stray, inputs or {})
        if step.failure:
            return f"{step.failure} ({cause})" if stray and step.checks else step.failure
        if any(check.message for check in step.checks):
            return cause
        # A position past the end of a cache may first be met in a table of positions.
        return cause + next((f"; if it is a position, {each.failure}" for each in self.steps if each.failure), "")


def _rank(program: Program) -> tuple[int, str]:
    return -len(used(program.machine.features)), program.machine.name


def best_variant(programs: Iterable[Program]) -> Program:
    """The best that this machine can run, or else the nearest miss. It holds the rest as its `others`."""
    ranked, here = sorted(programs, key=_rank), _platform(host_cpu().triple)
    runnable = [program for program in ranked if not program.machine.objection()]
    near = [program for program in reversed(ranked) if _platform(program.machine.triple) == here]
    best = (*runnable, *near, *ranked)[0]
    return replace(best, others=tuple(program for program in ranked if program is not best))
