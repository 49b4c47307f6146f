"""What a log says about each task. SQLite does the counting, from an index, so a million trials are no burden."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import OptionError
from tilewright.tuning_logs import connection
from tilewright.tuning_logs.readable import printable, read_trace
from tilewright.tuning_logs.records import FAILURES, TaskInfo, Trial, Use
from tilewright.tuning_logs.schema import Unusable
from tilewright.tuning_logs.store import TuningLog

SHORT_KEY = 10

# Given one min(), SQLite takes the plain column `id` from the row that has the minimum.
_TOTALS = f"""
    SELECT task, target, count(*), min(CASE status WHEN 'ok' THEN seconds END), id,
        {", ".join(f"sum(status = '{status}')" for status in FAILURES)}
    FROM trials GROUP BY task, target"""


@dataclass(frozen=True)
class Summary:
    """How the tuning of one task on one target stands."""

    task: TaskInfo
    target: str
    trials: int
    failures: dict[str, int]  # by status
    best: Trial | None  # the winner that `compile` would use, or else the fastest trial
    uses: tuple[Use, ...] = ()  # in the latest job on each model, the largest share first

    @property
    def short_key(self) -> str:
        return self.task.key[:SHORT_KEY]

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def has_winner(self) -> bool:
        return self.best is not None and self.best.winner

    @property
    def seconds(self) -> float | None:
        return self.best.seconds if self.best else None

    @property
    def gflops(self) -> float | None:
        speed = self.task.flops / self.seconds / 1e9 if self.seconds else 0
        return speed if 0 < speed < math.inf else None

    @property
    def passes_peak(self) -> bool:
        """Whether its rate is above the machine's, because Winograd's method does not do all that is counted."""
        peak = max((use.peak or 0 for use in self.uses), default=0)
        steps = read_trace(self.best.trace).steps if self.best and 0 < peak < (self.gflops or 0) else []
        return any(step.startswith("s.winograd(") for step in steps)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.task.name,
            "task": self.task.key,
            "target": self.target,
            "trials": self.trials,
            "failures": self.failed,
            "winner": self.has_winner,
            "best_seconds": self.seconds,
            "gflops": self.gflops,
            "passes_peak": self.passes_peak,
            "models": [{"name": use.name, "share": use.share} for use in self.uses],
        }


@dataclass(frozen=True)
class Cause:
    """Failures that have one status and one message."""

    status: str
    error: str
    count: int


@dataclass(frozen=True)
class Detail:
    summary: Summary
    fastest: list[Trial]
    causes: list[Cause]

    def as_json(self) -> dict[str, Any]:
        best = self.summary.best
        return self.summary.as_json() | {
            "expression": self.summary.task.expression,
            "flops": self.summary.task.flops,
            "schedule": best and {"rule": best.rule, "trace": best.trace} | vars(read_trace(best.trace)),
            "best_trials": [
                {"uid": trial.uid, "seconds": trial.seconds, "predicted": trial.predicted, "trace": trial.trace}
                for trial in self.fastest
            ],
            "failures_by_status": self.summary.failures,
            "causes": [vars(cause) for cause in self.causes],
        }


def summarise(log: TuningLog) -> list[Summary]:
    """One summary for each task and target that has a trial or a winner, in the order of the tasks' names."""
    # The fastest of several winners comes first, and so is written last.
    best = {(winner.task, winner.target): winner for winner in reversed(log.standing_winners())}
    totals: dict[tuple[str, str], tuple[int, dict[str, int]]] = {pair: (0, {}) for pair in best}
    for task, target, trials, seconds, row_id, *failed in log.query(_TOTALS):
        if not (isinstance(task, str) and isinstance(target, str) and task and target):
            with connection.reporting(log.path):
                raise Unusable(f"row {row_id} of trials is damaged: its task and target must be text")
        totals[task, target] = trials, {status: count for status, count in zip(FAILURES, failed) if count}
        if seconds is not None and (task, target) not in best:
            for fastest in log.select("trials", "id = ?", row_id):
                best[task, target] = fastest
    # Filtering an export can leave trials without the record of their task.
    known = {task.key: task for task in log.tasks()}
    uses = _latest_uses(log)
    summaries = [
        Summary(known.get(at[0]) or TaskInfo(at[0], "?", "", 0, ()), at[1], *counts, best.get(at), tuple(uses[at]))
        for at, counts in totals.items()
    ]
    return sorted(summaries, key=lambda each: (each.task.name, each.task.key, each.target))


def _latest_uses(log: TuningLog) -> Mapping[tuple[str, str], list[Use]]:
    """By task and target. A later job on a model may have cut it into other kernels."""
    everything, found = log.select("uses", "true ORDER BY created"), defaultdict[tuple[str, str], list[Use]](list)
    latest = {(use.name, use.target): use.job for use in everything}
    for use in sorted(everything, key=lambda use: -use.share):
        found[use.task, use.target] += [use] * (latest[use.name, use.target] == use.job)
    return found


def matching(summaries: Sequence[Summary], wanted: str) -> list[Summary]:
    """The summaries of the tasks with this name, or else of those whose key starts with it."""
    found = [each for each in summaries if each.task.name == wanted]
    found = found or [each for each in summaries if each.task.key.startswith(wanted)]
    if found:
        return found
    names = list(dict.fromkeys(printable(f"{each.task.name} ({each.short_key})", 80) for each in summaries))
    more = f", and {len(names) - 10:,} more" if len(names) > 10 else ""
    choices = f"Its tasks: {', '.join(names[:10])}{more}" if names else "It is empty"
    raise OptionError(f"the log has no task with the name or key prefix {wanted!r}. {choices}")


def detail(log: TuningLog, summary: Summary, limit: int = 5) -> Detail:
    """A summary with its `limit` fastest trials and its `limit` most common failures."""
    # The inner query ranks in the index, so only the chosen rows are read.
    ranked = "SELECT id FROM trials WHERE task = ? AND target = ? AND status = 'ok' ORDER BY seconds, id LIMIT ?"
    fastest = log.select("trials", f"id IN ({ranked}) ORDER BY seconds, id", summary.task.key, summary.target, limit)
    return Detail(summary, fastest, common_causes(log, limit, summary))


def common_causes(log: TuningLog, limit: int, within: Summary | None = None) -> list[Cause]:
    """The most common failures, in the whole log or for one task and target."""
    where, values = ("task = ? AND target = ?", [within.task.key, within.target]) if within else ("true", [])
    rows = log.query(
        f"""SELECT status, CAST(error AS TEXT), count(*) FROM trials
        WHERE id IN (SELECT id FROM trials WHERE {where} AND status IN {FAILURES})
        GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT ?""",
        *values,
        limit,
    )
    return [Cause(*row) for row in rows]
