"""What every target provides. Nothing outside `targets` and `runtime` asks which one it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from tilewright.dtypes import Array
from tilewright.relay_like.graph import Graph
from tilewright.relay_like.passes.assign_layouts import ImageKernel, Layout
from tilewright.relay_like.passes.pipeline import DECIDING, Pass, passes_at, run_passes
from tilewright.relay_like.planning.kernel_names import with_unique_names
from tilewright.relay_like.planning.kernels import KernelGraph, Task, extract_kernels
from tilewright.relay_like.planning.shape_buckets import with_bucket_points, with_shape_buckets
from tilewright.relay_like.planning.state import update_in_place
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler
from tilewright.relay_like.types import Blocked, TensorType
from tilewright.runtime.cuda.kernels import Launch, Size
from tilewright.runtime.program import CPU, Machine, Program
from tilewright.schedule import Schedule
from tilewright.te.index import ZERO, Index, as_index
from tilewright.te.loops import Function

if TYPE_CHECKING:
    from tilewright.targets.lowered import Lowered

Watch: TypeAlias = Callable[[str, Graph], None]  # Is shown the name of each step, and the graph after it.


@dataclass(frozen=True)
class KernelSource:
    """A kernel as text for the target's back end, with the bytes of scratch memory that it needs."""

    symbol: str
    text: str
    libraries: tuple[str, ...] = ()  # Further modules: the code of tensor intrinsics.
    scratch: Index = ZERO
    thread_scratch: Index = ZERO
    is_parallel: bool = False
    launches: tuple[Launch, ...] = ()  # This and the next are for a GPU, as in `GpuKernel`.
    nbytes: tuple[Size, ...] = ()


class Simulation(ABC):
    """What a target offers whose kernels run on a simulator."""

    @property
    @abstractmethod
    def hertz(self) -> float: ...

    @abstractmethod
    def cycles(self, kernel: Lowered) -> int:
        """Without the arithmetic."""

    @abstractmethod
    def run(self, function: Function, arrays: Sequence[Array]) -> int:
        """Run a kernel on contiguous arrays, one for each parameter, and return its cycles."""

    @abstractmethod
    def cycles_by_kernel(self, program: Program) -> list[float]:
        """For each kernel of a whole model, in order, also those that run on the host."""


@dataclass(frozen=True)
class Planner:
    """The rest of a pipeline, which the tuner runs many times with other decisions."""

    target: Target
    graph: Graph
    passes: Sequence[str]
    opt_level: int

    def plan(self, sampler: GraphSampler, watch: Watch = lambda *_: None) -> KernelGraph:
        graph = replace(self.graph, sizes=with_bucket_points(self.graph.sizes, self.graph.nodes, sampler))
        for name, graph in run_passes(graph, self.passes, self.target, sampler):  # noqa: B020
            watch(name, graph)
        return with_unique_names(self.target.plan_kernels(graph, self.opt_level, watch, sampler))


class Target(ABC):
    kind: str  # What its name starts with. `register_target` sets it.
    threads: int
    alignment = 1  # In bytes, of the tensors that its kernels are given.
    rule: str  # The name and version of the schedule rules, which tuning records carry.
    takes_sizes = False  # Whether its kernels can be given their sizes as they run, and can keep state in place.
    pads_sizes = False  # Failing that, whether it can serve sizes in a range by padding them to those of buckets.
    stops_at_once = True  # Whether no kernel runs after one that fails, so that their writes can be undone.
    runs_plain_loops = True  # Whether it can run a kernel that has no schedule.
    has_variants = False  # Whether one file can hold a model for several targets of its kind.
    library = ""  # That its products may call, as `runtime/libraries.py` names it.
    device = CPU  # As `runtime/devices.py` names it: what runs the code that `compile` returns.

    @classmethod
    @abstractmethod
    def parse(cls, items: Sequence[str], threads: int) -> Target:
        """The target that is named by its kind, a colon, and these items with commas between them."""

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("tilewright.")

    @property
    @abstractmethod
    def machine(self) -> Machine:
        """What a machine must have to run the code."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The hardware as tuning logs know it. A record applies only where this is equal, or `is_like`."""

    def is_like(self, key: str) -> bool:
        """Whether records of the hardware with this key serve where the target has none of its own."""
        return False

    @property
    @abstractmethod
    def compiler(self) -> str:
        """Everything besides the source that decides the object code."""

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """How much must be read to push everything else out of the caches."""

    @property
    def simulation(self) -> Simulation | None:
        """None for real hardware."""
        return None

    @property
    def passes(self) -> Mapping[str, Pass]:
        """The graph passes that it adds to the generic ones, by name."""
        return {}

    def pipeline(self, graph: Graph, opt_level: int) -> tuple[str, ...]:
        """The names of the passes that prepare a graph for it, in order."""
        return passes_at(opt_level, has_state=self.takes_sizes and bool(graph.state))

    def planner(self, graph: Graph, opt_level: int, watch: Watch, first: Sequence[str] = ()) -> Planner:
        """Run the passes in `first`, and then the pipeline as far as no decision is made."""
        names = (*first, *self.pipeline(graph, opt_level))
        fixed = next((n for n, name in enumerate(names) if name in DECIDING), len(names))
        for name, graph in run_passes(graph, names[:fixed], self):  # noqa: B020
            watch(name, graph)
        return Planner(self, graph, names[fixed:], opt_level)

    def plan(self, graph: Graph, opt_level: int, watch: Watch, first: Sequence[str] = ()) -> KernelGraph:
        """Run all passes with their default decisions, and cut the result into kernels."""
        return self.planner(graph, opt_level, watch, first).plan(DEFAULTS, watch)

    def plan_kernels(self, graph: Graph, opt_level: int, watch: Watch, sampler: GraphSampler) -> KernelGraph:
        """The kernels of a graph that has been through the pipeline."""
        kernels = extract_kernels(graph, opt_level, self.alignment)
        if not (graph.sizes and self.takes_sizes):
            return kernels
        return with_shape_buckets(update_in_place(kernels, can_undo=self.stops_at_once))

    def cannot_pad(self, graph: Graph) -> str:
        """If it `pads_sizes`: why an imported graph is better compiled for each shape, if it is."""
        return ""

    def for_task(self, task: Task) -> Target:
        """The target that runs one of those kernels. An accelerator leaves some to its host."""
        return self

    def check_fits(self, kernel: Lowered) -> None:  # noqa: B027
        """Raise a `ScheduleError` if a recorded schedule takes memory that planning has not given to its kernel."""

    def link(self, program: Program, graph: KernelGraph) -> Program:
        """Finish a program that has a step for each kernel."""
        return program

    @property
    def precisions(self) -> Sequence[str]:
        """The narrow arithmetics that it gains by, the most exact first."""
        return ()

    def speed_of(self, arithmetic: str) -> float:
        """At best, of products in a narrow arithmetic over those in float32."""
        return 1

    def rounds_to(self, task: Task, code: bytes) -> Collection[str]:
        """The narrow floats whose precision a kernel's products may have, whatever the type of its result."""
        return ()

    @abstractmethod
    def check_measurable(self) -> None:
        """Raise a `TargetError` unless timings on this machine are timings of this target."""

    @abstractmethod
    def features(self, schedule: Schedule) -> tuple[float, ...]:
        """Numbers from which a cost model can learn how fast a schedule is. They need no lowering."""

    def layouts(self, image: TensorType) -> Sequence[Layout]:
        """With `layout_cost`, what `assign_layouts` asks of a target.

        With channels last, an accelerator fetches whole runs of memory whatever the window.
        """
        return [Blocked(1, as_index(image.shape[1]).const)]

    def layout_cost(self, kernel: ImageKernel) -> float:
        return 0

    @property
    def panel_width(self) -> int:
        """What `share_tables` asks of a target."""
        return 0

    @property
    def multiplies_halves(self) -> bool:
        """Whether its products take 16-bit floats as they are, as `fuse_operators` asks of a target."""
        return False

    @property
    def widened_halves(self) -> Sequence[str]:
        """The 16-bit floats that it loads as float32 at little cost, as `shrink_weights` asks of a target."""
        return ()

    @property
    def lanes(self) -> int:
        """Of a vector of float32, if it has such vectors. `fuse_operators` asks that too."""
        return 0

    @property
    def dot_depth(self) -> int:
        """With `byte_operand`, what `fit_integer_products` asks of a target."""
        return 1

    @abstractmethod
    def byte_operand(self, dtype: str, *, channelwise: bool) -> str | None: ...

    @abstractmethod
    def schedule(self, schedule: Schedule) -> None:
        """Apply the rules. They sample their decisions, with defaults that are fast."""

    @abstractmethod
    def generate(self, function: Function) -> KernelSource: ...

    @abstractmethod
    def support(self) -> KernelSource:
        """The code that runs kernels, which every compiled model carries."""

    @abstractmethod
    def compile(self, source: KernelSource) -> bytes: ...

    @abstractmethod
    def assembly(self, source: KernelSource) -> str: ...
