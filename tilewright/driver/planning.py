"""Cutting a model into kernels as the tuning log says: by its decisions about graphs, or by a stored mixture."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.autotune.records import Records, decisions_key
from tilewright.driver.dump import Dump
from tilewright.driver.sources import Source
from tilewright.errors import LogError, TilewrightError
from tilewright.frontends.specialising import Imported
from tilewright.relay_like.planning.kernels import KernelGraph
from tilewright.relay_like.planning.precision import EXACT, allowed_precision, with_precision
from tilewright.relay_like.sampling import DEFAULTS, GraphSampler, subgraph_key
from tilewright.targets import Target
from tilewright.targets.lowered import new_schedule
from tilewright.tuning_logs import Mixture, Trial

TUNED_LEVEL = 2  # At lower levels the passes take their defaults.


@dataclass(frozen=True)
class Planned:
    graphs: list[KernelGraph]  # Several, if there are other ways to divide the same work.
    pinned: Mapping[str, Trial] = field(default_factory=dict)
    mixture: Mixture | None = None


class ModelPlanner:
    def __init__(self, source: Source, imported: Imported, target: Target, opt_level: int, dump: Dump) -> None:
        self._source, self._imported, self._target, self._level, self._dump = (
            source,
            imported,
            target,
            opt_level,
            dump,
        )
        self.passes = source.planner(imported, target, opt_level, dump)

    @property
    def takes_decisions(self) -> bool:
        return self.passes is not None and self._level == TUNED_LEVEL

    @cached_property
    def model_key(self) -> str:
        """Equal only for the same graph with the same weights."""
        if (graph := self._imported.graph) is None:
            parts = [key for each in self.graphs({})[:1] for key in each.tasks]
        else:
            parts = [subgraph_key(graph.nodes, with_weights=True), *graph.output_names]
        return hashlib.sha256(json.dumps([*parts, self._source.weights, self._level]).encode()).hexdigest()

    def graphs(self, preferred: Mapping[str, Any], *, dumped: bool = True) -> list[KernelGraph]:
        """A decision that no longer fits gives way to the default."""
        if self.passes is None:
            return self._source.kernels(self._imported, self._target, self._level, self._dump)
        watch = self._dump.graph if dumped else Dump().graph
        if preferred and self.takes_decisions:
            try:
                graph = self.passes.plan(sampler := GraphSampler(preferred), watch)
            except TilewrightError as error:
                warnings.warn(f"skipped the tuning log's decisions about the graph: {error}", stacklevel=2)
            else:
                for name in sorted(sampler.stale):
                    what = f"{name.partition('@')[0]} = {preferred[name]!r:.100}"
                    warnings.warn(
                        f"skipped a stale decision about the graph: {what} is no longer an option", stacklevel=2
                    )
                return [graph]
        return [self.passes.plan(DEFAULTS, watch)]

    def by_decisions(self, records: Records, precision: str, *, dumped: bool = True) -> Planned:
        graphs = self.graphs(records.decisions(decisions_key(self._target, precision)), dumped=dumped)
        return Planned([with_precision(graph, precision) for graph in graphs])

    def by_mixture(self, records: Records, budget: float, *, required: bool) -> Planned:
        """The fastest whose measured error is within the budget, and that can still be built exactly as it was."""
        mixtures = records.mixtures(self.model_key, budget)
        if planned := next(filter(None, map(self._replay, mixtures)), None):
            return planned
        why = "those that it has were measured with other schedule rules" if mixtures else "the log has none"
        message = (
            f"no arithmetic is known to keep this model within an error of {budget:g} on {self._target.key}, "
            f"since {why}; tune it with error_budget and calibration"
        )
        if required:
            raise LogError(message)
        warnings.warn(f"{message}. It stays in float32", stacklevel=2)
        return self.by_decisions(records, EXACT)

    def _replay(self, mixture: Mixture) -> Planned | None:
        match json.loads(mixture.plan):
            case {"decisions": dict(preferred), "arithmetic": dict(chosen), "traces": dict(traces)}:
                pass
            case _:
                return None
        if mixture.rule != self._target.rule or not all(dtype in self._target.precisions for dtype in chosen.values()):
            return None
        graph = with_precision(self.graphs(preferred)[0], EXACT, chosen)
        if traces.keys() != {key for key, task in graph.tasks.items() if allowed_precision(dict(task.notes)) != EXACT}:
            return None
        try:
            for key, trace in traces.items():
                new_schedule(graph.tasks[key]).replay(trace)
        except TilewrightError:
            return None
        pinned = {key: Trial(key, mixture.target, mixture.rule, x, "ok", 0, winner=True) for key, x in traces.items()}
        return Planned([graph], pinned, mixture)
