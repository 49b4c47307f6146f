"""The points that the report plots, thinned so that the page's size does not grow with the number of trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.tuning_logs.store import TuningLog
from tilewright.tuning_logs.summary import Summary

Point: TypeAlias = tuple[float, float]

# A logarithmic axis has no place for zero, and one absurd time would flatten all the others.
_PLOTTABLE = "BETWEEN 1e-12 AND 1e6"


@dataclass(frozen=True)
class Convergence:
    """Each point is a trial's number, counted from 1 in order of age, and its seconds."""

    measured: list[Point]
    improvements: list[Point]  # the trials that beat all before them


def convergence(log: TuningLog, summary: Summary, most: int) -> Convergence:
    rows = log.query(
        f"SELECT CASE WHEN status = 'ok' AND seconds {_PLOTTABLE} THEN seconds END"
        " FROM trials WHERE task = ? AND target = ? ORDER BY created, id",
        summary.task.key,
        summary.target,
    )
    measured: list[Point] = [(number, seconds) for number, (seconds,) in enumerate(rows, 1) if seconds is not None]
    improvements = measured[:1]
    for point in measured:
        if point[1] < improvements[-1][1]:
            improvements.append(point)
    return Convergence(thinned(measured, most), thinned(improvements, most))


def predictions(log: TuningLog, most: int) -> tuple[int, list[Point]]:
    """How many `ok` trials had a prediction, and the measured and predicted seconds of at most `most` of them."""
    predicted = f"FROM trials WHERE status = 'ok' AND seconds {_PLOTTABLE} AND predicted {_PLOTTABLE}"
    [(total,)] = log.query(f"SELECT count(*) {predicted}")
    # The tuner takes turns between tasks, so every nth row might be of one task. Knuth's hash of the id has no rhythm.
    share = math.ceil(2**32 * most / max(total, most))
    return total, thinned(
        log.query(f"SELECT seconds, predicted {predicted} AND id * 2654435761 % {2**32} < ?", share), most
    )


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """At most `most` evenly spaced points, with the first and the last."""
    if len(points) <= most:
        return list(points)
    return [points[place * (len(points) - 1) // (most - 1)] for place in range(most)]
