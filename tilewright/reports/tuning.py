"""A log as one HTML page, which needs no scripts and no network."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from tilewright.files import PathLike, write_atomically
from tilewright.reports import charts, markup, series
from tilewright.reports.markup import listing, table, text
from tilewright.reports.units import counted, duration, rate
from tilewright.tuning_logs.records import FAILURES, Trial
from tilewright.tuning_logs.store import TuningLog
from tilewright.tuning_logs.summary import Summary, common_causes, summarise

# With these limits, a page takes a few megabytes at most, whatever the log's size.
MAX_ROWS = 2000
MAX_SECTIONS = 200
MAX_CURVE_POINTS = 250
MAX_PREDICTIONS = 2500
MAX_MIXTURES, MAX_MODELS = 2000, 20


def write_report(log: PathLike, destination: PathLike) -> list[Summary]:
    """Write the page, and return the summaries that it was made from."""
    with TuningLog.open(log, write=False) as opened, write_atomically(destination) as file:
        summaries = summarise(opened)
        file.write(_page(opened, summaries).encode())
    return summaries


def _page(log: TuningLog, summaries: Sequence[Summary]) -> str:
    by_effort = sorted(summaries, key=lambda each: -each.trials)
    body = f"""<h1>Tuning report</h1>
<p>Made by Tilewright from {text(log.path.name)}</p>
{_figures(summaries)}
<div class="columns">
<section><h2>Predicted against measured</h2>{_predictions(log)}</section>
<section><h2>Failures by cause</h2>{_failures(log, summaries)}</section>
</div>
{_mixtures(log)}
<section><h2>Summary</h2>{_overview(by_effort)}</section>
<h2>Convergence and best schedules</h2>
{_left_out(len(summaries), MAX_SECTIONS)}
{"".join(_task(log, summary, place) for place, summary in enumerate(by_effort[:MAX_SECTIONS]))}"""
    return markup.document(f"Tuning report: {log.path.name}", body)


def _figures(summaries: Sequence[Summary]) -> str:
    figures = {
        "Tasks": len({each.task.key for each in summaries}),
        "Targets": len({each.target for each in summaries}),
        "Trials": sum(each.trials for each in summaries),
        "Failures": sum(each.failed for each in summaries),
        "Winners": sum(each.has_winner for each in summaries),
    }
    return markup.figures({label: f"{number:,}" for label, number in figures.items()})


def _predictions(log: TuningLog) -> str:
    total, points = series.predictions(log, MAX_PREDICTIONS)
    if not points:
        return "<p>No measured trial has a prediction.</p>"
    factor = statistics.median(max(point) / min(point) for point in points)
    shown = f"A sample of {len(points):,} from " if len(points) < total else ""
    caption = f"{shown}{counted(total, 'prediction')}. Half are within a factor of {factor:.2f} of the measured time."
    return f"<p>{caption}</p>{charts.prediction_chart(points)}"


def _mixtures(log: TuningLog) -> str:
    by_model: defaultdict[tuple[str, str, str], list[tuple[float, float, bool]]] = defaultdict(list)
    for each in log.select("mixtures", "seconds > 0 ORDER BY created DESC LIMIT ?", MAX_MIXTURES):
        by_model[each.model, each.name, each.target].append((each.error, each.seconds, each.confirmed))
    sections = []
    for (_, name, target), points in list(by_model.items())[:MAX_MODELS]:
        chart = charts.error_chart(*([x[:2] for x in points if x[2] == wanted] for wanted in (True, False)))
        caption = "The large dots were confirmed on other samples than they were chosen on. Float32 is at the left."
        sections.append(
            f"<section><h2>Time against error: {text(name)}</h2><p>{text(target)}. {caption}</p>{chart}</section>"
        )
    return f'<div class="columns">{"".join(sections)}</div>' if sections else ""


def _failures(log: TuningLog, summaries: Sequence[Summary]) -> str:
    counts = {status: sum(each.failures.get(status, 0) for each in summaries) for status in FAILURES}
    if not any(counts.values()):
        return "<p>No trial failed.</p>"
    bars = [
        [status, f"{count:,}", f'<i style="width: {count / max(counts.values()):.1%}"></i>']
        for status, count in sorted(counts.items(), key=lambda item: -item[1])
        if count
    ]
    messages = [[each.status, f"{each.count:,}", text(each.error, 160)] for each in common_causes(log, limit=6)]
    return table({"Status": "", "Trials": "number", "": "bar"}, bars) + table(
        {"Status": "", "Trials": "number", "Most common messages": "wraps"}, messages
    )


def _overview(summaries: Sequence[Summary]) -> str:
    if not summaries:
        return "<p>The log has no trials.</p>"
    columns = {"Task": "wraps", "Key": "", "Target": "wraps"}
    columns |= dict.fromkeys(["Trials", "Failures", "Best time", "GFLOP/s"], "number") | {"Winner": ""}
    rows = [
        [
            f'<a href="#task-{place}">{text(each.task.name)}</a>' if place < MAX_SECTIONS else text(each.task.name),
            f"<code>{text(each.short_key)}</code>",
            text(each.target),
            f"{each.trials:,}",
            f"{each.failed:,}",
            duration(each.seconds),
            rate(each.gflops),
            "yes" if each.has_winner else "no",
        ]
        for place, each in enumerate(summaries[:MAX_ROWS])
    ]
    return _left_out(len(summaries), MAX_ROWS) + table(columns, rows)


def _task(log: TuningLog, summary: Summary, place: int) -> str:
    curve = series.convergence(log, summary, MAX_CURVE_POINTS)
    chart = charts.convergence_chart(curve, summary.trials) if curve.measured else "<p>No trial was measured.</p>"
    facts = [f"<code>{text(summary.short_key)}</code>", text(summary.target), counted(summary.trials, "trial")]
    if summary.best:
        facts.append(f"<b>{duration(summary.seconds)}</b>")
    if summary.gflops:
        facts.append(f"<b>{rate(summary.gflops)} GFLOP/s</b>")
    expression = summary.task.expression
    return f"""<section id="task-{place}">
<h3>{text(summary.task.name)}</h3>
<p>{" &middot; ".join(facts)}</p>
<div class="columns">
<div><h4>Best so far</h4>{chart}{listing("Expression", expression.splitlines())}</div>
<div>{_schedule(summary.best) if summary.best else "<h4>Best schedule</h4><p>None has run.</p>"}</div>
</div>
</section>
"""


def _schedule(best: Trial) -> str:
    kind = "The winner" if best.winner else "The fastest trial, which is not a checked winner"
    return f"<h4>Best schedule</h4><p>{kind}, made by {text(best.rule)}.</p>{markup.schedule(best.trace)}"


def _left_out(count: int, most: int) -> str:
    note = f"<p>The {most:,} of {count:,} with the most trials. <code>tilewright logs show</code> has them all.</p>"
    return note if count > most else ""
