"""Setting a tuning job up for a model, and building what it leaves in the log."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.autotune.builds import Builds
from tilewright.autotune.by_hand import check_schedule
from tilewright.autotune.devices import Devices
from tilewright.autotune.end_to_end import compare_merged
from tilewright.autotune.job import Brief, Ending, Job
from tilewright.autotune.plans import Plan, Planning, with_numbered_calls, with_numbered_nodes
from tilewright.autotune.preparation import Settings, Tasks
from tilewright.autotune.real_inputs import kernel_inputs, sizes_of, to_time
from tilewright.autotune.records import Choice, Records
from tilewright.autotune.tuner import Tuner
from tilewright.driver.compile import Compiler, best_grouping, build_program
from tilewright.driver.planning import ModelPlanner, Planned
from tilewright.driver.sources import Source
from tilewright.frontends.specialising import Imported
from tilewright.relay_like.planning.kernel_names import find_kernels
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import with_precision
from tilewright.relay_like.planning.shape_buckets import BUCKETS, bucket_points
from tilewright.relay_like.sampling import GraphSampler, decision_name
from tilewright.runtime.model import Compiled
from tilewright.targets.lowered import Rule
from tilewright.tuning_logs import GraphDecision, Mixture, TuningLog


class Tuning:
    def __init__(
        self,
        compiler: Compiler,
        source: Source,
        imported: Imported,
        log: TuningLog,
        devices: Devices,
        settings: Settings,
        brief: Brief,
        kernels: Sequence[str] | None,
    ) -> None:
        """`kernels` names the only ones to tune."""
        self._compiler, self._source, self._imported, self._log = compiler, source, imported, log
        target, samples = compiler.target, brief.samples
        self._planner = ModelPlanner(source, imported, target, compiler.opt_level, compiler.dump)
        self._brief = replace(brief, model_key=self._planner.model_key) if brief.error_budget else brief
        self._log_buckets()

        # Names of kernels depend on the graph, so a job that is given some leaves that alone.
        is_free = not (kernels or compiler.has_schedules or (target.simulation and settings.template))
        self._planning = _planning(self._planner, compiler.precision) if is_free else None
        self._records = Records(target, log, use_shipped=settings.shipped)
        self._groupings: Sequence[KernelGraph] = ()
        if self._planning:
            self._start = self._planning(self._records.decisions(brief.decisions_key))
        else:
            planned, own_rules = self._planned(dumped=False)
            self._records = Records(target, log, use_shipped=settings.shipped, own_rules=own_rules)
            self._groupings, settings = planned.graphs, replace(settings, own_rules=own_rules)
            self._start = Plan(with_numbered_calls(planned.graphs[-1 if settings.template else 0]), GraphSampler())

        graph, seconds = self._start.graph, min(brief.seconds, 600) if brief.seconds < math.inf else 30
        self._builds = Builds(target, self._records, devices, to_time(samples, brief.ports), max(0.02 * seconds, 0.1))
        for key in settings.own_rules:
            check_schedule(self._builds.first(graph.tasks[key]).kernel)
        if kernels or settings.own_rules:
            settings = replace(settings, only=_keys_to_tune(planned.graphs[0], kernels, self._builds))
        self._searches_graph = settings.defaults  # Random schedules would say nothing of two ways to plan a region.
        self._has_template = settings.template is not None
        self.tasks = Tasks(target, log, settings, self._builds.winner, _weight_bytes(graph))
        if samples:
            self.tasks.sizes = [sizes_of(each, brief.ports) for each in samples]
            self.tasks.inputs = kernel_inputs(graph, self._builds, samples)

    def run(self, tuner: Tuner) -> Ending:
        job = Job(self._brief, self.tasks, tuner, self._builds, self._log)
        ending = job.run(self._start, self._planning if self._searches_graph else None)
        if self._has_template and (
            times := compare_merged(self._builds, self._log, self._groupings[-1], self._groupings[0])
        ):
            return replace(ending, before=times[0], after=times[1])
        return ending

    def build(self) -> tuple[Compiled, Mapping[str, Choice], Mixture | None]:
        """What `compile` now makes of the log."""
        compiler, budget = self._compiler, self._brief.error_budget
        planned = (
            self._planned()[0] if budget is None else self._planner.by_mixture(self._records, budget, required=False)
        )
        self._records.pinned = planned.pinned
        graph = best_grouping(planned.graphs, self._records)
        choices = {key: self._builds.choose(task) for key, task in graph.tasks.items()}
        built = build_program(graph, choices, compiler.target, compiler.dump, planned.mixture, self._builds.packed)
        self._builds.packed.clear()  # The job's objects refer to each other, so they may outlive it by long.
        return Compiled(*built, self._imported.question), choices, planned.mixture

    def _planned(self, *, dumped: bool = True) -> tuple[Planned, dict[str, Rule]]:
        planned = self._planner.by_decisions(self._records, self._compiler.precision, dumped=dumped)
        return self._compiler.with_own_rules(planned, self._source, whole=not self._imported.question)

    def _log_buckets(self) -> None:
        """The samples decide them, and no timing does."""
        passes, brief = self._planner.passes, self._brief
        points = bucket_points([sizes_of(each, brief.ports) for each in brief.samples])
        if passes and points and self._planner.takes_decisions:
            name = decision_name(BUCKETS, passes.graph.nodes)
            self._log.set_decisions([GraphDecision.of(name, brief.decisions_key, points)])


def _planning(planner: ModelPlanner, precision: str) -> Planning | None:
    if not (planner.passes and planner.takes_decisions):
        return None
    passes = replace(planner.passes, graph=with_numbered_nodes(planner.passes.graph))

    def plan(preferred: Mapping[str, Any]) -> Plan:
        return Plan(with_precision(passes.plan(sampler := GraphSampler(preferred)), precision), sampler)

    return plan


def _weight_bytes(graph: KernelGraph) -> int:
    return sum(x.data.nbytes for x in {x for call in graph.calls for x in call.inputs} if x.data is not None)


def _keys_to_tune(graph: KernelGraph, names: Sequence[str] | None, builds: Builds) -> set[str]:
    """A user's schedule that samples nothing stays as it is."""
    keys = {key for name in names for key in find_kernels(graph, name)} if names else set(graph.tasks)
    decisions = {
        key: builds.first(graph.tasks[key]).kernel.schedule.decisions for key in keys if graph.tasks[key].own_rule
    }
    return keys - {key for key, each in decisions.items() if all(len(x.options) == 1 for x in each)}
